"""Turns a conversation's messages into what its chat template takes, with no text able to forge a turn."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from sapwood.chat import channels
from sapwood.chat.calls.values import as_json
from sapwood.chat.control_tokens import ControlTokens
from sapwood.chat.fields import Entry, map_texts, reply_entries
from sapwood.chat.native import Conventions
from sapwood.chat.reasoning import HARMONY, THINK
from sapwood.core.env import ToolCall
from sapwood.core.image import Image
from sapwood.core.message import Message

_SURROGATES = re.compile("[\ud800-\udfff]")

Content = Callable[[str, Sequence[Image]], Any]


class EntryWriter:
    """Writes the entries for one template. `content` makes an entry's content of a text and its images."""

    def __init__(self, conventions: Conventions, controls: ControlTokens, content: Content) -> None:
        self._conventions = conventions
        self._controls = controls
        self._content = content
        style = conventions.reasoning
        self._reasoning_tags = style.tags | (controls.tags & THINK.tags)
        self.reply_tags = controls.tags | style.tags | set(conventions.calls.markers)
        # gpt-oss writes its calls with the tokens that begin and end any message.
        self._named_tags = controls.tags if style is HARMONY else self.reply_tags

    def escape(self, message: Message, *, in_opening: bool) -> str:
        """A message's text, with the control tokens escaped that it has no right to.

        Instructions may name the tags, and a task may ask for reasoning in them. Results may not.
        """
        if message.speaker == "assistant":  # it must render as it was sampled, for its ids to be kept
            return message.text
        if message.speaker == "system":
            return self.escape_all_but_tags(message.text)
        keep = self._reasoning_tags if in_opening else ()
        return self._controls.escape(without_surrogates(message.text), keep)

    def escape_all_but_tags(self, text: str) -> str:
        return self._controls.escape(without_surrogates(text), self._named_tags)

    def entries(self, messages: Sequence[Message]) -> list[Entry]:
        """The entries of messages that have been escaped."""
        entries = []
        for first, *results in _with_results(messages):
            if first.speaker == "assistant":
                entries += self._exchange(first, results)
            else:
                entries.append({"role": first.speaker, "content": self._content_of(first)})
        return entries

    def calls_in(self, reply: str) -> tuple[ToolCall, ...]:
        """The calls that the template gets as fields, if results follow the reply."""
        if not self._conventions.needs_fields:
            return ()
        _, answer = self._conventions.reasoning.split(reply)
        return self._conventions.calls.read(answer)

    def _exchange(self, reply: Message, results: Sequence[Message]) -> list[Entry]:
        """The entries of a reply and of its results."""
        conventions = self._conventions
        contents = [self._content_of(result) for result in results]
        calls = self.calls_in(reply.text) if results else ()
        if calls:
            return self._exchange_with_calls(reply.text, calls, contents)
        reasoning, text = self._split(reply.text) if conventions.needs_fields else ("", reply.text)
        if not text and not conventions.takes_empty_replies:
            text = " "
        entries = reply_entries(reasoning, self._content(text, reply.images), (), contents)
        if not conventions.takes_results_without_calls and conventions.needs_fields:
            for entry in entries[1:]:  # such as what is wrong with a call that cannot be read
                entry["role"] = "user"
        return entries

    def _exchange_with_calls(self, reply: str, calls: Sequence[ToolCall], results: list[Any]) -> list[Entry]:
        conventions = self._conventions
        reasoning, answer = conventions.reasoning.split(reply)
        prose = conventions.calls.text_before_calls(answer)
        if not conventions.takes_prose_beside_calls:
            reasoning = "\n".join(filter(None, [reasoning, prose]))
            prose = ""
        escape = self.escape_all_but_tags
        reasoning = escape(reasoning)
        calls = [ToolCall(escape(call.name), map_texts(escape, call.arguments)) for call in calls]
        turns = [(calls, results)]
        if not conventions.calls.is_parallel and len(calls) == len(results):
            turns = [([call], [result]) for call, result in zip(calls, results, strict=True)]
        entries = []
        for own_calls, own_results in turns:
            content = self._content(escape(prose), ())
            as_json_text = conventions.arguments_as_json
            entries += reply_entries(
                reasoning, content, own_calls, own_results, arguments_as_json=as_json_text
            )
            reasoning = ""
            prose = ""
        return entries

    def _split(self, reply: str) -> tuple[str, str]:
        """The reasoning and the text of a reply whose calls, if it has any, stay text."""
        reasoning, answer = self._conventions.reasoning.split(reply)
        if channels.has_channels(answer):
            answer = channels.join_bodies(channels.read_messages(answer))
        return self.escape_all_but_tags(reasoning), self.escape_all_but_tags(answer)

    def _content_of(self, message: Message) -> Any:
        return self._content(message.text, message.images)


def list_tools(tools: Sequence[Mapping[str, Any]], example: str) -> str:
    """The tools as a part of the system message, for a template that writes calls but shows no tools."""
    sections = ["## Tools"]
    for tool in tools:
        function = tool["function"]
        description = f"Description: {function.get('description', '')}"
        sections.append(f"### {function['name']}\n{description}")
        sections.append(f"Parameters: {as_json(function.get('parameters', {}))}")
    return "\n\n".join([*sections, f"To use a tool, reply with {example}"])


def without_surrogates(text: str) -> str:
    """The text without lone surrogates, which a tokenizer refuses."""
    return _SURROGATES.sub("\ufffd", text)


def _with_results(messages: Sequence[Message]) -> list[list[Message]]:
    """Group each reply with the results that follow it. Any other message stands alone."""
    groups: list[list[Message]] = []
    for message in messages:
        if message.speaker == "tool" and groups and groups[-1][0].speaker == "assistant":
            groups[-1].append(message)
        else:
            groups.append([message])
    return groups
