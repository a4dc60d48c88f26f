"""The records that every log is read into. What a log does not say is None."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from sapwood.core.episode import AGENT, ActionStatus, Ending, Failure

Framework = Literal["sapwood", "trl", "verl", "verifiers", "harbor", "other"]

# The metrics that the doctor knows. `dialects` says which of a framework's keys gives which.
Signal = Literal[
    "reward",
    "success",
    "held_out",
    # Shares of groups.
    "all_fail",
    "all_pass",
    "flat",  # whose rewards tie
    "tied_batch",  # 1 if all rewards of the step tie
    "identical",
    # Shares of episodes, by the limit that ended them.
    "token_cap",
    "turn_cap",
    "context_limit",
    # The length of an episode's replies.
    "tokens",
    "characters",
    "longest",
    "turns",
    # Shares of turns, and of episodes.
    "invalid",
    "tool_error",
    "repeated",
    "unscored",
    # The learner's.
    "entropy",
    "kl",
    "grad_norm",
    "ignores_rewards",  # 1 if the step's advantages did not come from its rewards
    "not_finite",
    "logprob_gap",
    "prob_gap",
]
RoleSignal = Literal["reward", "advantage", "signal", "invalid", "grad_norm"]


@dataclass(slots=True)
class Move:
    """A logged turn: one reply of the model, and its result."""

    text: str
    result: str = ""
    status: ActionStatus | None = None
    tool: str = ""
    role: str = AGENT
    reward: float | None = None  # of its role, where that is not the episode's
    advantage: float | None = None
    seat: int = 0
    images: Sequence[str] = ()  # the digests of those in its result

    @property
    def observation(self) -> tuple[str, ...]:
        """The text and the images of its result, in a form that can be compared and hashed."""
        return self.result, *self.images


@dataclass(slots=True)
class Rollout:
    """A logged episode, with as much of it as any framework logs."""

    place: str  # its file and line
    task: str
    prompt: str
    moves: Sequence[Move]
    step: int | None = None
    group: str = ""  # within its step; by default its task
    reward: float | None = None
    success: float | None = None
    channels: Mapping[str, float] = field(default_factory=dict)
    ending: Ending | None = None
    tokens: int | None = None
    answer: str | None = None  # the expected one
    advantage: float | None = None
    failure: Failure | None = None
    env: str = ""  # in a mix
    harness: str = ""
    held_out: bool = False  # from an evaluation during training
    images: Sequence[str] = ()  # the digests of those in its prompt

    @property
    def is_unscored(self) -> bool:
        """Whether its verifier gave no score. If that raised on the reply, it has a failure's reward."""
        return self.reward is None or (self.failure is not None and self.failure.is_of_reply)


@dataclass(frozen=True)
class MetricsRow:
    """The metrics that a framework logged for one step."""

    step: int
    signals: Mapping[Signal, float]
    channels: Mapping[str, float] = field(default_factory=dict)
    role_norms: Mapping[str, float] = field(default_factory=dict)  # of the gradient


@dataclass(frozen=True)
class Log:
    """One run or evaluation, whichever framework wrote it."""

    path: Path
    framework: Framework
    metrics: Sequence[MetricsRow]
    rollouts: Callable[[], Iterator[Rollout]]  # streamed from the disk at each call
    notes: Counter[str]  # what could not be read, and how often; complete once the rollouts are read
    success_channel: str | None = "success"  # the part of the reward that stands for it
    recipe: Mapping[str, Any] = field(default_factory=dict)  # by dotted key. For advice, never for evidence
