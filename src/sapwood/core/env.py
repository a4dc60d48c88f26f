"""What an environment's author writes against."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from sapwood.core.episode import AGENT, Score
from sapwood.core.task import Task


@dataclass(frozen=True)
class Tool:
    """A tool the model may call. `parameters` maps each name to its description; all are required."""

    name: str
    description: str = ""
    parameters: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class ToolCall:
    """A call to a declared tool, with exactly its parameters, each as text."""

    name: str
    arguments: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Action:
    """The model's reply without its reasoning. If the environment has tools, `calls` is never empty."""

    text: str
    calls: tuple[ToolCall, ...] = ()
    role: str = AGENT


@dataclass(frozen=True)
class Step:
    """The result of an action. Give one observation for each call if there were several."""

    observation: str | Sequence[str] = ""
    done: bool = False
    status: Literal["ok", "invalid", "tool_error"] = "ok"
    shaping: Mapping[str, float] = field(default_factory=dict)


class Env(ABC):
    """A task family. Each episode gets a new instance, made with the recipe's `[env]` options.

    `reset`, `step`, `verify` and `close` may be plain or `async`. Answer a bad action with a `Step`:
    an exception means that the environment is broken, and leaves the episode unscored.
    """

    instructions: str = ""
    tools: Sequence[Tool] = ()
    accepts_cut_replies: bool = False  # whether `step` should see text that hit the token cap

    @abstractmethod
    def tasks(self) -> Iterable[Task]:
        """Every task, the same on every call. `train` tasks are trained on and `test` tasks held out."""

    @abstractmethod
    def reset(self, task: Task, seed: int) -> str | Awaitable[str]:
        """Start the episode and return the first observation."""

    @abstractmethod
    def step(self, action: Action) -> Step | Awaitable[Step]: ...

    @abstractmethod
    def verify(self, task: Task) -> float | Score | Awaitable[float | Score | None] | None:
        """Score the true state once the episode has ended, for any reason. None means unscored."""

    def reference(self, task: Task) -> Sequence[str | ToolCall] | None:
        """The replies that solve `task`, if known."""
        return None

    def examples(self) -> Sequence[Task]:
        """Tasks whose reference solutions are shown in the prompt as worked examples."""
        return ()

    def close(self) -> Awaitable[None] | None:
        """Release what the episode held."""
        return None
