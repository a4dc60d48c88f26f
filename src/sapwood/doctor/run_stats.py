"""What a detector reads, and what it gives.

`RunStats` is all the evidence that a detector may use. It holds no recipe, so a finding rests on what
happened and never on how the run was configured.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from sapwood.core.errors import Part
from sapwood.core.finding import Example, Severity
from sapwood.doctor.remedies import Remedy
from sapwood.doctor.tallies.episodes import EpisodeTally
from sapwood.doctor.tallies.series import Series
from sapwood.logs.records import MetricsRow, RoleSignal, Signal
from sapwood.stats.trends import Curve, Shift

SOLVED = 0.8  # the share of tasks from which a run has little left to learn

# What a log may lack. `advice.GAPS` says for each how to log it.
DataKind = Literal[
    "rewards",
    "success",
    "episodes",
    "answers",
    "groups",
    "channels",
    "endings",
    "moves",
    "entropy",
    "gradients",
    "logprobs",
    "lengths",
    "held_out",
    "harnesses",
    "training",
    "steps",
    "updates",
    "tasks",
    "revisits",
    "ids",
]


class MissingData(Exception):
    """The log lacks what a detector needs, so it can say neither yes nor no."""

    def __init__(self, kind: DataKind) -> None:
        self.kind = kind


@dataclass(frozen=True, kw_only=True)
class Detection:
    """What a detector saw. With its id, and its remedy in the framework's words, it is a finding."""

    part: Part
    severity: Severity
    evidence: str
    remedy: Remedy
    onset: int | None  # the step at which the fault began
    numbers: Mapping[str, float]
    examples: tuple[Example, ...] = ()
    tasks: Sequence[str] = ()


class RunStats:
    """A run's curves and tallies, from its logged metrics and its episodes together.

    The `require` methods raise `MissingData` if the log does not have what they return.
    """

    def __init__(
        self, metrics: Iterable[MetricsRow], tally: EpisodeTally, success_channel: str | None
    ) -> None:
        signals: dict[Signal, Series] = defaultdict(Series)
        channels: dict[str, Series] = defaultdict(Series)
        roles: dict[tuple[str, RoleSignal], Series] = defaultdict(Series)
        for row in metrics:
            for signal, value in row.signals.items():
                signals[signal].add(row.step, value)
            for name, value in row.channels.items():
                channels[name].add(row.step, value)
            for role, norm in row.role_norms.items():
                roles[role, "grad_norm"].add(row.step, norm)
        tally.groups.close()
        self.tally = tally
        self.is_training = bool(signals) or tally.has_steps  # and no evaluation

        # A framework's metrics win, as they cover every episode, where its dumps may hold only some.
        self.curves = {name: series.curve() for name, series in {**tally.series, **signals}.items() if series}
        self.channels = {name: series.curve() for name, series in {**tally.channels, **channels}.items()}
        self.roles: dict[str, dict[RoleSignal, Curve]] = {}  # of a team
        for (role, role_signal), series in {**tally.roles.series, **roles}.items():
            self.roles.setdefault(role, {})[role_signal] = series.curve()

        self.success_channel = success_channel if success_channel in self.channels else None
        if "success" not in self.curves and self.success_channel:
            self.curves["success"] = _as_rate(self.channels[self.success_channel])

        # Where players are rewarded only for themselves, the team's success says nothing of the learning.
        never_succeeds = "success" in self.curves and not any(self.curves["success"].values)
        self.has_no_team_goal = tally.roles.are_zero_sum or (tally.roles.have_own_rewards and never_succeeds)
        if self.has_no_team_goal:
            self.channels = {}
            self.success_channel = None
            for signal in ("success", "reward", "all_fail", "all_pass"):
                self.curves.pop(signal, None)

    def require(self, kind: DataKind, *signals: Signal) -> Curve:
        """Return the curve of the first of these signals that the log has."""
        for signal in signals:
            if signal in self.curves:
                return self.curves[signal]
        raise MissingData(kind)

    def require_score(self) -> Curve:
        """Return the curve of success, or else of the reward."""
        return self.require("rewards", "success", "reward")

    def require_episodes(self, *, scored: bool = True) -> EpisodeTally:
        if not self.tally.episodes:
            raise MissingData("episodes")
        if scored and not self.tally.scored:
            raise MissingData("rewards")
        return self.tally

    def require_success(self) -> EpisodeTally:
        """Return the tally, if single episodes are known to have succeeded or failed."""
        tally = self.require_episodes()
        if not tally.series.get("success") or self.has_no_team_goal:
            raise MissingData("success")
        return tally

    def require_shift(self, curve: Curve) -> Shift:
        """Return a curve's change from its head to its tail."""
        if curve.shift is None:
            raise MissingData("steps" if self.is_training else "training")
        return curve.shift

    def examples(self, topic: str) -> tuple[Example, ...]:
        return self.tally.recent.of(topic)

    def lately(self, curve: Curve) -> str:
        """Say which steps a curve's tail covers, as the beginning of a sentence."""
        if not self.is_training:
            return "In this log"
        first = curve.tail.steps[0]
        last = curve.tail.steps[-1]
        return f"In step {last}" if first == last else f"In steps {first} to {last}"

    @property
    def score(self) -> Curve | None:
        """The curve of success, or else of the reward."""
        return self.curves.get("success") or self.curves.get("reward")

    @property
    def solved_share(self) -> float | None:
        """The share of episodes that succeed lately, if the score can be read as one."""
        score = self.score
        is_sum_of_rewards = "success" not in self.curves and len(self.channels) > 1
        if score is None or is_sum_of_rewards or min(score.values) < 0 or max(score.values) > 1:
            return None
        return score.tail.mean

    @property
    def is_solved(self) -> bool:
        """Whether the run is known to have little left to learn."""
        return (self.solved_share or 0) >= SOLVED

    @property
    def is_learning(self) -> bool:
        """Whether the score has risen, or without a goal for the team, any role's reward."""
        curves = [self.score]
        if self.has_no_team_goal:
            curves += [role_curves.get("reward") for role_curves in self.roles.values()]
        return any(curve and curve.shift and curve.shift.rose for curve in curves)

    def unless_learning(self, severity: Severity) -> Severity:
        """Lower a severity to `info` while the run learns: a fault that it gets past costs time at most."""
        return "info" if self.is_learning else severity

    @property
    def rising_channel(self) -> str | None:
        """The term of the reward, beside success, that has risen most."""
        shifts = {name: curve.shift for name, curve in self.channels.items() if name != self.success_channel}
        rises = {name: shift.size for name, shift in shifts.items() if shift and shift.rose}
        return max(rises, key=rises.__getitem__, default=None)

    @property
    def held_out_shift(self) -> Shift | None:
        """The change from the first evaluation to the last. Its standard error is not known."""
        curve = self.curves.get("held_out")
        if curve is None or len(curve) < 2:
            return None
        return Shift(before=curve.values[0], after=curve.values[-1], error=0.0)


def _as_rate(curve: Curve) -> Curve:
    """Scale a reward for correctness to the range from 0 to 1, as a right answer may earn more."""
    most = max(1.0, *curve.values)
    return Curve(curve.steps, [max(0.0, value / most) for value in curve.values], curve.counts)
