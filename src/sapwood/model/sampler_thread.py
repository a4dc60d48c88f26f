"""A sampler on a thread of its own."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from sapwood.core.errors import RunError
from sapwood.core.sampling import Request, Sample
from sapwood.model.sampler import LocalSampler


class SamplerThread:
    """Made and used on one event loop."""

    def __init__(self, sampler: LocalSampler, name: str) -> None:
        self._sampler, self._name = sampler, name
        self._thread = ThreadPoolExecutor(1, "sapwood-sampler")
        self._failure: asyncio.Future[BaseException] = asyncio.get_running_loop().create_future()
        self._resume()

    async def sample(self, request: Request) -> Sample:
        sampling: asyncio.Future[Any] = asyncio.ensure_future(self._sampler.sample(request))
        try:
            await asyncio.wait([sampling, self._failure], return_when=asyncio.FIRST_COMPLETED)
        finally:
            sampling.cancel()
        if self._failure.done():
            raise RunError(f"{self._name} stopped: {self._failure.result()}", "model")
        return sampling.result()

    async def change(self, weights: Callable[[], None]) -> None:
        """Call `weights` between two passes. Replies that are under way go on afterwards."""
        self._pause()
        changing = self._thread.submit(weights)
        self._resume()
        await asyncio.wrap_future(changing)

    async def close(self) -> None:
        self._pause()
        await asyncio.wait([self._serving])
        self._thread.shutdown(wait=False)

    def _pause(self) -> None:
        if self._until.set_running_or_notify_cancel():
            self._until.set_result(None)

    def _resume(self) -> None:
        self._until: Future[None] = Future()
        self._serving = asyncio.wrap_future(self._thread.submit(self._sampler.serve, self._until))
        self._serving.add_done_callback(self._note_failure)

    def _note_failure(self, serving: asyncio.Future[None]) -> None:
        if not (serving.cancelled() or self._failure.done()) and (error := serving.exception()):
            self._failure.set_result(error)
