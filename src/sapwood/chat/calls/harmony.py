"""gpt-oss's calls, each of which is a message to a function."""

from collections.abc import Sequence

from sapwood.chat import channels
from sapwood.chat.calls.base import BadCall, CallFormat
from sapwood.chat.calls.values import as_json
from sapwood.core.env import ToolCall


class HarmonyFormat(CallFormat):
    """A message with a recipient, whose body is JSON. The model's turn ends with it."""

    example = "a call: a message to=functions.NAME on the commentary channel, with the arguments as JSON."
    markers = (channels.CHANNEL, channels.CONSTRAIN, channels.MESSAGE, channels.END, channels.START)
    separator = channels.NEXT_MESSAGE
    is_parallel = False

    def write(self, call: ToolCall) -> str:
        message = channels.on_channel("commentary json", as_json(dict(call.arguments)))
        return f" to=functions.{call.name}{message}"

    def write_reply(self, prose: str, calls: Sequence[ToolCall]) -> str:
        if not (prose and calls):
            return super().write_reply(prose, calls)
        return self.separator.join([channels.on_channel("commentary", prose), *map(self.write, calls)])

    def text_before_calls(self, text: str) -> str:
        untargeted = [message for message in channels.read_messages(text) if message.recipient is None]
        return channels.join_bodies(message for message in untargeted if not message.is_reasoning).strip()

    def _find_calls(self, text: str) -> list[ToolCall | BadCall]:
        return [
            self._validate_json(message.recipient.removeprefix("functions."), message.body or "")
            for message in channels.read_messages(text)
            if message.recipient is not None
        ]
