"""Ctrl-C and SIGTERM during a step."""

import contextlib
import logging
import signal
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from sapwood.core.termination import stopping_handlers

log = logging.getLogger(__name__)

T = TypeVar("T")


class Interrupts:
    """Lets Ctrl-C and SIGTERM wait while the weights are changing, so that there is a whole step to save."""

    def __init__(self) -> None:
        self.is_step_broken = False  # an update was abandoned halfway, so the weights are not to be saved
        self._pending: int | None = None  # the signal that waits
        self._is_skippable = False

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        """Hold a signal until the block ends, and then pass it to its own handler."""
        handlers = stopping_handlers()
        self._pending = None
        for number in handlers:
            signal.signal(number, self._note)
        self.is_step_broken = True
        try:
            yield
            self.is_step_broken = False
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
        if self._pending:
            handlers[self._pending](self._pending, None)

    def unless_stopping(self, work: Callable[[], T]) -> T | None:
        """Within `deferred`, do long work that the step can do without, or return None on a signal.

        A scheduler that has sent SIGTERM would not wait for it.
        """
        try:
            self._is_skippable = True
            return None if self._pending else work()
        except _Skipped:
            return None
        finally:
            self._is_skippable = False

    def _note(self, number: int, _: Any) -> None:
        if self._pending:
            if number == signal.SIGINT:
                raise KeyboardInterrupt
            return  # a scheduler that has run out of patience sends SIGKILL
        self._pending = number
        if number == signal.SIGINT:
            log.warning("Stopping after this step. Press Ctrl-C again to stop without a checkpoint.")
        else:
            log.warning("Got SIGTERM. Stopping after this step.")
        if self._is_skippable:
            self._is_skippable = False
            raise _Skipped


class _Skipped(KeyboardInterrupt):
    """Ends skippable work. As a `KeyboardInterrupt`, it gets past that work's own `except Exception`."""
