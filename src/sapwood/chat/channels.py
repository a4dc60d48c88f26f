"""gpt-oss's replies, which are messages on channels: `analysis`, `commentary` and `final`.

The prompt ends with `<|start|>assistant`, so a reply begins inside the header of its first message.
"""

import re
from collections.abc import Iterable
from typing import NamedTuple

START = "<|start|>"
CHANNEL = "<|channel|>"
CONSTRAIN = "<|constrain|>"
MESSAGE = "<|message|>"
END = "<|end|>"  # of a message, and not of the turn
RETURN = "<|return|>"
NEXT_MESSAGE = f"{END}{START}assistant"

_FIRST_HEADER = re.compile(r"\s*(to=[^\s<]+\s*)?<\|channel\|>")
# Calls that were written one by one may also stand on lines of their own.
_BOUNDARY = re.compile(r"<\|end\|>(?:<\|start\|>assistant)?|\n(?= to=[^\s<]+<\|channel\|>)")
_CHANNEL_NAME = re.compile(r"<\|channel\|>\s*(\w*)")
_RECIPIENT = re.compile(r"\bto=([^\s<]*)")  # it may stand before the channel or after it


class ChannelMessage(NamedTuple):
    header: str
    body: str | None  # None if the reply ends in the header

    @property
    def recipient(self) -> str | None:
        """The tool that it calls, if it is a call."""
        match = _RECIPIENT.search(self.header)
        return match[1] if match else None

    @property
    def is_reasoning(self) -> bool:
        channel = _CHANNEL_NAME.search(self.header)
        return bool(channel and channel[1] == "analysis" and self.recipient is None)


def has_channels(reply: str) -> bool:
    return bool(_FIRST_HEADER.match(reply))


def read_messages(reply: str) -> list[ChannelMessage]:
    """The messages of a reply. A text without channels has none."""
    messages = []
    for text in _BOUNDARY.split(reply) if has_channels(reply) else ():
        header, found, body = text.partition(MESSAGE)
        messages.append(ChannelMessage(header, body if found else None))
    return messages


def write_messages(messages: Iterable[ChannelMessage]) -> str:
    return NEXT_MESSAGE.join(header if body is None else header + MESSAGE + body for header, body in messages)


def on_channel(channel: str, body: str) -> str:
    return CHANNEL + channel + MESSAGE + body


def join_bodies(messages: Iterable[ChannelMessage]) -> str:
    return "\n".join(message.body for message in messages if message.body)
