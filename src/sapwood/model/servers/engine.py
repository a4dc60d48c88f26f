"""Sampling on inference servers, which get each new version of the weights through a folder."""

import asyncio
import contextlib
import math
import shutil
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch

from sapwood.config.placement import SamplerSettings
from sapwood.core.background import BackgroundLoop, gather
from sapwood.core.errors import RunError
from sapwood.core.sampling import FinishReason, Request, Sample
from sapwood.model.affinity import Affinity
from sapwood.model.policy import Policy
from sapwood.model.remote import RemoteEngine
from sapwood.model.servers.client import Server, WeightSnapshot
from sapwood.model.servers.sglang import Sglang
from sapwood.model.servers.vllm import Vllm

KINDS: dict[str | None, type[Server]] = {"vllm": Vllm, "sglang": Sglang}


class ServerEngine(RemoteEngine):
    def __init__(
        self,
        policy: Policy,
        settings: SamplerSettings,
        folder: Path,
        dtype: torch.dtype,
        loop: BackgroundLoop,
    ) -> None:
        super().__init__(policy, held=None)
        self.servers = [KINDS[settings.server](url, settings) for url in settings.urls]
        self._folder, self._dtype, self._loop = folder, dtype, loop
        self._affinity = Affinity[Server]()
        self._editions: list[WeightSnapshot] = []  # the last is the present one
        self._open = asyncio.Event()
        self._answered = asyncio.Event()
        self.on_step: Callable[[Sequence[float]], None] = lambda gaps: None

    async def introduce(self) -> None:
        for server in self.servers:
            with _by_the_contract(server):
                await server.introduce()
        self.capacity = min(server.context_limit for server in self.servers)

    async def sample(self, request: Request) -> Sample:
        return await self.sample_on(self._affinity.home(request.group, self.servers), request)

    async def sample_on(self, server: Server, request: Request) -> Sample:
        while not self._open.is_set():
            await self._open.wait()
        (edition := self._editions[-1]).requests += 1
        try:
            with _by_the_contract(server):
                drawn = await server.draw(request, edition)
                ids, logprobs = list(map(int, drawn.ids)), list(map(float, drawn.logprobs))
        finally:
            edition.requests -= 1
            self._answered.set()
        if len(ids) != len(logprobs) or not all(map(math.isfinite, logprobs)):
            raise RunError(f"{server.url} did not give one finite log-prob for each token.", "model")
        if not ids or (ids[-1] not in request.stop_ids and len(ids) != request.max_tokens):
            raise RunError(
                f"{server.url} broke a reply off. Is something else using it? Pass --resume.", "model"
            )
        reason: FinishReason = "stop" if ids[-1] in request.stop_ids else "length"
        return Sample(tuple(ids), tuple(logprobs), reason, edition.version)

    def publish(self) -> None:
        self._publish(self._policy.save_trained, is_adapter=bool(self._policy.settings.lora_rank))

    def publish_frozen(self) -> None:
        """Replace the model beneath the adapters."""
        self._publish(self._policy.save_frozen, is_adapter=False)

    def check_step(self, gaps: Sequence[float]) -> None:
        self.on_step(gaps)

    def _publish(self, save: Callable[[Path, torch.dtype], None], *, is_adapter: bool) -> None:
        name = f"sapwood-{self._policy.version}-{uuid.uuid4().hex[:8]}"
        edition = WeightSnapshot(name, self._folder / name, is_adapter, self._policy.version)
        try:
            save(edition.folder, self._dtype)
        except Exception as error:
            raise RunError(
                f"Could not write {edition.folder}: {error}. Make room, or set sampler.folder."
            ) from error
        self._loop.submit(self._switch_to(edition)).result()

    async def close(self) -> None:
        with contextlib.suppress(RunError):
            for edition in self._editions:
                await self._retire(edition)
        for server in self.servers:
            await server.close()

    async def _switch_to(self, edition: WeightSnapshot) -> None:
        """Adapters stand side by side. Whole weights wait for replies under way, so each has one version."""
        if not edition.is_adapter:
            self._open.clear()
            while any(old.requests for old in self._editions):
                self._answered.clear()
                await self._answered.wait()
        await gather(_load(server, edition) for server in self.servers)
        unused = [old for old in self._editions if not old.requests]
        self._editions = [*(old for old in self._editions if old.requests), edition]
        self._open.set()
        for old in unused:
            await self._retire(old)

    async def _retire(self, edition: WeightSnapshot) -> None:
        await gather(server.unload(edition) for server in self.servers)
        await asyncio.to_thread(shutil.rmtree, edition.folder, ignore_errors=True)


async def _load(server: Server, edition: WeightSnapshot) -> None:
    try:
        await server.load(edition)
    except RunError as error:
        flags = server.for_adapters if edition.is_adapter else server.for_weights
        mend = f"Start the server with {flags}, and set sampler.folder to one that it can read."
        raise RunError(f"{error} {mend}", "model") from None


@contextlib.contextmanager
def _by_the_contract(server: Server) -> Iterator[None]:
    try:
        yield
    except (AttributeError, LookupError, StopIteration, TypeError, ValueError) as error:
        raise RunError(
            f"{server.url} does not answer as {type(server).__name__.lower()} does ({error!r:.80}). "
            "Check sampler.server, and that the server is recent.",
            "model",
        ) from None
