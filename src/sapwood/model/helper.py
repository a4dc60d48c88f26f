"""A frozen local model as a judge or a simulated user, sampling on a thread of its own."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from sapwood.chat.models import ChatModel
from sapwood.chat.reasoning import without_reasoning
from sapwood.chat.template import ChatTemplate
from sapwood.core.deadlines import excused
from sapwood.core.errors import RunError
from sapwood.core.message import Message
from sapwood.core.sampling import Request
from sapwood.model.policy import load_policy
from sapwood.model.sampler import LocalSampler
from sapwood.recipes.settings import ModelSettings

CACHE_GB = 1.0


class LocalHelper(ChatModel):
    def __init__(self, settings: ModelSettings) -> None:
        self._settings = settings
        self._thread = ThreadPoolExecutor(1, "sapwood-helper")
        self._wanted: Future[None] = Future()  # done once nothing more will be asked
        self._loading: Future[None] | None = None

    async def prepare(self) -> None:
        if self._loading is None:
            self._loading = self._thread.submit(self._load)
            self._serving = asyncio.wrap_future(self._thread.submit(self._serve))
        await asyncio.shield(asyncio.wrap_future(self._loading))

    async def reply(self, messages: Sequence[Message], max_tokens: int, temperature: float, seed: int) -> str:
        await self.prepare()
        context = tuple(self._template.encode(self._template.render(messages)))
        if (room := self._context_limit - len(context)) < 1:
            raise RunError(f"the prompt fills the context of {self._settings.name}", "model")
        request = Request(context, min(room, max_tokens), self._template.stop_ids, temperature, seed)
        sampling: asyncio.Future[Any] = asyncio.ensure_future(self._sampler.sample(request))
        try:
            with excused():
                await asyncio.wait([sampling, self._serving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            sampling.cancel()
        if self._serving.done():
            raise RunError(f"{self._settings.name} stopped: {self._serving.exception()}", "model")
        sample = sampling.result()
        ids = sample.ids[:-1] if sample.finish_reason == "stop" else sample.ids
        return without_reasoning(self._template.decode(ids))

    async def close(self) -> None:
        if not self._wanted.done():
            self._wanted.set_result(None)
        if self._loading:
            await asyncio.wait([self._serving])
        self._thread.shutdown(wait=False)

    def _load(self) -> None:
        policy = load_policy(self._settings)
        self._template = ChatTemplate(policy.tokenizer, stop_ids=policy.stop_ids)
        self._sampler = LocalSampler(policy, CACHE_GB)
        self._context_limit = min(policy.context_limit, self._sampler.capacity)

    def _serve(self) -> None:
        if hasattr(self, "_sampler"):  # else `prepare` reports why not
            self._sampler.serve(self._wanted)
