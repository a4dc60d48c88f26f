"""A model that takes and gives token ids, so that every turn can be trained."""

import bisect
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from sapwood.chat.calls import CallFormat
from sapwood.chat.template import ChatTemplate, RawTemplate
from sapwood.chat.transcript import Transcript
from sapwood.config.harness import HarnessSettings
from sapwood.core.episode import Turn
from sapwood.core.message import Message
from sapwood.core.sampling import Sampler
from sapwood.core.text import without_middle
from sapwood.core.tree import shared_length
from sapwood.harness.conversation import SamplingContext
from sapwood.harness.reply_builder import ReplyBuilder

_MAX_CHARACTERS_PER_TOKEN = 16  # on average, in any ordinary text
_CHEAP_TO_TOKENISE = 20_000  # characters; the marker of a cut in such a text can count tokens


@dataclass(frozen=True)
class TokenClient:
    """A `ModelClient` that applies the chat template itself, and sends token ids to a sampler."""

    settings: HarnessSettings
    template: ChatTemplate
    sampler: Sampler
    context_limit: int

    @classmethod
    def of(
        cls,
        settings: HarnessSettings,
        processor: Any,
        sampler: Sampler,
        context_limit: int,
        stop_ids: Iterable[int],
        tools: Sequence[Mapping[str, Any]] = (),
    ) -> "TokenClient":
        """A client with the processor's chat template, within `harness.max_context_tokens`."""
        kind = ChatTemplate if settings.chat_template else RawTemplate
        template = kind(processor, options=settings.template_options, tools=tools, stop_ids=stop_ids)
        if settings.max_context_tokens:
            context_limit = min(context_limit, settings.max_context_tokens)
        return cls(settings, template, sampler, context_limit)

    @property
    def source(self) -> str:
        return self.template.source

    def new_conversation(self, past: Sequence[Message] = ()) -> "TokenConversation":
        return TokenConversation(self, Transcript(self.template, self.settings.earlier_reasoning, past))

    def with_token_cap(self, max_tokens: int) -> "TokenClient":
        return replace(self, settings=self.settings.model_copy(update={"max_turn_tokens": max_tokens}))

    def with_tools(self, call_format: CallFormat | None) -> "TokenClient":
        schemas = call_format.schemas() if call_format else []
        return replace(self, template=self.template.with_tools(schemas))

    def tokenize_demonstration(
        self, messages: Sequence[Message], trained_indexes: Container[int]
    ) -> tuple[Turn, ...]:
        """The turns in which the model writes the messages at `trained_indexes`, as far as its context goes.

        Their log-probs are 0, as a demonstration is certain of each token.
        """
        transcript = Transcript(self.template, self.settings.earlier_reasoning)
        turns: list[Turn] = []
        observation: list[Message] = []
        for index, message in enumerate(messages):
            if index not in trained_indexes:
                observation.append(message)
                continue
            kept = transcript.observe(observation)
            added_ids = tuple(transcript.ids[kept:])
            reply_ids = tuple(self.template.encode_reply(message.text, transcript.prefill))
            if len(transcript.ids) + len(reply_ids) > self.context_limit:
                break
            text = transcript.reply(reply_ids, stopped=True)
            turn = Turn(
                observation=tuple(observation),
                kept=kept,
                added_ids=added_ids,
                reply_ids=reply_ids,
                sampler_logprobs=(0.0,) * len(reply_ids),
                reply=text,
                finish_reason="stop",
                policy_version=0,
            )
            turns.append(turn)
            observation = []
        return tuple(turns)

    def count(self, text: str) -> int:
        return self.template.count(text)

    def shorten(self, text: str, max_tokens: int) -> str:
        window = max_tokens * _MAX_CHARACTERS_PER_TOKEN
        if len(text) <= max(2 * window, _CHEAP_TO_TOKENISE):
            return self.template.shorten(text, max_tokens)
        # Only the ends are tokenised, as a tokenizer takes hundreds of bytes of memory for each character.
        marker_tokens = self.count(without_middle(text, 0, 0))
        tokens_per_end = max(1, (max_tokens - marker_tokens) // 2)
        head = self._longest_fit(tokens_per_end, window, lambda size: text[:size])
        tail = self._longest_fit(tokens_per_end, window, lambda size: text[len(text) - size :])
        return without_middle(text, head, tail).encode(errors="replace").decode()

    def _longest_fit(self, max_tokens: int, window: int, part: Callable[[int], str]) -> int:
        """The most characters, up to `window`, that make a `part` of at most `max_tokens`."""
        # Doubling finds a bound first, so that the bisection tokenises little more text than fits.
        upper_bound = max_tokens
        while upper_bound < window and self.count(part(upper_bound)) <= max_tokens:
            upper_bound *= 2
        sizes = range(1, min(upper_bound, window) + 1)
        return bisect.bisect_right(sizes, max_tokens, key=lambda size: self.count(part(size)))


class TokenConversation:
    """A `Conversation` that is kept as the exact tokens which the model has seen and sampled."""

    def __init__(self, client: TokenClient, transcript: Transcript, limit: int | None = None) -> None:
        self._limit = limit  # of the context, once the first prompt is known
        self._client = client
        self._transcript = transcript
        self.out_of_room = False
        self.prefill = ""

    async def reply(
        self, messages: Sequence[Message], context: SamplingContext, choices: Sequence[str] = ()
    ) -> Turn | None:
        client = self._client
        transcript = self._transcript
        transcript.observe(messages)
        if client.settings.max_prompt_tokens:
            transcript.ids = transcript.ids[-client.settings.max_prompt_tokens :]
        if self._limit is None:
            allowed = len(transcript.ids) + (client.settings.max_episode_tokens or client.context_limit)
            self._limit = min(client.context_limit, allowed)
        # The episode's last turn may belong to another conversation, such as that of a summary.
        kept = shared_length(context.last_ids, transcript.ids)
        room = self._limit - len(transcript.ids)
        if room <= 0:
            return None
        self.out_of_room = room < client.settings.max_turn_tokens
        self.prefill = transcript.prefill

        max_tokens = min(room, client.settings.max_turn_tokens)
        builder = ReplyBuilder(client.template, client.sampler, transcript, context, max_tokens)
        if choices:
            reason = await builder.choose(choices)
        else:
            reason = await builder.generate(client.settings.thinking_budget)
        # The sampled ids join the transcript as they are, so the next turn's context extends this one's and
        # is in the sampler's cache.
        text = transcript.reply(builder.ids, stopped=reason == "stop")
        return builder.finish(messages, kept, text, reason)

    def copy(self) -> "TokenConversation":
        return TokenConversation(self._client, self._transcript.copy(), self._limit)
