"""The results of evaluations, as they are returned and stored. docs/reference.md explains each field."""

from dataclasses import dataclass, field
from typing import Any, Literal

from sapwood.core.usage import Usage
from sapwood.stats.intervals import Interval

FORMAT = 2

Verdict = Literal["widened", "sharpened", "narrowed", "better", "worse", "no_difference_shown"]


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """A model's mean success and reward over some tasks, with their 95% confidence intervals.

    All of those are None if no episode was scored.
    """

    success: float | None = None  # also None if no reward function judges correctness
    interval: Interval | None = None
    success_from: str | None = None  # the reward function, or the key that it returns
    reward: float | None = None  # the total
    reward_interval: Interval | None = None
    rewards: dict[str, float] = field(default_factory=dict)  # of each function, unweighted
    extras: dict[str, float] = field(default_factory=dict)  # of what else they returned or logged
    tasks: int = 0
    episodes: int = 0
    unscored: int = 0
    verifier_errors: int = 0  # episodes that count as failed, as the verifier raised on them
    unanswered: int = 0
    pass_at_k: dict[int, float] = field(default_factory=dict)
    pass_all_k: dict[int, float] = field(default_factory=dict)  # pass^k: all of k attempts succeed
    turns: float | None = None
    tokens: float | None = None
    usage: Usage = field(default_factory=Usage)
    endings: dict[str, int] = field(default_factory=dict)
    envs: dict[str, float] = field(default_factory=dict)
    roles: dict[str, float] = field(default_factory=dict)  # the mean reward of each role of a team

    @property
    def outcome(self) -> float | None:
        """The number to judge by: success, or without one the total reward."""
        return self.reward if self.success is None else self.success

    @property
    def outcome_interval(self) -> Interval | None:
        return self.reward_interval if self.success is None else self.interval

    @property
    def headline(self) -> str:
        if self.outcome is None or self.outcome_interval is None:
            return "not scored"
        low, high = self.outcome_interval
        measure = "reward" if self.success is None else "success"
        return f"{measure} {self.outcome:.2f} ({low:.2f} to {high:.2f}) on {self.tasks} tasks"

    def _repr_pretty_(self, printer: Any, _: bool) -> None:
        """What a notebook shows of it."""
        printer.text(self.headline)


@dataclass(frozen=True, kw_only=True)
class ModelEvaluation(Evaluation):
    """An evaluation that names its model and harness, with the one on out-of-domain tasks if any."""

    model: str
    commit: str | None = None  # of a model from the Hub
    harness: str
    tool_formats: dict[str, str | None] = field(default_factory=dict)  # by environment
    ood: Evaluation | None = None


@dataclass(frozen=True)
class Gain:
    """The mean of the differences on each task, with its confidence interval."""

    mean: float
    interval: Interval


@dataclass(frozen=True)
class Comparison:
    """The model's gains over the one in `eval.against`, on the tasks that both have a score for."""

    tasks: int
    success: Gain | None
    pass_at_k: dict[int, Gain]
    verdict: Verdict
    only_model: tuple[str, ...]  # the tasks that it alone ever solved
    only_against: tuple[str, ...]
    reward: Gain | None = None

    @property
    def outcome(self) -> Gain:
        gain = self.success or self.reward
        assert gain
        return gain


@dataclass(frozen=True, kw_only=True)
class HarnessEvaluation(Evaluation):
    """The same model's evaluation in one of `eval.harnesses`."""

    harness: str
    gain: Gain | None  # over the recipe's own


@dataclass(frozen=True, kw_only=True)
class EvalReport(ModelEvaluation):
    """The result of `sapwood eval`: a model's evaluation, and its comparisons with others."""

    format: int = FORMAT
    split: str
    against: ModelEvaluation | None
    comparison: Comparison | None
    harnesses: dict[str, HarnessEvaluation] = field(default_factory=dict)
    spread: float | None = None  # from the worst harness to the best
    demonstrations: int | None
    out: str
