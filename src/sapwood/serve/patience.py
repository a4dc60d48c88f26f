"""How long a silent client is waited for. Silence never shows that it is dead, only that it is late."""

import contextlib
import time
from collections import deque
from collections.abc import Iterator

IF_CONNECTED = 2.5  # times as long for a client whose connection is still open, as its process then lives
MARGIN = 2.0  # times the longest pause of a slow episode
SLOW_SHARE = 0.1
EPISODES = 256  # whose pauses are remembered


class Patience:
    """Its clock runs only while a step waits, as an update holds clients up through no fault of theirs."""

    def __init__(self, least_seconds: float) -> None:
        self._least = least_seconds
        self._pauses: deque[float] = deque(maxlen=EPISODES)
        self._learnt = 0.0
        self._waited = 0.0
        self._waiting_since: float | None = None

    @property
    def now(self) -> float:
        if self._waiting_since is None:
            return self._waited
        return self._waited + time.monotonic() - self._waiting_since

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        self._waiting_since = time.monotonic()
        try:
            yield
        finally:
            self._waited, self._waiting_since = self.now, None

    def learn(self, longest_pause: float) -> None:
        """From an episode that was played to its end."""
        self._pauses.append(longest_pause)
        longest_first = sorted(self._pauses, reverse=True)
        self._learnt = MARGIN * longest_first[int(SLOW_SHARE * len(longest_first))]

    def has_run_out(self, since: float, *, connected: bool = False) -> bool:
        least = self._least * IF_CONNECTED if connected else self._least
        return self.now - since > max(least, self._learnt)
