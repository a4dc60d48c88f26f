"""When a failed request to an endpoint is sent again.

The client library's retries end within seconds, and each request learns of a rate limit by itself. Limits
are by the minute, and refused requests count against them.
"""

import asyncio
import logging
import random
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from sapwood.chat.endpoint_errors import RateLimited, Transient

log = logging.getLogger(__name__)

T = TypeVar("T")

FIRST_PAUSE_SECONDS = 0.5
LONGEST_PAUSE_SECONDS = 8.0
LONGEST_RATE_PAUSE_SECONDS = 60.0
LONGEST_RETRY_AFTER_SECONDS = 120.0  # outside a rate limit. A server that asks for more is down
_JITTER = 0.25  # so that requests which failed together do not return together
_MAX_DOUBLINGS = 16


class Retries:
    """The retries of one endpoint. A rate limit holds back all its requests, and uses up no retry."""

    def __init__(self, name: str, retries: int, rate_limit_wait: float) -> None:
        self._name = name
        self._retries = retries
        self._rate_limit_wait = rate_limit_wait if retries else 0
        self._held_until = 0.0
        self._random = random.Random()  # the global one may be seeded for the user's code

    async def run(self, send: Callable[[], Awaitable[T]]) -> T:
        failures = 0
        refusals = 0
        waited = 0.0
        while True:
            try:
                return await send()
            except RateLimited as failure:
                pause = self._pause(failure, refusals, LONGEST_RATE_PAUSE_SECONDS)
                refusals += 1
                waited += pause
                if waited >= self._rate_limit_wait:
                    advice = "Lower the model's concurrency, or raise its rate_limit_wait"
                    raise RateLimited(f"{failure}. {advice}", failure.part) from None
                self._hold(pause)
            except Transient as failure:
                if failures == self._retries or failure.retry_after > LONGEST_RETRY_AFTER_SECONDS:
                    raise
                pause = self._pause(failure, failures, LONGEST_PAUSE_SECONDS)
                failures += 1
            await asyncio.sleep(pause * self._random.uniform(1, 1 + _JITTER))

    async def wait_out_rate_limit(self) -> None:
        while (seconds := self._held_until - time.monotonic()) > 0:
            await asyncio.sleep(seconds)

    def _pause(self, failure: Transient, earlier: int, longest: float) -> float:
        growing = FIRST_PAUSE_SECONDS * 2 ** min(earlier, _MAX_DOUBLINGS)
        return max(failure.retry_after, min(growing, longest))

    def _hold(self, seconds: float) -> None:
        if not self._held_until:
            log.warning("%s is at its rate limit, so its requests will wait now and then.", self._name)
        self._held_until = max(self._held_until, time.monotonic() + seconds)
