import time

SECONDS = 20.0


class Heartbeat:
    """Paces word of progress, so that long work is never silent and short work says nothing."""

    def __init__(self) -> None:
        self._last = time.monotonic()

    def is_due(self) -> bool:
        """True at most once in `SECONDS`."""
        if due := (now := time.monotonic()) > self._last + SECONDS:
            self._last = now
        return due
