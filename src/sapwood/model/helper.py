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
    """A chat model that runs in this process, on a thread of its own. It loads on first use."""

    def __init__(self, settings: ModelSettings) -> None:
        self._settings = settings
        self._loading: asyncio.Task[None] | None = None
        self._sampler: SamplerThread | None = None

    async def prepare(self) -> None:
        if not self._loading:
            self._loading = asyncio.create_task(self._load())
        # All callers wait for one load, which must go on if one of them is cancelled.
        await asyncio.shield(self._loading)

    async def reply(self, messages: Sequence[Message], max_tokens: int, temperature: float, seed: int) -> str:
        context = await self._context(messages, room=1)
        max_tokens = min(self._context_limit - len(context), max_tokens)
        sample = await self._sample(Request(context, max_tokens, self._template.stop_ids, temperature, seed))
        count_call(len(context), len(sample.ids))
        prefill = self._prefill(messages)
        if sample.finish_reason == "stop":
            return extract_answer(self._template.decode(sample.ids[:-1]), None, prefill)
        return extract_answer(self._template.decode(sample.ids), max_tokens, prefill)

    async def numbered(
        self, prompt: str, lines: int, options: Sequence[str], temperature: float, seed: int
    ) -> str:
        """Reply with so many numbered lines, in which the model only picks one of `options` for each."""
        await self.prepare()
        encoded_lines = [
            [self._template.encode(f"{number}. {option}\n") for option in options]
            for number in range(1, lines + 1)
        ]
        longest_reply = sum(max(map(len, candidates)) for candidates in encoded_lines)
        messages = [Message.of("user", prompt)]
        # The lines belong in the answer, and a template may have opened the reasoning.
        *before_answer, _ = self._template.encode_reply("", self._prefill(messages))
        context = await self._context(messages, room=len(before_answer) + longest_reply)
        context += tuple(before_answer)

        ids: list[int] = []
        for candidates in encoded_lines:
            # Walk down the candidates' prefix tree, and ask the model only where it branches.
            while all(candidates):
                next_tokens = sorted({candidate[0] for candidate in candidates})
                token = next_tokens[0]
                if len(next_tokens) > 1:
                    request = Request(
                        context=(*context, *ids),
                        max_tokens=1,
                        stop_ids=frozenset(),
                        temperature=temperature,
                        seed=derive_seed(seed, len(ids)),
                        allowed_ids=tuple(next_tokens),
                    )
                    sample = await self._sample(request)
                    (token,) = sample.ids
                ids.append(token)
                candidates = [candidate[1:] for candidate in candidates if candidate[0] == token]
        count_call(len(context), len(ids))
        return self._template.decode(ids)

    def _prefill(self, messages: Sequence[Message]) -> str:
        return self._template.prefill_of(self._template.render(messages))

    async def _context(self, messages: Sequence[Message], room: int) -> tuple[int, ...]:
        await self.prepare()
        context = tuple(self._template.encode(self._template.render(messages)))
        if len(context) + room > self._context_limit:
            raise RunError(f"the prompt fills the context of {self._settings.name}", "model")
        return context

    async def _sample(self, request: Request) -> Sample:
        assert self._sampler
        with deadline_paused():  # waiting for the model does not count against the caller's time
            return await self._sampler.sample(request)

    async def close(self) -> None:
        sampler = self._sampler
        self._sampler = None
        if sampler:
            await sampler.close()

    async def _load(self) -> None:
        policy = await asyncio.to_thread(load_policy, self._settings, frozen=True)
        sampler = await asyncio.to_thread(LocalSampler, policy, CACHE_GB)
        self._template = ChatTemplate(policy.processor, stop_ids=policy.stop_ids)
        self._context_limit = min(policy.context_limit, sampler.capacity)
        self._sampler = SamplerThread(sampler, self._settings.name)
