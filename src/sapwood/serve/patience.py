"""How long a silent client is waited for. It may be dead, or only slow."""

import contextlib
import time
from collections import deque
from collections.abc import Iterator

CONNECTED_FACTOR = 2.5  # an open connection shows that the client's process is alive
PAUSE_FACTOR = 2.0  # times the longest pause of a slow episode
SLOW_SHARE = 0.1  # the episodes with the longest pauses that count as slow
REMEMBERED_EPISODES = 256


class Patience:
    """A time-out that grows with the pauses of recent episodes.

    Its clock runs only while a step waits for episodes, as an update delays clients through no fault of
    theirs.
    """

    def __init__(self, min_seconds: float) -> None:
        self._min_seconds = min_seconds
        self._pauses: deque[float] = deque(maxlen=REMEMBERED_EPISODES)
        self._learned_seconds = 0.0
        self._waited = 0.0
        self._waiting_since: float | None = None

    @property
    def now(self) -> float:
        """The seconds that steps have waited so far."""
        if self._waiting_since is None:
            return self._waited
        return self._waited + time.monotonic() - self._waiting_since

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """Run the clock within the block."""
        self._waiting_since = time.monotonic()
        try:
            yield
        finally:
            self._waited = self.now
            self._waiting_since = None

    def record_pause(self, longest_pause: float) -> None:
        """Adapt to the longest pause of an episode that was played to its end."""
        self._pauses.append(longest_pause)
        longest_first = sorted(self._pauses, reverse=True)
        slow_pause = longest_first[int(SLOW_SHARE * len(longest_first))]
        self._learned_seconds = PAUSE_FACTOR * slow_pause

    def has_run_out(self, since: float, *, connected: bool = False) -> bool:
        """Whether a client that has been silent `since` then is overdue."""
        min_seconds = self._min_seconds * CONNECTED_FACTOR if connected else self._min_seconds
        return self.now - since > max(min_seconds, self._learned_seconds)
