"""A rate limit for progress messages."""

import time

SECONDS = 20.0


class Heartbeat:
    """Paces progress messages, so that long work is never silent and short work says nothing."""

    def __init__(self) -> None:
        self._last = time.monotonic()

    def is_due(self) -> bool:
        """Return True at most once in `SECONDS`."""
        now = time.monotonic()
        if now <= self._last + SECONDS:
            return False
        self._last = now
        return True
