"""A sampler on a thread of its own, for a model that the training thread does not run."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from sapwood.core.errors import RunError
from sapwood.core.sampling import Request, Sample
from sapwood.model.sampler import LocalSampler


class SamplerThread:
    """Keeps a `LocalSampler` sampling. It must be made and used on one event loop."""

    def __init__(self, sampler: LocalSampler, name: str) -> None:
        self._sampler = sampler
        self._name = name
        self._thread = ThreadPoolExecutor(1, "sapwood-sampler")
        self._failure: asyncio.Future[BaseException] = asyncio.get_running_loop().create_future()
        self._resume()

    async def sample(self, request: Request) -> Sample:
        # If the thread dies, no one will answer, so wait for its failure too.
        sampling: asyncio.Future[Any] = asyncio.ensure_future(self._sampler.sample(request))
        try:
            await asyncio.wait([sampling, self._failure], return_when=asyncio.FIRST_COMPLETED)
        finally:
            sampling.cancel()
        if self._failure.done():
            raise RunError(f"{self._name} stopped: {self._failure.result()}", "model")
        return sampling.result()

    async def change_weights(self, change: Callable[[], None]) -> None:
        """Call `change` between two forward passes. Replies that are under way go on afterwards."""
        # The one thread takes these in order: sampling ends, `change` runs, and sampling starts again.
        self._pause()
        changing = self._thread.submit(change)
        self._resume()
        await asyncio.wrap_future(changing)

    async def close(self) -> None:
        self._pause()
        await asyncio.wait([self._sampling])
        self._thread.shutdown(wait=False)

    def _pause(self) -> None:
        if self._stop.set_running_or_notify_cancel():  # false if a sampler that failed has cancelled it
            self._stop.set_result(None)

    def _resume(self) -> None:
        self._stop: Future[None] = Future()
        on_thread = self._thread.submit(self._sampler.sample_until_done, self._stop)
        self._sampling = asyncio.wrap_future(on_thread)
        self._sampling.add_done_callback(self._record_failure)

    def _record_failure(self, sampling: asyncio.Future[None]) -> None:
        if sampling.cancelled() or self._failure.done():
            return
        error = sampling.exception()
        if error:
            self._failure.set_result(error)
