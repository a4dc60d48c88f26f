"""One reply, built from tokens that are sampled and tokens that the harness inserts."""

from collections.abc import Sequence

from sapwood.chat.reasoning import is_thinking
from sapwood.chat.template import ChatTemplate
from sapwood.chat.transcript import Transcript
from sapwood.core.digest import derive_seed
from sapwood.core.episode import Turn
from sapwood.core.message import Message
from sapwood.core.sampling import (
    FinishReason,
    Request,
    Sample,
    Sampler,
    TokenMask,
    token_ids,
    versions_if_mixed,
)
from sapwood.core.usage import count_call
from sapwood.harness.conversation import SamplingContext


class ReplyBuilder:
    """The reply to a transcript, of at most `max_tokens` tokens.

    An inserted token has None for its log-prob, which keeps it out of every loss.
    """

    def __init__(
        self,
        template: ChatTemplate,
        sampler: Sampler,
        transcript: Transcript,
        sampling: SamplingContext,
        max_tokens: int,
    ) -> None:
        self._template = template
        self._sampler = sampler
        self._sampling = sampling
        self._images = transcript.images
        self._prefill = transcript.prefill
        self._max_tokens = max_tokens
        self.prompt_ids = transcript.ids
        self.ids: list[int] = []
        self._logprobs: list[float | None] = []
        self._versions: list[int | None] = []
        self._allowed_ids: list[tuple[int, ...]] = []
        self._kept_ids: dict[int, Sequence[int] | TokenMask] = {}  # by the token's index

    @property
    def room(self) -> int:
        """How many more tokens the reply may have."""
        return self._max_tokens - len(self.ids)

    async def generate(self, thinking_budget: int | None) -> FinishReason:
        """Sample freely, and close the reasoning for the model if it outruns its budget."""
        reason = await self.sample(min(self.room, thinking_budget or self.room))
        if reason == "stop" or self.room == 0:
            return reason
        # Only the thinking budget stopped it, so a second request samples the rest of the reply.
        closing = self._template.encode(self._template.conventions.closing)
        if is_thinking(self._template.decode(self.ids), self._prefill) and len(closing) < self.room:
            self.insert(closing)
        return await self.sample(self.room)

    async def choose(self, choices: Sequence[str]) -> FinishReason:
        """Produce one of the choices, by walking down the trie of their tokens.

        A token is sampled only where the trie branches, so only those tokens are trained.
        """
        # Each path ends with the token that ends a turn, so no choice is a prefix of another.
        paths = [self._template.encode_reply(choice, self._prefill) for choice in choices]
        while len(self.ids) < min(map(len, paths)):
            if self.room == 0:
                return "length"
            depth = len(self.ids)
            allowed_ids = tuple(sorted({path[depth] for path in paths}))
            # The learner needs these to renormalise its log-probs as the sampler does.
            self._allowed_ids.append(allowed_ids)
            if len(allowed_ids) == 1:
                self.insert(allowed_ids)
            else:
                await self.sample(1, allowed_ids)
            paths = [path for path in paths if path[depth] == self.ids[-1]]
        return "stop"

    async def sample(self, max_tokens: int, allowed_ids: tuple[int, ...] | None = None) -> FinishReason:
        """Extend the reply by one request to the sampler."""
        sample = await self._extend(max_tokens, allowed_ids=allowed_ids)
        return sample.finish_reason

    async def sample_within(self, mask: TokenMask) -> bool:
        """Sample one token among those of the mask. Returns False if the sampler ignored the mask."""
        sample = await self._extend(1, mask=mask)
        # Under truncation the learner gets the ids that were kept, which are among the mask's.
        if sample.is_masked and not sample.kept_ids:
            self._kept_ids[len(self.ids) - 1] = mask
        return sample.is_masked

    def insert(self, ids: Sequence[int]) -> None:
        self.ids += ids
        self._logprobs += [None] * len(ids)
        self._versions += [None] * len(ids)

    def truncate(self, length: int) -> None:
        """Keep only the first `length` tokens."""
        del self.ids[length:]
        del self._logprobs[length:]
        del self._versions[length:]
        self._kept_ids = {index: ids for index, ids in self._kept_ids.items() if index < length}

    def finish(self, observation: Sequence[Message], kept: int, text: str, reason: FinishReason) -> Turn:
        """Count the call, and return it as a turn whose prompt shares `kept` tokens with the last turn."""
        count_call(len(self.prompt_ids), len(self.ids))
        policy_version = self._policy_version()
        token_versions = [policy_version if version is None else version for version in self._versions]
        return Turn(
            observation=tuple(observation),
            kept=kept,
            added_ids=tuple(self.prompt_ids[kept:]),
            reply_ids=tuple(self.ids),
            sampler_logprobs=tuple(self._logprobs),
            reply=text,
            finish_reason=reason,
            policy_version=policy_version,
            allowed_ids=tuple(self._allowed_ids),
            kept_ids=dict(self._kept_ids),
            token_versions=versions_if_mixed(token_versions),
        )

    def _policy_version(self) -> int:
        """The version that drew the last sampled token. A reply with none takes that of the turn before."""
        for version in reversed(self._versions):
            if version is not None:
                return version
        turns = self._sampling.turns
        return turns[-1].policy_version if turns else 0

    async def _extend(
        self, max_tokens: int, allowed_ids: tuple[int, ...] | None = None, mask: TokenMask | None = None
    ) -> Sample:
        sampling = self._sampling
        request = Request(
            context=self.prompt_ids + token_ids(self.ids),
            max_tokens=max_tokens,
            stop_ids=self._template.stop_ids,
            temperature=sampling.temperature,
            # The seed depends only on the place in the episode, so timing cannot change what is drawn.
            seed=derive_seed(sampling.seed, len(sampling.turns), len(self.ids)),
            allowed_ids=allowed_ids,
            group=sampling.group_id,
            images=self._images,
            conversation=sampling.conversation or str(sampling.seed),
            mask=mask,
        )
        sample = await self._sampler.sample(request)
        self._kept_ids.update(enumerate(sample.kept_ids, len(self.ids)))
        self.ids += sample.ids
        self._logprobs += sample.logprobs
        self._versions += sample.versions
        return sample
