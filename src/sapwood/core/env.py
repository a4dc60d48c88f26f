"""The environment interface: `Env`, and the tools, actions and steps that pass through it."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from sapwood.core.episode import AGENT, Score
from sapwood.core.image import Image
from sapwood.core.task import Column, Task


@dataclass(frozen=True)
class Tool:
    """The declaration of a tool that the model may call.

    Each parameter maps to a JSON schema, or to a description if its value is text.
    """

    name: str
    description: str = ""
    parameters: Mapping[str, str | Mapping[str, Any]] = field(default_factory=dict)
    optional: Collection[str] = ()  # the parameters that a call may leave out
    multiline: bool = False  # whether, in the line format, its last parameter takes the rest of the reply
    irreversible: bool = False  # whether a call reaches beyond the episode, and so must never be replayed
    _returns: Mapping[str, Any] | None = field(default=None, repr=False)  # a schema, which TRL shows
    _is_open: bool = field(default=False, repr=False)  # whether an agent's schema allows further arguments

    def schema_of(self, parameter: str) -> dict[str, Any]:
        """Return the JSON schema of one parameter."""
        declared = self.parameters[parameter]
        if isinstance(declared, str):
            return {"type": "string", "description": declared}
        return dict(declared)


@dataclass(frozen=True)
class ToolCall:
    """A call to a declared tool, with all its required parameters and no unknown ones."""

    name: str
    arguments: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Action:
    """The model's reply, parsed, as `Env.step` gets it."""

    text: str  # without the reasoning
    calls: tuple[ToolCall, ...] = ()  # if there are tools, it is empty only under `Env.accepts_text`
    role: str = AGENT
    token_ids: tuple[int, ...] = ()  # empty unless a local model wrote it
    with_reasoning: str = ""  # the whole reply


@dataclass(frozen=True)
class Step:
    """The environment's response to an action: the next observation, and whether the episode is over."""

    observation: str | Sequence[str] = ""  # one for each call, if there were several
    done: bool = False
    status: Literal["ok", "invalid", "tool_error"] = "ok"
    shaping: Mapping[str, float] = field(default_factory=dict)  # the rewards of this turn, by channel
    images: Sequence[Image] = ()  # shown before the observation


Move = str | ToolCall  # a reply, apart from the format that a model would write it in
Content = str | Sequence[str | Image]
Opening = Content | Sequence[Mapping[str, Any]]  # what the user says, or messages with a role and a content


class Env(ABC):
    """The base class of environments: a family of tasks, how actions change one, and how it is scored.

    Each episode gets a new instance, made with the recipe's `[env]` options. It is called in this order,
    and each of these methods may be plain or `async`:

        reset(task, seed)    gives the first observation
        step(action)         for each reply, until it is done or a limit is reached
        verify(task)         gives the reward
        close()

    Answer a bad action with a `Step`. An exception means that the environment is broken, and leaves the
    episode unscored.
    """

    instructions: str = ""  # the system prompt
    tools: Sequence[Tool] = ()
    columns: Sequence[Column] = ()  # what it needs of a task file
    accepts_text: bool = False  # whether, beside its tools, `step` should see a reply that calls none
    accepts_cut_replies: bool = False  # whether `step` should see text that hit the token cap

    # Playing one episode.

    @abstractmethod
    def reset(self, task: Task, seed: int) -> Opening | Awaitable[Opening]:
        """Start the episode and return the first observation."""

    @abstractmethod
    def step(self, action: Action) -> Step | Awaitable[Step]:
        """Apply the action and return its result."""

    @abstractmethod
    def verify(self, task: Task) -> float | Score | Awaitable[float | Score | None] | None:
        """Score the true state once the episode has ended, for any reason. None means unscored."""

    def allowed_actions(self) -> Sequence[Move] | None:
        """Return the replies that make sense now, for `harness.allowed_actions`."""
        return None

    def snapshot(self) -> object | None:
        """Return the episode's state, to be given to `restore`, or None if it cannot be saved."""
        return None

    def restore(self, snapshot: Any) -> None:
        """Take on the state that `snapshot` returned."""
        raise NotImplementedError("an environment with snapshot() needs restore(snapshot)")

    def close(self) -> Awaitable[None] | None:
        """Release what the episode held."""
        return None

    # Describing the tasks. These are asked of an instance that never plays.

    def tasks(self) -> Iterable[Task]:
        """Return every task, the same on every call. A file in `env.tasks` takes their place."""
        return ()

    def shown_tools(self, task: Task) -> Collection[str] | None:
        """Name the tools that the prompt shows for `task`, if not all. `step` may get calls of any."""
        return None

    def reference(self, task: Task) -> Sequence[Move] | None:
        """Return the replies that solve `task`, if known."""
        return None

    def examples(self) -> Sequence[Task]:
        """Return the tasks whose reference solutions are shown in the prompt as few-shot examples."""
        return ()

    def expected(self, task: Task) -> str | None:
        """Return the right answer, if any. `check` looks for it in the prompt, and for common ones."""
        return None

    def guesses(self) -> Sequence[Move]:
        """Return replies that need no reading of the task. `check` lists the tasks that they solve."""
        return ()

    # Private. As in TRL, no task is held out, `step` gets every reply however malformed, and reward
    # functions are called on nothing but the model's replies.
    _follows_trl = False

    # Private hooks. Worlds define them, so that the code which loads environments need not know of worlds.

    def _apply_patches(self, patches: Sequence[Any]) -> None:
        """Apply `env.patches` to this new instance. A class that does not override it is given none."""
        return None

    def _verifier_digest(self) -> str | None:
        """Return a hash of any data that decides the score, beside the source of `verify`."""
        return None
