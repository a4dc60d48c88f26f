"""A frozen local model as a judge or a simulated user."""

import asyncio
from collections.abc import Sequence

from sapwood.chat.models import ChatModel
from sapwood.chat.reasoning import without_reasoning
from sapwood.chat.template import ChatTemplate
from sapwood.core.deadlines import excused
from sapwood.core.errors import RunError
from sapwood.core.message import Message
from sapwood.core.sampling import Request
from sapwood.core.usage import count_call
from sapwood.model.policy import load_policy
from sapwood.model.resident import Resident
from sapwood.model.sampler import LocalSampler
from sapwood.recipes.models import ModelSettings

CACHE_GB = 1.0


class LocalHelper(ChatModel):
    def __init__(self, settings: ModelSettings) -> None:
        self._settings = settings
        self._loading: asyncio.Task[None] | None = None
        self._resident: Resident | None = None

    async def prepare(self) -> None:
        self._loading = self._loading or asyncio.create_task(self._load())
        await asyncio.shield(self._loading)

    async def reply(self, messages: Sequence[Message], max_tokens: int, temperature: float, seed: int) -> str:
        await self.prepare()
        assert self._resident
        context = tuple(self._template.encode(self._template.render(messages)))
        if (room := self._context_limit - len(context)) < 1:
            raise RunError(f"the prompt fills the context of {self._settings.name}", "model")
        with excused():
            sample = await self._resident.sample(
                Request(context, min(room, max_tokens), self._template.stop_ids, temperature, seed)
            )
        count_call(len(context), len(sample.ids))
        ids = sample.ids[:-1] if sample.finish_reason == "stop" else sample.ids
        return without_reasoning(self._template.decode(ids))

    async def close(self) -> None:
        resident, self._resident = self._resident, None
        if resident:
            await resident.close()

    async def _load(self) -> None:
        policy = await asyncio.to_thread(load_policy, self._settings, frozen=True)
        sampler = await asyncio.to_thread(LocalSampler, policy, CACHE_GB)
        self._template = ChatTemplate(policy.tokenizer, stop_ids=policy.stop_ids)
        self._context_limit = min(policy.context_limit, sampler.capacity)
        self._resident = Resident(sampler, self._settings.name)
