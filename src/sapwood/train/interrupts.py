import contextlib
import logging
import signal
import threading
from collections.abc import Iterator
from typing import Any

log = logging.getLogger(__name__)


class Interrupts:
    """Lets Ctrl-C wait while the weights are changing, so that there is always a whole step to save."""

    def __init__(self) -> None:
        self.torn = False  # whether a step was abandoned halfway

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        pressed = False

        def note(*_: Any) -> None:
            nonlocal pressed
            if pressed:
                raise KeyboardInterrupt
            pressed = True
            log.warning("Stopping after this step. Press Ctrl-C again to stop without a checkpoint.")

        ours = (
            threading.current_thread() is threading.main_thread()
            and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        )
        if ours:
            signal.signal(signal.SIGINT, note)
        self.torn = True
        try:
            yield
            self.torn = False
        finally:
            if ours:
                signal.signal(signal.SIGINT, signal.default_int_handler)
        if pressed:
            raise KeyboardInterrupt
