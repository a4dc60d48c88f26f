"""A running environment, in which every call has a deadline, a checked result, and an owner if it fails."""

import functools
import logging
import math
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

from sapwood.chat.calls import BadCall
from sapwood.core.deadlines import deadline
from sapwood.core.env import Action, Content, Move, Step, ToolCall
from sapwood.core.episode import Failure, Score
from sapwood.core.errors import Part
from sapwood.core.image import Image
from sapwood.core.message import Message, Speaker
from sapwood.core.redaction import redact_error, redact_result
from sapwood.core.task import Task
from sapwood.envs.errors.verifier_errors import is_caused_by_reply
from sapwood.envs.hosts import EnvError, Host, WorkerLost
from sapwood.envs.rewards import Reply

log = logging.getLogger(__name__)

Grade = Callable[[Sequence[Reply]], Awaitable[list[Score | Failure]]]


class Outage(Exception):
    """The environment or verifier broke. It is no fault of the model's, so it earns no reward at all."""

    def __init__(self, part: Part, summary: str, trace: str = "", *, is_of_reply: bool = False) -> None:
        summary = redact_error(summary)
        trace = redact_error(trace)
        super().__init__(summary)
        self.failure = Failure(part, summary, trace, is_of_reply)


class FinalOutage(Outage):
    """One after which the episode is not played again, as that would not help or would be a second chance."""


class WorkerOutage(Outage):
    """The episode's worker died, which says nothing about the environment."""


class EpisodeEnv(Protocol):
    """The environment of one episode, as a harness plays it: a `LiveEnv`, perhaps within wrappers."""

    @property
    def task(self) -> Task: ...

    async def reset(self, seed: int) -> tuple[Message, ...]:
        """Start the episode, and give its opening messages."""

    async def allowed_actions(self) -> Sequence[Move]: ...

    async def step(self, action: Action) -> Step:
        """Take an action. The step's observation is always a tuple of at least one text."""

    def refuse(self, call: BadCall) -> str:
        """The answer to a malformed call, which changes nothing."""

    async def verify(self) -> Score:
        """Score the episode as it now stands."""

    async def finish(self) -> Score | Reply:
        """Like `verify`, but a reply for reward functions is handed back, to be scored with its batch."""

    def checked_score(self, result: Any, source: str) -> Score:
        """Make a valid, weighted `Score` of what a user's function returned. `source` names the function."""

    async def call(self, method: str, *arguments: Any) -> Any:
        """Call any method of the instance, under the deadline. Raises `Outage`."""


class CallInProgress(NamedTuple):
    """The call of an environment that is now running."""

    method: str
    started_at: float


class LiveEnv:
    """An `EpisodeEnv` that calls the user's instance on its host."""

    def __init__(
        self, host: Host, task: Task, timeout: float, weights: Mapping[str, float], grade: Grade | None = None
    ) -> None:
        self._grade = grade
        self._weights = weights
        self._host = host
        self._timeout = timeout
        self._known_to_model: list[str] = []  # the opening and its own replies, which need no redaction
        self.task = task
        self.pending: CallInProgress | None = None

    async def reset(self, seed: int) -> tuple[Message, ...]:
        opening = await self.call("reset", self.task, seed)
        entries: Any = [{"role": "user", "content": opening}] if _is_content(opening) else opening
        if not (isinstance(entries, Sequence) and entries and all(map(_is_message, entries))):
            raise Outage(
                "state",
                f"reset returned {opening!r:.80}; return text, a list of images and text, or chat messages",
            )
        messages = tuple(_message(entry["role"], entry["content"]) for entry in entries)
        if any(message.images and message.speaker != "user" for message in messages):
            raise Outage("state", "reset put an image in a message that is not the user's; move it to one")
        self._known_to_model = [message.text for message in messages]
        return messages

    async def allowed_actions(self) -> Sequence[Move]:
        moves = await self.call("allowed_actions")
        is_list = isinstance(moves, list | tuple) and bool(moves)
        if not (is_list and all(isinstance(move, str | ToolCall) for move in moves)):
            raise Outage("state", f"allowed_actions returned {moves!r:.80}; return a list of replies")
        return moves

    async def step(self, action: Action) -> Step:
        step = await self.call("step", action)
        if not isinstance(step, Step):
            raise Outage("state", f"step returned {step!r:.80}; return a sapwood.Step")
        texts = [step.observation] if isinstance(step.observation, str) else step.observation
        if not _is_sequence_of(str, texts):
            raise Outage("state", f"step observed {step.observation!r:.80}; give text, or a list of texts")
        if step.status not in ("ok", "invalid", "tool_error"):
            raise Outage("state", f"step gave the status {step.status!r:.80}; give ok, invalid or tool_error")
        if not _is_sequence_of(Image, step.images):
            raise Outage("state", f"step gave images={step.images!r:.80}; give a list of sapwood.Image")
        shaping = self._weighted(step.shaping, "state")
        self._known_to_model += [action.text, *(str(call.arguments) for call in action.calls)]
        observation = tuple(self._without_secrets(text, step.status) for text in texts)
        return replace(step, observation=observation or ("",), shaping=shaping, images=tuple(step.images))

    def refuse(self, call: BadCall) -> str:
        return call.observation

    async def verify(self) -> Score:
        result = await self.finish()
        if isinstance(result, Score):
            return result
        assert self._grade
        (graded,) = await self._grade([result])
        if isinstance(graded, Failure):
            raise Outage(graded.part, graded.summary, graded.traceback, is_of_reply=graded.is_of_reply)
        return graded

    async def finish(self) -> Score | Reply:
        try:
            result = await self.call("verify", self.task)
        except Outage as outage:
            if not outage.failure.is_of_reply:
                raise
            # Once more, as a transient fault must not count against the model.
            result = await self.call("verify", self.task)
        if isinstance(result, Reply):
            return result
        if result is None:
            raise Outage("verifier", "verify gave None, which means no score; give 0 for a failed episode")
        return self.checked_score(result, "verify")

    def checked_score(self, result: Any, source: str) -> Score:
        score = result if isinstance(result, Score) else Score(result)
        success = _as_number(score.success)
        if not 0 <= success <= 1:
            raise Outage(
                "verifier", f"{source} returned {score.success!r:.80}; success is a number from 0 to 1"
            )
        assertions = {str(name): bool(passed) for name, passed in score.assertions.items()}
        if not (isinstance(score.own, Mapping) and all(map(_is_finite, score.own.values()))):
            raise Outage(
                "verifier", f"{source} gave own={score.own!r:.80}; give a finite number for each role"
            )
        own = {str(name): float(reward) for name, reward in score.own.items()}
        shaping = self._weighted(score.shaping, "verifier")
        return replace(score, success=success, shaping=shaping, assertions=assertions, own=own)

    async def call(self, method: str, *arguments: Any) -> Any:
        part: Part = "verifier" if method == "verify" else "state"
        # The pool reads this, to say which call a slow run is waiting for.
        self.pending = CallInProgress(method, time.monotonic())
        try:
            async with deadline(self._timeout):
                if method == "__init__":
                    return await self._host.open()
                return await self._host.call(method, *arguments)
        except TimeoutError:
            raise Outage(part, f"{method} took over {self._timeout:g} s (rollout.call_timeout)") from None
        except WorkerLost:
            raise WorkerOutage("state", f"its worker was lost during {method}") from None
        except EnvError as error:
            is_of_reply = False
            if method == "verify":
                is_of_reply = is_caused_by_reply(error.class_names, error.trace, is_outage=error.is_outage)
            summary = f"{method} raised {error.summary}"
            raise Outage(part, summary, error.trace, is_of_reply=is_of_reply) from None
        finally:
            self.pending = None

    def _without_secrets(self, text: str, status: str) -> str:
        redacted = redact_result(text, status, self._known_to_model)
        if redacted != text:
            _warn_of_hidden_secret()
        return redacted

    def _weighted(self, shaping: Mapping[str, float], part: Part) -> dict[str, float]:
        """Shaping rewards times their weights in `env.channels`."""
        checked = _checked_shaping(shaping, part)
        return {name: value * self._weights.get(name, 1.0) for name, value in checked.items()}


@functools.cache  # so that it warns once
def _warn_of_hidden_secret() -> None:
    log.warning(
        "An observation held a secret, so the model was shown <hidden> in its place. "
        "If the model must read an option's value, give the option a name that is no secret's."
    )


def _is_sequence_of(item_class: type, value: Any) -> bool:
    return isinstance(value, Sequence) and all(isinstance(item, item_class) for item in value)


def _is_message(entry: Any) -> bool:
    has_role = isinstance(entry, Mapping) and entry.get("role") in ("system", "user", "assistant")
    return has_role and _is_content(entry.get("content"))


def _is_content(content: Any) -> bool:
    is_list = isinstance(content, list | tuple) and bool(content)
    return isinstance(content, str) or (is_list and all(isinstance(part, str | Image) for part in content))


def _message(speaker: Speaker, content: Content) -> Message:
    parts = [content] if isinstance(content, str) else content
    text = "\n".join(part for part in parts if isinstance(part, str))
    return Message.of(speaker, text, (part for part in parts if isinstance(part, Image)))


def _is_finite(value: Any) -> bool:
    return math.isfinite(_as_number(value))


def _as_number(value: Any) -> float:
    """The value as a float, or NaN, which fails every test of a range, if it is no number."""
    try:
        return math.nan if isinstance(value, str) else float(value)
    except (TypeError, ValueError):
        return math.nan


def _checked_shaping(shaping: Mapping[str, float], part: Part) -> dict[str, float]:
    if not isinstance(shaping, Mapping):
        raise Outage(part, f"shaping is {shaping!r:.80}; give a dict of named numbers")
    for name, value in shaping.items():
        if name == "success" or not _is_finite(value):
            raise Outage(
                part,
                f"shaping {name} is {value!r:.80}; give a finite number, under a name other than success",
            )
    return {str(name): float(value) for name, value in shaping.items()}
