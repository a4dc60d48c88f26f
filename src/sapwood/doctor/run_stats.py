"""All the evidence that a detector may use. It holds no recipe."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from sapwood.core.errors import Part
from sapwood.core.finding import Example, Severity
from sapwood.doctor.remedies import Remedy
from sapwood.doctor.tallies.common import Series
from sapwood.doctor.tallies.episodes import Tally
from sapwood.logs.records import Reading, RoleSignal, Signal
from sapwood.stats.trends import Curve, Shift

SOLVED = 0.8  # the level from which a run has little left to learn

Lack = Literal[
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

    def __init__(self, lack: Lack) -> None:
        self.lack = lack


@dataclass(frozen=True)
class Detection:
    """What a detector saw. With its id, and its remedy in the framework's words, it is a finding."""

    part: Part
    severity: Severity
    evidence: str
    remedy: Remedy
    onset: int | None
    numbers: Mapping[str, float]
    examples: tuple[Example, ...] = ()
    tasks: Sequence[str] = ()


class RunStats:
    def __init__(self, readings: Iterable[Reading], tally: Tally, success_channel: str | None) -> None:
        signals: dict[Signal, Series] = defaultdict(Series)
        channels: dict[str, Series] = defaultdict(Series)
        roles: dict[tuple[str, RoleSignal], Series] = defaultdict(Series)
        for reading in readings:
            for role, norm in reading.role_norms.items():
                roles[role, "grad_norm"].add(reading.step, norm)
            for signal, value in reading.signals.items():
                signals[signal].add(reading.step, value)
            for name, value in reading.channels.items():
                channels[name].add(reading.step, value)
        tally.groups.close()
        self.tally, self.is_training = tally, bool(signals) or tally.has_steps
        # A framework's metrics cover every episode, where its dumps may hold only some.
        self.curves = {name: series.curve() for name, series in {**tally.series, **signals}.items() if series}
        self.channels = {name: series.curve() for name, series in {**tally.channels, **channels}.items()}
        self.roles: dict[str, dict[RoleSignal, Curve]] = {}  # of a team
        for (role, figure), series in {**tally.roles.series, **roles}.items():
            self.roles.setdefault(role, {})[figure] = series.curve()
        self.success_channel = success_channel if success_channel in self.channels else None
        if "success" not in self.curves and self.success_channel:
            self.curves["success"] = _as_a_rate(self.channels[self.success_channel])
        is_idle = "success" in self.curves and not any(self.curves["success"].values)
        self.is_paid_apart = tally.roles.are_zero_sum or (tally.roles.have_own_rewards and is_idle)
        if self.is_paid_apart:  # the team's success is then no aim, and says nothing of the learning
            self.channels, self.success_channel = {}, None
            for signal in ("success", "reward", "all_fail", "all_pass"):
                self.curves.pop(signal, None)

    def need(self, lack: Lack, *signals: Signal) -> Curve:
        """The first of them that the log has."""
        for signal in signals:
            if signal in self.curves:
                return self.curves[signal]
        raise MissingData(lack)

    def need_episodes(self, *, scored: bool = True) -> Tally:
        if not self.tally.episodes:
            raise MissingData("episodes")
        if scored and not self.tally.scored:
            raise MissingData("rewards")
        return self.tally

    def need_success(self) -> Tally:
        """Of single episodes."""
        if not self.need_episodes().series.get("success") or self.is_paid_apart:
            raise MissingData("success")
        return self.tally

    def need_trend(self, shift: Shift | None) -> Shift:
        if shift is None:
            raise MissingData("steps" if self.is_training else "training")
        return shift

    def examples(self, topic: str) -> tuple[Example, ...]:
        return self.tally.latest.of(topic)

    def lately(self, curve: Curve) -> str:
        """Where its tail lies, to begin a sentence with."""
        first, last = curve.tail.steps[0], curve.tail.steps[-1]
        if not self.is_training:
            return "In this log"
        return f"In step {last}" if first == last else f"In steps {first} to {last}"

    @property
    def score(self) -> Curve | None:
        return self.curves.get("success") or self.curves.get("reward")

    @property
    def level(self) -> float | None:
        """The share that is solved lately, if the score can be read as one."""
        if "success" not in self.curves and (len(self.channels) > 1 or not self.score):
            return None
        assert self.score
        return self.score.tail.mean if 0 <= min(self.score.values) <= max(self.score.values) <= 1 else None

    @property
    def is_learning(self) -> bool:
        own = [curves.get("reward") for curves in self.roles.values() if self.is_paid_apart]
        return any(curve and curve.shift and curve.shift.rose for curve in (self.score, *own))

    def unless_learning(self, severity: Severity) -> Severity:
        """A fault that the run is getting past costs time at most."""
        return "info" if self.is_learning else severity

    @property
    def rising_channel(self) -> str | None:
        """The part of the reward, beside success, that has risen most."""
        shifts = {name: curve.shift for name, curve in self.channels.items() if name != self.success_channel}
        rises = {name: shift.size for name, shift in shifts.items() if shift and shift.rose}
        return max(rises, key=rises.__getitem__, default=None)

    @property
    def held_out_shift(self) -> Shift | None:
        """From the first evaluation to the last. Its error is not known."""
        curve = self.curves.get("held_out")
        return Shift(curve.values[0], curve.values[-1], 0.0) if curve and len(curve) > 1 else None


def _as_a_rate(curve: Curve) -> Curve:
    """A right answer may earn more than 1."""
    most = max(1.0, *curve.values)
    return Curve(curve.steps, [max(0.0, value / most) for value in curve.values], curve.counts)
