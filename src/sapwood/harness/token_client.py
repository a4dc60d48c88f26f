"""A model that takes and gives token ids, so that every turn can be trained."""

import bisect
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from sapwood.chat.calls import CallFormat
from sapwood.chat.reasoning import FORCED_CLOSE, is_thinking
from sapwood.chat.template import ChatTemplate
from sapwood.chat.transcript import Transcript
from sapwood.config.harness import HarnessSettings
from sapwood.core.episode import Turn
from sapwood.core.message import Message
from sapwood.core.sampling import Sampler
from sapwood.core.text import without_middle
from sapwood.core.tree import shared_length
from sapwood.harness.conversation import SamplingContext
from sapwood.harness.draft import Draft

_LONGEST_TOKENS = 16  # characters that the tokens of any ordinary text have on average, at most
_TOKENISED_WHOLE = 20_000  # characters: up to here it is cheap, and the marker can count tokens


@dataclass(frozen=True)
class TokenClient:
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
        template = ChatTemplate(processor, options=settings.template_options, tools=tools, stop_ids=stop_ids)
        return cls(
            settings, template, sampler, min(context_limit, settings.max_context_tokens or context_limit)
        )

    @property
    def source(self) -> str:
        return self.template.source

    def new_conversation(self, past: Sequence[Message] = ()) -> "_Conversation":
        return _Conversation(self, Transcript(self.template, self.settings.earlier_reasoning, past))

    def tokenize_demonstration(self, messages: Sequence[Message], taught: Container[int]) -> tuple[Turn, ...]:
        """Turns in which the model gives the messages at the `taught` places, as far as its context goes.

        Their log-probs are 0: whoever wrote them was sure.
        """
        transcript = Transcript(self.template, self.settings.earlier_reasoning)
        turns = list[Turn]()
        unseen: list[Message] = []
        for place, message in enumerate(messages):
            if place not in taught:
                unseen.append(message)
                continue
            kept = transcript.observe(unseen)
            # Open reasoning is closed, or all of the reply would be thought.
            closing = FORCED_CLOSE * is_thinking(transcript.opening + message.text)
            added = transcript.ids[kept:]
            ids = tuple(self.template.encode_reply(closing + message.text))
            if len(transcript.ids) + len(ids) > self.context_limit:
                break
            reply = transcript.reply(ids, stopped=True)
            turns.append(Turn(tuple(unseen), kept, added, ids, (0.0,) * len(ids), reply, "stop", 0))
            unseen = []
        return tuple(turns)

    def with_token_cap(self, max_tokens: int) -> "TokenClient":
        return replace(self, settings=self.settings.model_copy(update={"max_turn_tokens": max_tokens}))

    def with_tools(self, calls: CallFormat | None) -> "TokenClient":
        return replace(self, template=self.template.with_tools(calls.schemas() if calls else ()))

    def count(self, text: str) -> int:
        return self.template.count(text)

    def shorten(self, text: str, max_tokens: int) -> str:
        window = max_tokens * _LONGEST_TOKENS
        if len(text) <= max(2 * window, _TOKENISED_WHOLE):
            return self.template.shorten(text, max_tokens)
        # Only the ends are tokenised, as a tokenizer takes hundreds of bytes of memory for each character.
        room = max(1, (max_tokens - self.count(without_middle(text, 0, 0))) // 2)
        head = self._most_that_fit(room, window, lambda size: text[:size])
        tail = self._most_that_fit(room, window, lambda size: text[len(text) - size :])
        return without_middle(text, head, tail).encode(errors="replace").decode()

    def _most_that_fit(self, tokens: int, window: int, part: Callable[[int], str]) -> int:
        """How many characters, up to `window`, make a `part` of at most so many tokens."""
        enough = tokens
        while enough < window and self.count(part(enough)) <= tokens:
            enough *= 2
        sizes = range(1, min(enough, window) + 1)
        return bisect.bisect_right(sizes, tokens, key=lambda size: self.count(part(size)))


class _Conversation:
    def __init__(self, client: TokenClient, transcript: Transcript) -> None:
        self._client, self._transcript = client, transcript
        self.out_of_room, self.prefill = False, ""

    async def reply(
        self, messages: Sequence[Message], trace: SamplingContext, allowed: Sequence[str] = ()
    ) -> Turn | None:
        client, transcript = self._client, self._transcript
        transcript.observe(messages)
        kept = shared_length(trace.last_ids, transcript.ids)  # the last turn may be another conversation's
        if (room := client.context_limit - len(transcript.ids)) <= 0:
            return None
        self.out_of_room, self.prefill = room < client.settings.max_turn_tokens, transcript.opening
        cap = min(room, client.settings.max_turn_tokens)
        draft = Draft(client.template, client.sampler, transcript, trace, cap)
        reason = await (
            draft.choose(allowed, self.prefill)
            if allowed
            else draft.write(self.prefill, client.settings.thinking_budget)
        )
        return draft.as_turn(
            tuple(messages), kept, transcript.reply(draft.ids, stopped=reason == "stop"), reason
        )

    def copy(self) -> "_Conversation":
        return _Conversation(self._client, self._transcript.copy())
