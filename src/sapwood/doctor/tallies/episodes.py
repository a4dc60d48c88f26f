"""The tally that every episode enters by. It keeps the curves of single episodes, and feeds the others."""

from collections import Counter, defaultdict

from sapwood.doctor.tallies.answers import AnswerTally
from sapwood.doctor.tallies.examples import RecentExamples
from sapwood.doctor.tallies.groups import GroupTally
from sapwood.doctor.tallies.roles import RoleTally
from sapwood.doctor.tallies.series import Series
from sapwood.doctor.tallies.tasks import TaskTally
from sapwood.doctor.tallies.tools import ToolTally
from sapwood.logs.records import Rollout, Signal

MAX_CHANNELS = 100
CAPS: tuple[Signal, ...] = ("token_cap", "turn_cap", "context_limit")
_MOVE_FAULTS: tuple[Signal, ...] = ("invalid", "tool_error", "repeated")


class EpisodeTally:
    """All that the doctor keeps of a log's episodes."""

    def __init__(self) -> None:
        self.episodes = 0
        self.has_steps = False
        self.scored = Counter[int]()  # episodes, by step
        self.series: dict[Signal, Series] = defaultdict(Series)
        self.channels: dict[str, Series] = defaultdict(Series)
        self.channel_values: dict[str, set[float]] = defaultdict(set)  # two are enough to show that it varies
        self.recent = RecentExamples()
        self.groups = GroupTally(self.series)
        self.tasks = TaskTally()
        self.roles = RoleTally()
        self.tools = ToolTally(self.recent)
        self.answers = AnswerTally(self.recent)
        self._largest_reward = 0.0

    def add(self, rollout: Rollout) -> None:
        if rollout.held_out:
            if rollout.success is not None:
                self.series["held_out"].add(rollout.step, rollout.success)
            return
        self.episodes += 1
        if rollout.step is not None:
            self.has_steps = True
        self._count_reward(rollout)
        if rollout.moves:
            self._count_length(rollout)
            self._count_faults(rollout)
        transcript = hash(tuple([move.text for move in rollout.moves]))
        self.groups.add(rollout, transcript)
        self.answers.add(rollout, transcript)
        self.tasks.add(rollout)
        self.tools.add(rollout)
        self.roles.add(rollout)

    def _count_reward(self, rollout: Rollout) -> None:
        step = rollout.step
        self.series["unscored"].add(step, rollout.is_unscored)
        if rollout.is_unscored:
            self.recent.add("unscored", rollout)
        if rollout.reward is None:
            return
        self.scored[step or 0] += 1
        self.series["reward"].add(step, rollout.reward)
        if abs(rollout.reward) > self._largest_reward:
            self._largest_reward = abs(rollout.reward)
            self.recent.add("outsized", rollout)
        if rollout.success is None:
            self.recent.add("failed", rollout)  # any will do as an example
        else:
            self.series["success"].add(step, rollout.success)
            self.recent.add("solved" if rollout.success > 0 else "failed", rollout)
        for name, value in rollout.channels.items():
            if name in self.channels or len(self.channels) < MAX_CHANNELS:
                self.channels[name].add(step, value)
                if len(self.channel_values[name]) < 2:
                    self.channel_values[name].add(value)

    def _count_length(self, rollout: Rollout) -> None:
        step = rollout.step
        self.series["turns"].add(step, len(rollout.moves))
        self.series["characters"].add(step, sum([len(move.text) for move in rollout.moves]))
        if rollout.tokens:
            self.series["tokens"].add(step, rollout.tokens)
        if rollout.ending:
            for cap in CAPS:
                self.series[cap].add(step, rollout.ending == cap)
            self.recent.add(rollout.ending, rollout)

    def _count_faults(self, rollout: Rollout) -> None:
        # A reply that the cap cut off is no mistake of the model's.
        is_cut = rollout.ending in ("token_cap", "context_limit")
        moves = rollout.moves[:-1] if is_cut else rollout.moves
        faults = Counter[str]()
        has_statuses = False
        earlier: set[tuple[object, ...]] = set()
        for move in moves:
            exchange = (move.role, move.seat, move.text, move.observation)
            is_repeat = exchange in earlier
            earlier.add(exchange)
            if move.status is None:
                continue
            has_statuses = True
            if move.status in ("malformed", "invalid"):
                fault = "invalid"
            elif move.status == "tool_error":
                fault = "tool_error"
            elif is_repeat:
                fault = "repeated"
            else:
                continue
            faults[fault] += 1
            self.recent.add(fault, rollout, move)
        if has_statuses:
            for signal in _MOVE_FAULTS:
                self.series[signal].add(rollout.step, faults[signal], len(moves))
