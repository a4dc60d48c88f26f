"""Between OpenAI's messages, in which calls are data, and a model's text."""

import functools
import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from sapwood.chat.calls import FORMATS, BadCall, CallFormat, HermesFormat, LineFormat, as_value
from sapwood.chat.native import native_format
from sapwood.chat.template import ChatTemplate
from sapwood.core.digest import digest
from sapwood.core.env import Tool, ToolCall
from sapwood.core.message import Message
from sapwood.harness.prompt import spells_out_tools, with_tools_explained
from sapwood.harness.token_client import TokenClient
from sapwood.proxy.requests import Called, ChatRequest, Offer, Said

TOOL_SETS = 64


@dataclass(frozen=True)
class Idiom:
    """How one request's tools are shown and called."""

    template: ChatTemplate
    calls: CallFormat
    tools: tuple[Tool, ...]
    accepts_text: bool

    def messages(self, request: ChatRequest, verbatim: Mapping[str, str]) -> list[Message]:
        """`verbatim` has what the model really wrote, by the `gists` of its replies."""
        messages: list[Message] = []
        history = request.messages
        for before, said, gist in zip((None, *history), history, gists(history), strict=False):
            if said.role == "assistant":
                messages.append(Message.of("assistant", verbatim.get(gist) or self._written(said)))
            elif said.role != "tool" or self.calls.schemas():
                messages.append(Message.of("system" if said.role == "developer" else said.role, said.content))
            else:  # in the line format, results come from the user, all in one message
                earlier = [messages.pop().text] if before and before.role == "tool" else []
                messages.append(Message.of("user", "\n".join([*earlier, said.content])))
        if self.tools and not self.calls.schemas():
            system = messages.pop(0).text if messages[0].speaker == "system" else ""
            messages.insert(
                0, Message.of("system", with_tools_explained(system, self.tools, self.accepts_text))
            )
        return messages

    def read(self, text: str) -> tuple[str, tuple[Called, ...], BadCall | None]:
        """A reply's content and calls. A bad call is handed on as content, for the agent to deal with."""
        parsed = self.calls.parse(text) if self.tools else ()
        if isinstance(parsed, BadCall):
            return text, (), parsed
        if not parsed:
            return text, (), None
        prose = text.partition("<tool_call>")[0].strip() if isinstance(self.calls, HermesFormat) else ""
        return (
            prose,
            tuple(Called(name=c.name, arguments=json.dumps(dict(c.arguments))) for c in parsed),
            None,
        )

    def _written(self, said: Said) -> str:
        made = [(call.function.name, as_value(call.function.arguments)) for call in said.tool_calls]
        calls = [self.calls.write(ToolCall(name, a if isinstance(a, dict) else {})) for name, a in made]
        prose = [said.content] if isinstance(self.calls, HermesFormat) or not calls else []
        return "\n".join(filter(None, [*prose, *calls]))


class Interpreter:
    def __init__(self, client: TokenClient) -> None:
        self.client = client
        self._native = native_format(client.template.tokenizer)
        self._template = functools.lru_cache(TOOL_SETS)(
            lambda text: client.template.with_tools(json.loads(text))
        )

    def idiom(self, request: ChatRequest) -> Idiom:
        offers: tuple[Offer, ...] = () if request.tool_choice == "none" else request.tools
        tools = tuple(o.function.as_tool() for o in offers)
        accepts_text = request.tool_choice == "auto"
        name: str = self.client.settings.tool_format
        if name == "auto":
            name = "line" if spells_out_tools(request.messages[0].content, tools) else self._native
        calls = FORMATS[name](tools, accepts_text=accepts_text) if tools else LineFormat(())
        # As they came, so that the model sees what it will see once it is deployed.
        shown = [{"type": "function", "function": o.function.model_dump(exclude_unset=True)} for o in offers]
        return Idiom(self._template(json.dumps(shown if calls.schemas() else [])), calls, tools, accepts_text)


def gists(history: Iterable[Said]) -> Iterator[str]:
    """A hash of each message with all before it, whatever the spacing of a client's JSON."""
    gist = ""
    for said in history:
        calls = [(call.function.name, as_value(call.function.arguments)) for call in said.tool_calls]
        yield (gist := digest(gist, said.role, said.content, calls))
