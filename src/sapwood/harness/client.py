"""The interface through which a harness calls a model, whether by token ids or over HTTP."""

from collections.abc import Sequence
from typing import Protocol

from sapwood.chat.calls import CallFormat
from sapwood.core.message import Message
from sapwood.harness.conversation import Conversation


class ModelClient(Protocol):
    """A model with its token cap and the tools that it is shown."""

    @property
    def source(self) -> str:
        """Whatever part of the client shapes the prompt. It goes into the harness's digest."""

    def new_conversation(self, past: Sequence[Message] = ()) -> Conversation:
        """A conversation in which `past` has been said already."""

    def with_token_cap(self, max_tokens: int) -> "ModelClient":
        """The same client, with another limit on the length of a reply."""

    def with_tools(self, call_format: CallFormat | None) -> "ModelClient":
        """The same client, showing the model the tools of `call_format`, or none."""

    def count(self, text: str) -> int:
        """The number of tokens in the text."""

    def shorten(self, text: str, max_tokens: int) -> str:
        """The text within about `max_tokens`, with its middle cut out if need be."""
