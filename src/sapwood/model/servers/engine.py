"""Sampling on inference servers, which get each new version of the weights through a folder."""

import asyncio
import contextlib
import math
import shutil
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import TypeVar

import torch

from sapwood.config.placement import SamplerSettings
from sapwood.core.background import BackgroundLoop, gather
from sapwood.core.errors import RunError
from sapwood.core.sampling import FinishReason, Request, Sample
from sapwood.model.affinity import Affinity
from sapwood.model.policy import Policy
from sapwood.model.remote import RemoteEngine
from sapwood.model.servers.client import InferenceServer, ServerAddress, WeightSnapshot
from sapwood.model.servers.sglang import Sglang
from sapwood.model.servers.vllm import Vllm

T = TypeVar("T")

KINDS: dict[str | None, type[InferenceServer]] = {"vllm": Vllm, "sglang": Sglang}


class ServerEngine(RemoteEngine):
    """An `Engine` that spreads requests over the servers, and keeps their weights in step with the policy."""

    def __init__(
        self,
        policy: Policy,
        settings: SamplerSettings,
        addresses: Sequence[ServerAddress],
        folder: Path,
        dtype: torch.dtype,
        loop: BackgroundLoop,
    ) -> None:
        super().__init__(policy, loaded=None)
        self.servers = [KINDS[settings.server](address, settings.timeout) for address in addresses]
        self.on_step: Callable[[Sequence[float]], None] = lambda gaps: None
        self._folder = folder
        self._dtype = dtype
        self._loop = loop
        self._affinity = Affinity[InferenceServer]()
        self._snapshots: list[WeightSnapshot] = []  # the last is the present one
        self._accepting = asyncio.Event()  # clear while whole weights are being replaced
        self._request_ended = asyncio.Event()

    async def connect(self) -> None:
        for server in self.servers:
            with _expecting_its_api(server):
                await server.connect()
        self.capacity = min(server.context_limit for server in self.servers)

    async def sample(self, request: Request) -> Sample:
        return await self.sample_on(self._affinity.route(request.group, self.servers), request)

    async def sample_on(self, server: InferenceServer, request: Request) -> Sample:
        while not self._accepting.is_set():  # it may be clear again by the time that we wake
            await self._accepting.wait()
        # The count keeps these weights on the servers until the reply has ended.
        snapshot = self._snapshots[-1]
        snapshot.requests += 1
        try:
            with _expecting_its_api(server):
                generation = await server.generate(request, snapshot)
                ids = tuple(map(int, generation.ids))
                logprobs = tuple(map(float, generation.logprobs))
        finally:
            snapshot.requests -= 1
            self._request_ended.set()

        if len(ids) != len(logprobs) or not all(map(math.isfinite, logprobs)):
            raise RunError(f"{server.url} did not give one finite log-prob for each token.", "model")
        if not ids or (ids[-1] not in request.stop_ids and len(ids) != request.max_tokens):
            raise RunError(
                f"{server.url} broke a reply off. Is something else using it? Pass --resume.", "model"
            )
        reason: FinishReason = "stop" if ids[-1] in request.stop_ids else "length"
        return Sample(ids, logprobs, reason, snapshot.version)

    def sample_until_done(self, work: Future[T]) -> T:
        result = super().sample_until_done(work)
        self._loop.submit(self._sleep_if_idle()).result()
        return result

    def publish(self) -> None:
        self._publish(self._policy.save_trained, is_adapter=self._policy.settings.has_lora)

    def publish_frozen(self) -> None:
        """Replace the model beneath the adapters."""
        self._publish(self._policy.save_frozen, is_adapter=False)

    def check_step(self, gaps: Sequence[float]) -> None:
        self.on_step(gaps)

    async def close(self) -> None:
        with contextlib.suppress(RunError):  # a server that has gone has nothing to unload
            for snapshot in self._snapshots:
                await self._remove(snapshot)
        for server in self.servers:
            await server.close()

    def _publish(self, save: Callable[[Path, torch.dtype], None], *, is_adapter: bool) -> None:
        name = f"sapwood-{self._policy.version}-{uuid.uuid4().hex[:8]}"
        snapshot = WeightSnapshot(name, self._folder / name, is_adapter, self._policy.version)
        try:
            save(snapshot.folder, self._dtype)
        except Exception as error:
            raise RunError(
                f"Could not write {snapshot.folder}: {error}. Make room, or set sampler.folder."
            ) from error
        self._loop.submit(self._switch_to(snapshot)).result()

    async def _sleep_if_idle(self) -> None:
        """Off-policy training has replies in flight during an update, and then the servers stay awake."""
        for server in self.servers:
            if not any(snapshot.requests for snapshot in self._snapshots):
                await server.sleep()

    async def _switch_to(self, snapshot: WeightSnapshot) -> None:
        # Every reply must come from one version. Adapters stand side by side, so replies in flight can end on
        # the old one. Whole weights have to wait for them.
        if not snapshot.is_adapter:
            self._accepting.clear()
            while any(old.requests for old in self._snapshots):
                self._request_ended.clear()
                await self._request_ended.wait()
        await gather(_load(server, snapshot) for server in self.servers)

        in_use = [old for old in self._snapshots if old.requests]
        unused = [old for old in self._snapshots if not old.requests]
        self._snapshots = [*in_use, snapshot]
        self._accepting.set()
        for old in unused:
            await self._remove(old)

    async def _remove(self, snapshot: WeightSnapshot) -> None:
        await gather(server.unload(snapshot) for server in self.servers)
        await asyncio.to_thread(shutil.rmtree, snapshot.folder, ignore_errors=True)


async def _load(server: InferenceServer, snapshot: WeightSnapshot) -> None:
    try:
        await server.load(snapshot)
    except RunError as error:
        flags = server.flags_for_adapters if snapshot.is_adapter else server.flags_for_weights
        fix = f"Start the server with {flags}, and set sampler.folder to one that it can read."
        raise RunError(f"{error} {fix}", "model") from None


@contextlib.contextmanager
def _expecting_its_api(server: InferenceServer) -> Iterator[None]:
    """Turn the errors of reading a reply that has another shape into one that names the server."""
    try:
        yield
    except (AttributeError, LookupError, StopIteration, TypeError, ValueError) as error:
        raise RunError(
            f"{server.url} does not answer as {type(server).__name__.lower()} does ({error!r:.80}). "
            "Check sampler.server, and that the server is recent.",
            "model",
        ) from None
