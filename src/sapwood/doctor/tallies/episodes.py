"""The curves that single episodes give, and all the other tallies."""

from collections import Counter, defaultdict

from sapwood.doctor.tallies.answers import Answers
from sapwood.doctor.tallies.common import Latest, Series
from sapwood.doctor.tallies.groups import Groups
from sapwood.doctor.tallies.roles import Roles
from sapwood.doctor.tallies.tasks import Tasks
from sapwood.doctor.tallies.tools import Tools
from sapwood.logs.records import Rollout, Signal

MAX_CHANNELS = 100
CAPS: tuple[Signal, ...] = ("token_cap", "turn_cap", "context_limit")
_OF_MOVES: tuple[Signal, ...] = ("invalid", "tool_error", "repeated")


class Tally:
    def __init__(self) -> None:
        self.episodes = 0
        self.has_steps = False
        self.series: dict[Signal, Series] = defaultdict(Series)
        self.channels: dict[str, Series] = defaultdict(Series)
        self.channel_values: dict[str, set[float]] = defaultdict(set)  # two are enough to show that it varies
        self.scored = Counter[int]()  # by step
        self.latest, self._largest = Latest(), 0.0
        self.groups = Groups(self.series)
        self.tasks = Tasks()
        self.roles = Roles()
        self.tools, self.answers = Tools(self.latest), Answers(self.latest)

    def add(self, rollout: Rollout) -> None:
        if rollout.held_out:
            if rollout.success is not None:
                self.series["held_out"].add(rollout.step, rollout.success)
            return
        self.episodes += 1
        self.has_steps |= rollout.step is not None
        self._score(rollout)
        if rollout.moves:
            self._play(rollout)
        transcript = hash(tuple([move.text for move in rollout.moves]))
        self.groups.add(rollout, transcript)
        self.answers.add(rollout, transcript)
        for tally in (self.tasks, self.tools, self.roles):
            tally.add(rollout)

    def _score(self, rollout: Rollout) -> None:
        series, step = self.series, rollout.step
        series["unscored"].add(step, rollout.is_unscored)
        if rollout.is_unscored:
            self.latest.add("unscored", rollout)
        if rollout.reward is None:
            return
        self.scored[step or 0] += 1
        series["reward"].add(step, rollout.reward)
        if abs(rollout.reward) > self._largest:
            self._largest = abs(rollout.reward)
            self.latest.add("outsized", rollout)
        if rollout.success is None:
            self.latest.add("failed", rollout)  # any will do as an example
        else:
            series["success"].add(step, rollout.success)
            self.latest.add("solved" if rollout.success > 0 else "failed", rollout)
        for name, value in rollout.channels.items():
            if name in self.channels or len(self.channels) < MAX_CHANNELS:
                self.channels[name].add(step, value)
                if len(values := self.channel_values[name]) < 2:
                    values.add(value)

    def _play(self, rollout: Rollout) -> None:
        series, step, moves = self.series, rollout.step, rollout.moves
        series["turns"].add(step, len(moves))
        series["characters"].add(step, sum([len(move.text) for move in moves]))
        if rollout.tokens:
            series["tokens"].add(step, rollout.tokens)
        if rollout.ending:
            for limit in CAPS:
                series[limit].add(step, rollout.ending == limit)
            self.latest.add(rollout.ending, rollout)
        # A reply that the cap cut off is no mistake of the model's.
        whole = moves[:-1] if rollout.ending in ("token_cap", "context_limit") else moves
        faults, judged, seen = Counter[str](), 0, set[tuple[object, ...]]()
        for move in whole:
            judged += move.status is not None
            fault: str | None = "invalid" if move.status in ("malformed", "invalid") else move.status
            deed = (move.role, move.seat, move.text, move.seen)
            if fault == "ok" and deed in seen:
                fault = "repeated"
            seen.add(deed)
            if fault and fault != "ok":
                faults[fault] += 1
                self.latest.add(fault, rollout, move)
        if judged:
            for signal in _OF_MOVES:
                series[signal].add(step, faults[signal], len(whole))
