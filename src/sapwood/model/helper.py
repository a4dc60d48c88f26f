"""A frozen local model as a judge or a simulated user."""

import asyncio
from collections.abc import Sequence

from sapwood.chat.models import ChatModel, extract_answer
from sapwood.chat.template import ChatTemplate
from sapwood.config.models import ModelSettings
from sapwood.core.deadlines import deadline_paused
from sapwood.core.digest import derive_seed
from sapwood.core.errors import RunError
from sapwood.core.message import Message
from sapwood.core.sampling import Request, Sample
from sapwood.core.usage import count_call
from sapwood.model.policy import load_policy
from sapwood.model.sampler import LocalSampler
from sapwood.model.sampler_thread import SamplerThread

CACHE_GB = 1.0


class LocalHelper(ChatModel):
    def __init__(self, settings: ModelSettings) -> None:
        self._settings = settings
        self._loading: asyncio.Task[None] | None = None
        self._resident: SamplerThread | None = None

    async def prepare(self) -> None:
        self._loading = self._loading or asyncio.create_task(self._load())
        await asyncio.shield(self._loading)

    async def reply(self, messages: Sequence[Message], max_tokens: int, temperature: float, seed: int) -> str:
        context = await self._context(messages, 1)
        cap = min(self._context_limit - len(context), max_tokens)
        sample = await self._sample(Request(context, cap, self._template.stop_ids, temperature, seed))
        count_call(len(context), len(sample.ids))
        ids = sample.ids[:-1] if sample.finish_reason == "stop" else sample.ids
        return extract_answer(self._template.decode(ids), cap if sample.finish_reason == "length" else None)

    async def numbered(
        self, prompt: str, lines: int, options: Sequence[str], temperature: float, seed: int
    ) -> str:
        """A reply of so many numbered lines. It chooses only which of `options` each has."""
        await self.prepare()
        encode, ids = self._template.encode, list[int]()
        choices = [[encode(f"{n}. {option}\n") for option in options] for n in range(1, lines + 1)]
        context = await self._context([Message.of("user", prompt)], sum(max(map(len, c)) for c in choices))
        for paths in choices:
            while all(paths):
                token, *others = fork = sorted({path[0] for path in paths})
                if others:
                    draw = derive_seed(seed, len(ids))
                    request = Request((*context, *ids), 1, frozenset(), temperature, draw, tuple(fork))
                    (token,) = (await self._sample(request)).ids
                ids.append(token)
                paths = [path[1:] for path in paths if path[0] == token]
        count_call(len(context), len(ids))
        return self._template.decode(ids)

    async def _context(self, messages: Sequence[Message], room: int) -> tuple[int, ...]:
        await self.prepare()
        context = tuple(self._template.encode(self._template.render(messages)))
        if len(context) + room > self._context_limit:
            raise RunError(f"the prompt fills the context of {self._settings.name}", "model")
        return context

    async def _sample(self, request: Request) -> Sample:
        assert self._resident
        with deadline_paused():
            return await self._resident.sample(request)

    async def close(self) -> None:
        resident, self._resident = self._resident, None
        if resident:
            await resident.close()

    async def _load(self) -> None:
        policy = await asyncio.to_thread(load_policy, self._settings, frozen=True)
        sampler = await asyncio.to_thread(LocalSampler, policy, CACHE_GB)
        self._template = ChatTemplate(policy.processor, stop_ids=policy.stop_ids)
        self._context_limit = min(policy.context_limit, sampler.capacity)
        self._resident = SamplerThread(sampler, self._settings.name)
