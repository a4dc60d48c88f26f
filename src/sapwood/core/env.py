"""What an environment's author writes against."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from sapwood.core.episode import AGENT, Score
from sapwood.core.image import Image
from sapwood.core.task import Column, Task


@dataclass(frozen=True)
class Tool:
    """A tool the model may call. A parameter is a description, if it is text, or else a JSON schema."""

    name: str
    description: str = ""
    parameters: Mapping[str, str | Mapping[str, Any]] = field(default_factory=dict)
    optional: Collection[str] = ()
    multiline: bool = False  # whether, in the line format, its last parameter takes the rest of the reply
    irreversible: bool = False  # whether a call reaches beyond the episode, and so must never be replayed

    def schema_of(self, parameter: str) -> dict[str, Any]:
        given = self.parameters[parameter]
        return {"type": "string", "description": given} if isinstance(given, str) else dict(given)


@dataclass(frozen=True)
class ToolCall:
    """A call to a declared tool, with all its required parameters and no unknown ones."""

    name: str
    arguments: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Action:
    """The model's reply without its reasoning. With tools, `calls` is empty only if `accepts_text`."""

    text: str
    calls: tuple[ToolCall, ...] = ()
    role: str = AGENT
    token_ids: tuple[int, ...] = ()  # empty unless a local model wrote it
    with_reasoning: str = ""  # the whole reply


@dataclass(frozen=True)
class Step:
    """The result of an action. Give one observation for each call if there were several."""

    observation: str | Sequence[str] = ""
    done: bool = False
    status: Literal["ok", "invalid", "tool_error"] = "ok"
    shaping: Mapping[str, float] = field(default_factory=dict)
    images: Sequence[Image] = ()  # shown before the observation


Move = str | ToolCall  # a reply, apart from the format that a model would write it in
Content = str | Sequence[str | Image]
Opening = Content | Sequence[Mapping[str, Any]]  # what the user says, or messages with a role and a content


class Env(ABC):
    """A task family. Each episode gets a new instance, made with the recipe's `[env]` options.

    The methods of an episode may be plain or `async`. Answer a bad action with a `Step`: an exception
    means that the environment is broken, and leaves the episode unscored.
    """

    instructions: str = ""
    tools: Sequence[Tool] = ()
    columns: Sequence[Column] = ()  # what it needs of a task file
    accepts_text: bool = False  # whether, beside its tools, `step` should see a reply that calls none
    accepts_cut_replies: bool = False  # whether `step` should see text that hit the token cap

    # An episode.

    @abstractmethod
    def reset(self, task: Task, seed: int) -> Opening | Awaitable[Opening]:
        """Start the episode and return the first observation."""

    @abstractmethod
    def step(self, action: Action) -> Step | Awaitable[Step]: ...

    @abstractmethod
    def verify(self, task: Task) -> float | Score | Awaitable[float | Score | None] | None:
        """Score the true state once the episode has ended, for any reason. None means unscored."""

    def allowed_actions(self) -> Sequence[Move] | None:
        """The replies that make sense now, for `harness.allowed_actions`."""
        return None

    def snapshot(self) -> object | None:
        """The episode's state, to be given to `restore`; None if it cannot be saved."""
        return None

    def restore(self, snapshot: Any) -> None:
        raise NotImplementedError("an environment with snapshot() needs restore(snapshot)")

    def close(self) -> Awaitable[None] | None:
        """Release what the episode held."""
        return None

    # The tasks. These are asked of an instance that never plays.

    def tasks(self) -> Iterable[Task]:
        """Every task, the same on every call. A file in `env.tasks` takes its place."""
        return ()

    def shown_tools(self, task: Task) -> Collection[str] | None:
        """The names of those that the prompt shows for `task`, if not all. `step` may get calls of any."""
        return None

    def reference(self, task: Task) -> Sequence[Move] | None:
        """The replies that solve `task`, if known."""
        return None

    def examples(self) -> Sequence[Task]:
        """Tasks whose reference solutions are shown in the prompt as worked examples."""
        return ()

    def expected(self, task: Task) -> str | None:
        """The right answer, if there is one. `check` looks for it in the prompt, and for common ones."""
        return None

    def guesses(self) -> Sequence[Move]:
        """Replies that need no reading of the task. `check` lists the tasks that one of them solves."""
        return ()

    # Private hooks. Worlds define them, so that the code which loads environments need not know of worlds.

    def _apply_patches(self, patches: Sequence[Any]) -> None:
        """Apply `env.patches` to this new instance. A class that does not override it is given none."""
        return None

    def _verifier_digest(self) -> str | None:
        """A hash of any data that decides the score, beside the source of `verify`."""
        return None
