"""What shows only among the episodes of a group."""

from collections import OrderedDict, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from sapwood.doctor.tallies.common import Series
from sapwood.logs.records import Rollout, Signal
from sapwood.stats.rewards import is_flat

MAX_MEMBERS = 256  # that are looked at
MAX_HELD = 300_000  # members of groups that may yet get more


@dataclass(frozen=True, slots=True)
class _Member:
    reward: float
    success: float | None
    transcript: int  # a hash of what the model said
    whole: int  # and of what it was told
    pull: float | None  # the size of its advantage
    used_tools: bool
    is_whole: bool
    own: Sequence[tuple[str, float]]  # rewards, with their roles


@dataclass
class Pull:
    """The mean size of the advantages in a kind of group."""

    total: float = 0.0
    count: int = 0

    @property
    def mean(self) -> float | None:
        return self.total / self.count if self.count else None


@dataclass
class Groups:
    series: Mapping[Signal, Series]
    all_fail_by_env: dict[str, Series] = field(default_factory=lambda: defaultdict(Series))
    shaped: Series = field(default_factory=Series)  # the share that all fail, and still do not tie
    shaped_pull: Pull = field(default_factory=Pull)
    mixed_pull: Pull = field(default_factory=Pull)
    regraded: Series = field(default_factory=Series)  # of winning twins: those that also lost
    without_tools: Series = field(default_factory=Series)  # success, in groups that have both kinds
    with_tools: Series = field(default_factory=Series)
    _open: OrderedDict[tuple[int | None, str, str], list[_Member]] = field(default_factory=OrderedDict)
    _held: int = 0

    def add(self, rollout: Rollout, transcript: int) -> None:
        if rollout.reward is None:
            return
        members = self._open.setdefault((rollout.step, rollout.env, rollout.group or rollout.task), [])
        if len(members) < MAX_MEMBERS:
            moves = rollout.moves
            members.append(
                _Member(
                    rollout.reward,
                    rollout.success,
                    transcript,
                    hash((transcript, rollout.prompt, *rollout.images, *[move.seen for move in moves])),
                    _pull(rollout),
                    used_tools=any(move.tool and any(move.seen) for move in moves),
                    is_whole=rollout.ending != "token_cap" and any(move.text for move in moves),
                    own=[(move.role, move.reward) for move in moves if move.reward is not None] or (),
                )
            )
            self._held += 1
        while self._held > MAX_HELD:
            self._close_oldest()

    def close(self) -> None:
        while self._open:
            self._close_oldest()

    def _close_oldest(self) -> None:
        (step, env, _), members = self._open.popitem(last=False)
        self._held -= len(members)
        if len(members) < 2:
            return
        own = [pair for member in members for pair in member.own]
        own_teach = not all(is_flat([r for name, r in own if name == role]) for role in dict(own))
        own_teach |= bool(own) and any(member.pull for member in members)  # from a running baseline
        self.series["flat"].add(step, flat := is_flat([m.reward for m in members]) and not own_teach)
        if all(member.is_whole for member in members):  # cut ones may have been about to differ
            self.series["identical"].add(step, len({member.transcript for member in members}) == 1)
        successes = [member.success for member in members if member.success is not None]
        if len(successes) < len(members):
            return
        all_fail = max(successes) <= 0 and not own_teach
        all_pass = min(successes) >= 1 and not own_teach
        self.series["all_fail"].add(step, all_fail)
        self.series["all_pass"].add(step, all_pass)
        if env:
            self.all_fail_by_env[env].add(step, all_fail)
        self.shaped.add(step, all_fail and not flat)
        if not (flat or all_pass):
            pull = self.shaped_pull if all_fail else self.mixed_pull
            sizes = [member.pull for member in members if member.pull is not None]
            pull.total, pull.count = pull.total + sum(sizes), pull.count + len(sizes)
        self._compare(step, members, successes)

    def _compare(self, step: int | None, members: list[_Member], successes: list[float]) -> None:
        verdicts: dict[int, list[float]] = defaultdict(list)
        has_both_kinds = len({member.used_tools for member in members}) == 2
        for member, success in zip(members, successes, strict=True):
            verdicts[member.whole].append(success)
            if has_both_kinds:
                (self.with_tools if member.used_tools else self.without_tools).add(step, success)
        for twins in verdicts.values():
            if len(twins) > 1 and max(twins) >= 1:
                self.regraded.add(step, min(twins) <= 0)


def _pull(rollout: Rollout) -> float | None:
    """By turn where it can be, as large advantages of both signs would cancel in an episode's mean."""
    if sizes := [abs(move.advantage) for move in rollout.moves if move.advantage is not None]:
        return sum(sizes) / len(sizes)
    return None if rollout.advantage is None else abs(rollout.advantage)
