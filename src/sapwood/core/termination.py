"""SIGTERM, which Slurm, Kubernetes and `docker stop` send, stops a command as Ctrl-C does."""

import contextlib
import math
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any

REPEAT_SECONDS = 10.0


class Terminated(KeyboardInterrupt):
    """Whatever saves on Ctrl-C saves on this too."""


class _Handler:
    def __init__(self) -> None:
        self._last = -math.inf

    def __call__(self, *_: Any) -> None:
        # One request often arrives twice: sent to the process group, and passed on by a launcher.
        if time.monotonic() - self._last > REPEAT_SECONDS:
            self._last = time.monotonic()
            raise Terminated


@contextlib.contextmanager
def stopping_on_sigterm() -> Iterator[None]:
    """Unless the program has a handler of its own."""
    if not _is_main_thread() or signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, _Handler())
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


@contextlib.contextmanager
def keeping_sigterm() -> Iterator[None]:
    """Around a library that puts a handler of its own in the place of ours."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if _is_main_thread() and isinstance(handler, _Handler):
            signal.signal(signal.SIGTERM, handler)


def stopping_handlers() -> dict[int, Any]:
    """By signal, those that would raise `KeyboardInterrupt` in this thread."""
    if not _is_main_thread():
        return {}
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    return {
        number: handler
        for number, handler in handlers.items()
        if handler is signal.default_int_handler or isinstance(handler, _Handler)
    }


def outlive_sigterm() -> None:
    """For a helper process that its parent ends. Slurm signals all of a job's processes at once.

    With a handler and not SIG_IGN, which the programs that it starts would inherit.
    """
    signal.signal(signal.SIGTERM, lambda *_: None)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
