"""Conversion between OpenAI's messages, in which tool calls are data, and a model's text."""

import functools
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from sapwood.chat.calls import FORMATS, BadCall, CallFormat, LineFormat, as_value
from sapwood.chat.native import native_format
from sapwood.chat.openai_message import ChatMessage, FunctionCall
from sapwood.chat.template import ChatTemplate
from sapwood.core.digest import digest
from sapwood.core.env import Tool
from sapwood.core.message import Message
from sapwood.harness.prompt import spells_out_tools, with_tools_explained
from sapwood.harness.token_client import TokenClient
from sapwood.proxy.grammar.compiler import GrammarCompiler
from sapwood.proxy.requests import ChatRequest, RequestMessage

CACHED_TEMPLATES = 64  # one for each different list of tools


class ParsedReply(NamedTuple):
    """A reply's content and its calls, or what was wrong with them."""

    content: str
    calls: tuple[FunctionCall, ...] = ()
    bad_call: BadCall | None = None


@dataclass(frozen=True)
class RequestFormat:
    """How the tools of one request are shown to the model, and how it calls them."""

    template: ChatTemplate
    call_format: CallFormat
    tools: tuple[Tool, ...]
    accepts_text: bool

    def to_messages(self, request: ChatRequest, sampled_texts: Mapping[str, str]) -> list[Message]:
        """The request's messages as text.

        `sampled_texts` has what the model really wrote for each of its replies, by `prefix_digests`.
        """
        is_line_format = isinstance(self.call_format, LineFormat)
        messages: list[Message] = []
        last_role = None
        for message, key in zip(request.messages, prefix_digests(request.messages), strict=True):
            if message.role == "assistant":
                text = sampled_texts.get(key) or self._write_reply(message)
                messages.append(Message.of("assistant", text))
            elif message.role == "tool" and is_line_format:
                # In the line format, results come from the user, all in one message.
                text = message.content
                if last_role == "tool":
                    text = f"{messages.pop().text}\n{text}"
                messages.append(Message.of("user", text))
            else:
                messages.append(Message.of(message.speaker, message.content))
            last_role = message.role
        if self.tools and is_line_format:
            system = messages.pop(0).text if messages[0].speaker == "system" else ""
            system = with_tools_explained(system, self.tools, self.accepts_text)
            messages.insert(0, Message.of("system", system))
        return messages

    def parse_reply(self, text: str) -> ParsedReply:
        """Take a reply's calls out of its text. A bad call stays in it, for the agent to deal with."""
        parsed = self.call_format.parse(text) if self.tools else ()
        if isinstance(parsed, BadCall):
            return ParsedReply(text, bad_call=parsed)
        if not parsed:
            return ParsedReply(text)
        calls = [FunctionCall(name=call.name, arguments=json.dumps(dict(call.arguments))) for call in parsed]
        return ParsedReply(self.call_format.text_before_calls(text), tuple(calls))

    def _write_reply(self, message: RequestMessage) -> str:
        """The text of an assistant message that the model did not sample here."""
        answer = self.call_format.write_reply(message.content, message.calls)
        if not message.reasoning_content:
            return answer
        return self.template.conventions.reasoning.write(message.reasoning_content, answer)


class MessageCodec:
    """Chooses the format of each request to one model."""

    def __init__(self, client: TokenClient) -> None:
        self.client = client
        self.grammars = GrammarCompiler(client.template)
        self._native_format = native_format(client.template.tokenizer)
        self._cached_template = functools.lru_cache(CACHED_TEMPLATES)(self._template_with_tools)

    def format_of(self, request: ChatRequest) -> RequestFormat:
        definitions = () if request.tool_choice == "none" else request.tools
        tools = tuple(definition.function.as_tool() for definition in definitions)
        accepts_text = request.tool_choice == "auto"
        call_format = FORMATS[self._format_name(request)](tools, accepts_text=accepts_text)
        schemas = []
        if call_format.schemas():
            # They are shown as they came, so that the model sees what it will see once it is deployed.
            functions = [definition.function.model_dump(exclude_unset=True) for definition in definitions]
            schemas = [{"type": "function", "function": function} for function in functions]
        return RequestFormat(self._cached_template(json.dumps(schemas)), call_format, tools, accepts_text)

    def _format_name(self, request: ChatRequest) -> str:
        """A request that may call no tool has a format too, for the calls in its history."""
        if self.client.settings.tool_format != "auto":
            return self.client.settings.tool_format
        offered = [definition.function.as_tool() for definition in request.tools]
        is_spelt_out = offered and spells_out_tools(request.messages[0].content, offered)
        return "line" if is_spelt_out else self._native_format

    def _template_with_tools(self, schemas_json: str) -> ChatTemplate:
        return self.client.template.with_tools(json.loads(schemas_json))


def prefix_digests(messages: Iterable[ChatMessage]) -> list[str]:
    """A hash of each message together with all before it, whatever the spacing of a client's JSON."""
    digests = []
    running = ""
    for message in messages:
        calls = [(call.function.name, as_value(call.function.arguments)) for call in message.tool_calls]
        running = digest(running, message.role, message.content, calls)
        digests.append(running)
    return digests
