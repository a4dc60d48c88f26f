"""A model behind an OpenAI-compatible server. Its turns have no token ids, so they cannot be trained."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from sapwood.chat.calls import CallFormat
from sapwood.chat.endpoint import Endpoint
from sapwood.chat.endpoint_errors import ContextTooLong, Filtered, NoCredit
from sapwood.chat.models import CHARACTERS_PER_TOKEN
from sapwood.chat.openai_format import EndpointReply, openai_messages
from sapwood.chat.reasoning import CLOSE, OPEN, without_reasoning
from sapwood.chat.response_cache import Completion
from sapwood.config.harness import HarnessSettings
from sapwood.core.digest import derive_seed
from sapwood.core.episode import Turn
from sapwood.core.errors import RunError
from sapwood.core.message import Message, Text
from sapwood.core.text import cut
from sapwood.envs.live import FinalOutage, Outage
from sapwood.harness.conversation import SamplingContext


@dataclass(frozen=True)
class EndpointClient:
    """A `ModelClient` that sends messages over HTTP. The server's tokenizer is unknown, so it estimates."""

    settings: HarnessSettings
    endpoint: Endpoint
    call_format: CallFormat | None
    source: str = "endpoint"

    def new_conversation(self, past: Sequence[Message] = ()) -> "EndpointConversation":
        return EndpointConversation(self, past)

    def with_token_cap(self, max_tokens: int) -> "EndpointClient":
        return replace(self, settings=self.settings.model_copy(update={"max_turn_tokens": max_tokens}))

    def with_tools(self, call_format: CallFormat | None) -> "EndpointClient":
        return replace(self, call_format=call_format)

    def count(self, text: str) -> int:
        return math.ceil(len(text) / CHARACTERS_PER_TOKEN)

    def shorten(self, text: str, max_tokens: int) -> str:
        shortened = cut(text, max_tokens * CHARACTERS_PER_TOKEN)
        return shortened.encode(errors="replace").decode()  # a lone surrogate cannot be sent as UTF-8


class EndpointConversation:
    """A `Conversation` that sends all its messages with each request."""

    out_of_room = False
    prefill = ""

    def __init__(self, client: EndpointClient, past: Sequence[Message]) -> None:
        self._client = client
        self._messages = list(past)

    async def reply(
        self, messages: Sequence[Message], context: SamplingContext, choices: Sequence[str] = ()
    ) -> Turn | None:
        settings = self._client.settings
        call_format = self._client.call_format
        try:
            completion = await self._client.endpoint.complete(
                openai_messages([*self._messages, *messages], call_format),
                settings.max_turn_tokens,
                context.temperature,
                derive_seed(context.seed, len(context.turns)),
                tools=call_format.schemas() if call_format else (),
                template_options=settings.template_options,
            )
        except ContextTooLong:
            return None
        except (Filtered, NoCredit) as error:
            raise FinalOutage("model", str(error)) from None
        except RunError as error:
            raise Outage("model", str(error)) from None
        # Only the server can count the prompt's tokens, so this limit is checked afterwards.
        if settings.max_context_tokens and (completion.prompt_tokens or 0) >= settings.max_context_tokens:
            return None

        if completion.finish_reason == "length" and not without_reasoning(completion.text).strip():
            self._client.endpoint.announce(
                "spent all of harness.max_turn_tokens on reasoning, and such a turn is scored as it is. "
                "Raise that, or have it reason less."
            )
        self._messages += [*messages, _remembered(completion, settings)]
        return Turn(
            observation=tuple(messages),
            kept=0,
            added_ids=(),
            reply_ids=(),
            sampler_logprobs=(),
            reply=_with_reasoning(completion),
            finish_reason=completion.finish_reason,
            policy_version=0,
            endpoint_tokens=completion.tokens,
        )

    def copy(self) -> "EndpointConversation":
        return EndpointConversation(self._client, self._messages)


def _remembered(completion: Completion, settings: HarnessSettings) -> EndpointReply:
    """The reply as later requests hold it."""
    text = completion.text
    to_return = completion.to_return
    if settings.earlier_reasoning == "drop":
        text = without_reasoning(text)
        if "reasoning_content" in to_return:  # a server may insist on the field
            to_return = to_return | {"reasoning_content": ""}
    return EndpointReply("assistant", (Text(text),), to_return)


def _with_reasoning(completion: Completion) -> str:
    """The reply as the model wrote it, since a reward for the format reads the reasoning's tags."""
    if not completion.reasoning:
        return completion.text
    if completion.finish_reason == "length" and not completion.text:  # it was cut while it reasoned
        return OPEN + completion.reasoning
    return OPEN + completion.reasoning + CLOSE + completion.text
