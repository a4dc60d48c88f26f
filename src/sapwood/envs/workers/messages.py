"""What the training process and a worker say to each other.

A user's own values travel as bytes within a message, so one that cannot be pickled fails its call alone.
"""

import pickle
from dataclasses import dataclass
from typing import Any

from sapwood.config.settings import EnvSettings
from sapwood.core.message import Message
from sapwood.core.redaction import Remembered
from sapwood.envs.workers.fingerprint import EnvFingerprint

HEADER = 8  # bytes that give a message's length
LOAD = "__load__"  # the method of a worker's first call
OPEN = "__init__"  # the method that makes an instance


def framed(message: Any) -> bytes:
    data = pickle.dumps(message)
    return len(data).to_bytes(HEADER) + data


# To the worker.


@dataclass(frozen=True)
class Request:
    number: int
    instance: int
    on_main_thread: bool
    method: str
    arguments: bytes


@dataclass(frozen=True)
class Load:
    """The argument of a worker's first call."""

    settings: EnvSettings
    secrets: Remembered
    original: EnvFingerprint | None
    is_shared: bool
    is_first: bool


@dataclass(frozen=True)
class Cancel:
    number: int


@dataclass(frozen=True)
class Drop:
    instance: int


@dataclass(frozen=True)
class ModelReply:
    question: int
    result: bytes  # text, or an exception


# From the worker.


@dataclass(frozen=True)
class Started:
    number: int
    thread: int  # the system's id
    on_main_thread: bool


@dataclass(frozen=True)
class Ended:
    number: int
    result: bytes  # an `EnvError` if it failed
    needs_main_thread: bool = False  # it met an error for being on another, so its result is void
    has_bound_objects: bool = False  # and the worker may hold objects that the main thread cannot use
    seconds: float = 0.0
    cpu_seconds: float = 0.0


@dataclass(frozen=True)
class Excused:
    number: int
    change: int


@dataclass(frozen=True)
class ModelQuestion:
    number: int | None  # of the call that asks
    question: int
    option: str
    messages: tuple[Message, ...]
    max_tokens: int
    temperature: float
    seed: int


@dataclass(frozen=True)
class Logged:
    logger: str
    level: int
    text: str


# Both ways.


@dataclass(frozen=True)
class Ping:
    """The worker's main thread sends it back."""
