"""The tally of what shows only among the episodes of a group."""

from collections import OrderedDict, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from sapwood.doctor.tallies.series import Series
from sapwood.logs.records import Rollout, Signal
from sapwood.stats.rewards import is_flat

MAX_MEMBERS = 256  # that are looked at
MAX_HELD = 300_000  # members of groups that may yet get more

_GroupKey = tuple[int | None, str, str]  # the step, the environment and the group


@dataclass(frozen=True, slots=True)
class _GroupMember:
    """What is kept of an episode until its group is complete."""

    reward: float
    success: float | None
    transcript: int  # a hash of the replies
    conversation: int  # a hash of the replies and the observations
    advantage_size: float | None
    used_tools: bool
    has_whole_replies: bool
    own_rewards: Sequence[tuple[str, float]]  # in a team, with their roles


@dataclass
class RunningMean:
    total: float = 0.0
    count: int = 0

    def add(self, values: Sequence[float]) -> None:
        self.total += sum(values)
        self.count += len(values)

    @property
    def mean(self) -> float | None:
        return self.total / self.count if self.count else None


@dataclass
class GroupTally:
    """Collects each group's episodes, which a log may have far apart, and counts the group when it closes."""

    series: Mapping[Signal, Series]  # shared with `EpisodeTally`
    all_fail_by_env: dict[str, Series] = field(default_factory=lambda: defaultdict(Series))
    shaped: Series = field(default_factory=Series)  # the share that all fail, and still do not tie
    shaped_advantage: RunningMean = field(default_factory=RunningMean)  # its size in those groups
    mixed_advantage: RunningMean = field(default_factory=RunningMean)  # and in those with some success
    regraded: Series = field(default_factory=Series)  # of identical episodes that won: those that also lost
    without_tools: Series = field(default_factory=Series)  # success, in groups that have both kinds
    with_tools: Series = field(default_factory=Series)
    _open: OrderedDict[_GroupKey, list[_GroupMember]] = field(default_factory=OrderedDict)
    _held: int = 0

    def add(self, rollout: Rollout, transcript: int) -> None:
        if rollout.reward is None:
            return
        members = self._open.setdefault((rollout.step, rollout.env, rollout.group or rollout.task), [])
        if len(members) < MAX_MEMBERS:
            members.append(_member(rollout, rollout.reward, transcript))
            self._held += 1
        # No log marks the end of a group, so one is closed only for lack of room, or when the stats are read.
        while self._held > MAX_HELD:
            self._close_oldest()

    def close(self) -> None:
        """Count the groups that are still open."""
        while self._open:
            self._close_oldest()

    def _close_oldest(self) -> None:
        (step, env, _), members = self._open.popitem(last=False)
        self._held -= len(members)
        if len(members) < 2:
            return
        # A team's players may have something to learn even where the team's reward ties.
        has_own_signal = _has_own_signal(members)
        ties = is_flat([member.reward for member in members]) and not has_own_signal
        self.series["flat"].add(step, ties)
        if all(member.has_whole_replies for member in members):  # cut ones may have been about to differ
            self.series["identical"].add(step, len({member.transcript for member in members}) == 1)

        successes = [member.success for member in members if member.success is not None]
        if len(successes) < len(members):
            return
        all_fail = max(successes) <= 0 and not has_own_signal
        all_pass = min(successes) >= 1 and not has_own_signal
        self.series["all_fail"].add(step, all_fail)
        self.series["all_pass"].add(step, all_pass)
        if env:
            self.all_fail_by_env[env].add(step, all_fail)
        self.shaped.add(step, all_fail and not ties)
        if not (ties or all_pass):
            advantage = self.shaped_advantage if all_fail else self.mixed_advantage
            advantage.add([member.advantage_size for member in members if member.advantage_size is not None])
        self._compare_tool_use(step, members, successes)
        self._compare_duplicates(step, members, successes)

    def _compare_tool_use(
        self, step: int | None, members: list[_GroupMember], successes: list[float]
    ) -> None:
        if len({member.used_tools for member in members}) < 2:
            return
        for member, success in zip(members, successes, strict=True):
            series = self.with_tools if member.used_tools else self.without_tools
            series.add(step, success)

    def _compare_duplicates(
        self, step: int | None, members: list[_GroupMember], successes: list[float]
    ) -> None:
        """Count whether episodes that are the same, word for word, also got the same score."""
        by_conversation: dict[int, list[float]] = defaultdict(list)
        for member, success in zip(members, successes, strict=True):
            by_conversation[member.conversation].append(success)
        for scores in by_conversation.values():
            if len(scores) > 1 and max(scores) >= 1:
                self.regraded.add(step, min(scores) <= 0)


def _member(rollout: Rollout, reward: float, transcript: int) -> _GroupMember:
    moves = rollout.moves
    observations = [move.observation for move in moves]
    own_rewards = [(move.role, move.reward) for move in moves if move.reward is not None]
    return _GroupMember(
        reward=reward,
        success=rollout.success,
        transcript=transcript,
        conversation=hash((transcript, rollout.prompt, *rollout.images, *observations)),
        advantage_size=_advantage_size(rollout),
        used_tools=any(move.tool and any(move.observation) for move in moves),
        has_whole_replies=rollout.ending != "token_cap" and any(move.text for move in moves),
        own_rewards=own_rewards or (),  # the empty tuple takes no memory
    )


def _advantage_size(rollout: Rollout) -> float | None:
    # By turn where it can be, as large advantages of both signs would cancel in an episode's mean.
    sizes = [abs(move.advantage) for move in rollout.moves if move.advantage is not None]
    if sizes:
        return sum(sizes) / len(sizes)
    return None if rollout.advantage is None else abs(rollout.advantage)


def _has_own_signal(members: Sequence[_GroupMember]) -> bool:
    by_role: dict[str, list[float]] = defaultdict(list)
    for member in members:
        for role, reward in member.own_rewards:
            by_role[role].append(reward)
    if not by_role:
        return False
    # Against a running baseline, even rewards that tie have an advantage.
    has_advantages = any(member.advantage_size for member in members)
    return has_advantages or not all(map(is_flat, by_role.values()))
