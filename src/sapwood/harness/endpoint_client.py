"""A model behind an OpenAI-compatible server. Its turns have no token ids, so they cannot be trained."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from sapwood.chat.calls import CallFormat
from sapwood.chat.endpoint import ContextTooLong, Endpoint
from sapwood.chat.models import CHARACTERS_PER_TOKEN
from sapwood.chat.openai_format import openai_messages
from sapwood.chat.reasoning import CLOSE, OPEN, without_reasoning
from sapwood.config.harness import HarnessSettings
from sapwood.core.digest import derive_seed
from sapwood.core.episode import Turn
from sapwood.core.errors import RunError
from sapwood.core.message import Message
from sapwood.core.text import cut
from sapwood.envs.live import Outage
from sapwood.harness.conversation import SamplingContext


@dataclass(frozen=True)
class EndpointClient:
    settings: HarnessSettings
    endpoint: Endpoint
    calls: CallFormat | None
    source: str = "endpoint"

    def new_conversation(self, past: Sequence[Message] = ()) -> "_Conversation":
        return _Conversation(self, past)

    def with_token_cap(self, max_tokens: int) -> "EndpointClient":
        return replace(self, settings=self.settings.model_copy(update={"max_turn_tokens": max_tokens}))

    def with_tools(self, calls: CallFormat | None) -> "EndpointClient":
        return replace(self, calls=calls)

    def count(self, text: str) -> int:
        return math.ceil(len(text) / CHARACTERS_PER_TOKEN)

    def shorten(self, text: str, max_tokens: int) -> str:
        return cut(text, max_tokens * CHARACTERS_PER_TOKEN).encode(errors="replace").decode()


class _Conversation:
    out_of_room = False
    prefill = ""

    def __init__(self, client: EndpointClient, past: Sequence[Message]) -> None:
        self._client, self._messages = client, list(past)

    async def reply(
        self, messages: Sequence[Message], trace: SamplingContext, allowed: Sequence[str] = ()
    ) -> Turn | None:
        settings, calls = self._client.settings, self._client.calls
        try:
            completion = await self._client.endpoint.complete(
                openai_messages([*self._messages, *messages], calls),
                settings.max_turn_tokens,
                trace.temperature,
                derive_seed(trace.seed, len(trace.turns)),
                tools=calls.schemas() if calls else (),
                template_options=settings.template_options,
            )
        except ContextTooLong:
            return None
        except RunError as error:
            raise Outage("model", str(error)) from None
        if settings.max_context_tokens and (completion.prompt_tokens or 0) >= settings.max_context_tokens:
            return None
        text, reason = completion.text, completion.finish_reason
        remembered = without_reasoning(text) if settings.earlier_reasoning == "drop" else text
        self._messages += [*messages, Message.of("assistant", remembered)]
        if completion.reasoning:  # put back as the model wrote it, since a reward for the format reads it
            is_cut_in_it = reason == "length" and not text
            text = OPEN + completion.reasoning + ("" if is_cut_in_it else CLOSE + text)
        return Turn(tuple(messages), 0, (), (), (), text, reason, 0, endpoint_tokens=completion.tokens)

    def copy(self) -> "_Conversation":
        return _Conversation(self._client, self._messages)
