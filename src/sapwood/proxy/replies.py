"""A model's reply, taken apart as every API gives it."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass

from sapwood.chat.openai_message import FunctionCall
from sapwood.core.sampling import FinishReason


@dataclass(frozen=True)
class ReplySoFar:
    """What can be sent of a reply that is being sampled. Once it has content, its reasoning is whole."""

    content: str
    reasoning: str
    prompt_tokens: int


@dataclass(frozen=True)
class ChatReply(ReplySoFar):
    """A finished reply."""

    calls: tuple[FunctionCall, ...]
    finish_reason: FinishReason
    stop_string: str | None  # the one that ended it
    completion_tokens: int
    reasoning_tokens: int  # among `completion_tokens`

    @property
    def has_only_calls(self) -> bool:
        return bool(self.calls) and not self.content


# It yields the reply so far, any number of times, and then the finished reply.
ReplyStream = AsyncGenerator[ReplySoFar, None]
