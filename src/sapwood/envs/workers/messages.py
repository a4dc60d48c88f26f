"""The messages between the training process and a worker.

A user's own values travel as bytes within a message, so one that cannot be pickled fails its call alone.
"""

import pickle
from dataclasses import dataclass
from typing import Any

from sapwood.config.settings import EnvSettings
from sapwood.core.message import Message
from sapwood.core.redaction import Remembered
from sapwood.envs.workers.fingerprint import EnvFingerprint

HEADER_BYTES = 8  # which give a message's length
LOAD = "__load__"  # the method of a worker's first call
OPEN = "__init__"  # the method that makes an instance


def frame_message(message: Any) -> bytes:
    """The pickled message, behind its length."""
    data = pickle.dumps(message)
    return len(data).to_bytes(HEADER_BYTES) + data


# To the worker. A `number` is always that of a call.


@dataclass(frozen=True)
class CallRequest:
    """Call a method of an instance."""

    number: int
    instance: int
    on_main_thread: bool
    method: str
    arguments: bytes


@dataclass(frozen=True)
class LoadEnv:
    """The argument of a worker's first call, which imports the user's code."""

    settings: EnvSettings
    secrets: Remembered
    fingerprint: EnvFingerprint | None
    is_shared: bool
    is_first: bool


@dataclass(frozen=True)
class CancelCall:
    """Stop a call, and send no result."""

    number: int


@dataclass(frozen=True)
class DropInstance:
    """Forget an instance, and end its thread."""

    instance: int


@dataclass(frozen=True)
class ModelReply:
    """The answer to a `CallModel`."""

    request_id: int
    result: bytes  # text, or an exception


# From the worker.


@dataclass(frozen=True)
class CallStarted:
    """A call now runs on this thread. An async call says so again when it moves to the event loop."""

    number: int
    thread: int  # the system's id
    on_main_thread: bool


@dataclass(frozen=True)
class CallEnded:
    """The result of a call, and what it showed about threads."""

    number: int
    result: bytes  # an `EnvError` if it failed
    needs_main_thread: bool = False  # it met an error for being on another, so its result is void
    has_bound_objects: bool = False  # and the worker may hold objects that the main thread cannot use
    seconds: float = 0.0
    cpu_seconds: float = 0.0


@dataclass(frozen=True)
class DeadlinePaused:
    """A call begins (+1) or ends (-1) a pause of its deadline."""

    number: int
    change: int


@dataclass(frozen=True)
class CallModel:
    """The user's code calls the model in one of its options."""

    number: int | None  # of the call that asks
    request_id: int
    option: str
    messages: tuple[Message, ...]
    max_tokens: int
    temperature: float
    seed: int


@dataclass(frozen=True)
class LogMessage:
    """A record of the worker's log, for the training process's handlers."""

    logger: str
    level: int
    text: str


# Both ways.


@dataclass(frozen=True)
class Ping:
    """The worker's main thread sends it back, unless something holds that thread up."""
