"""One reply in the making."""

from collections.abc import Sequence

from sapwood.chat.reasoning import FORCED_CLOSE, is_thinking
from sapwood.chat.template import ChatTemplate
from sapwood.chat.transcript import Transcript
from sapwood.core.digest import derive_seed
from sapwood.core.episode import Turn
from sapwood.core.message import Message
from sapwood.core.sampling import FinishReason, Request, Sampler, versions_if_mixed
from sapwood.core.usage import count_call
from sapwood.harness.conversation import SamplingContext


class Draft:
    """At most `cap` tokens, some sampled and some inserted."""

    def __init__(
        self,
        template: ChatTemplate,
        sampler: Sampler,
        transcript: Transcript,
        trace: SamplingContext,
        cap: int,
    ) -> None:
        self._template, self._sampler, self._trace = template, sampler, trace
        self.context, self._images, self.cap = transcript.ids, transcript.images, cap
        self.ids: list[int] = []
        self._logprobs: list[float | None] = []
        self._allowed_ids: list[tuple[int, ...]] = []
        self._versions: list[int | None] = []

    async def write(self, opening: str, thinking_budget: int | None) -> FinishReason:
        """Sample freely, closing the reasoning for the model if it outruns its budget."""
        template, cap = self._template, self.cap
        reason = await self.sample(min(cap, thinking_budget or cap))
        if reason == "stop" or len(self.ids) == cap:
            return reason
        closing = template.encode(FORCED_CLOSE)
        if is_thinking(opening + template.decode(self.ids)) and len(self.ids) + len(closing) < cap:
            self._insert(closing)
        return await self.sample(cap - len(self.ids))

    async def choose(self, replies: Sequence[str], opening: str) -> FinishReason:
        """Walk down the replies' trie. Only its forks are drawn, and so only they are trained."""
        paths = [
            self._template.encode_reply(FORCED_CLOSE * is_thinking(opening) + reply) for reply in replies
        ]
        while min(map(len, paths)) > (depth := len(self.ids)):
            if depth == self.cap:
                return "length"
            self._allowed_ids.append(fork := tuple(sorted({path[depth] for path in paths})))
            if len(fork) == 1:
                self._insert(fork)
            else:
                await self.sample(1, fork)
            paths = [path for path in paths if path[depth] == self.ids[-1]]
        return "stop"

    async def sample(self, max_tokens: int, among: tuple[int, ...] | None = None) -> FinishReason:
        trace, context, stop_ids = self._trace, (*self.context, *self.ids), self._template.stop_ids
        seed = derive_seed(trace.seed, len(trace.turns), len(self.ids))
        sample = await self._sampler.sample(
            Request(
                context, max_tokens, stop_ids, trace.temperature, seed, among, trace.group_id, self._images
            )
        )
        self.ids += sample.ids
        self._logprobs += sample.logprobs
        self._versions += sample.versions
        return sample.finish_reason

    def cut(self, length: int) -> None:
        del self.ids[length:], self._logprobs[length:], self._versions[length:]

    def as_turn(self, observation: tuple[Message, ...], kept: int, text: str, reason: FinishReason) -> Turn:
        count_call(len(self.context), len(self.ids))
        earlier = [turn.policy_version for turn in self._trace.turns[-1:]]
        last = [0, *earlier, *(version for version in self._versions if version is not None)][-1]
        return Turn(
            observation=observation,
            kept=kept,
            added_ids=self.context[kept:],
            reply_ids=tuple(self.ids),
            sampler_logprobs=tuple(self._logprobs),
            reply=text,
            finish_reason=reason,
            policy_version=last,
            allowed_ids=tuple(self._allowed_ids),
            token_versions=versions_if_mixed(
                [last if version is None else version for version in self._versions]
            ),
        )

    def _insert(self, ids: Sequence[int]) -> None:
        self.ids += ids
        self._logprobs += [None] * len(ids)
        self._versions += [None] * len(ids)
