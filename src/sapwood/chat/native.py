"""A model's own way to converse, found by having its chat template write a made-up conversation."""

import functools
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jinja2

from sapwood.chat.calls import FORMATS, CallFormat, HermesFormat
from sapwood.chat.calls.pythonic import Lfm2Format
from sapwood.chat.fields import Entry, reply_entries
from sapwood.chat.reasoning import THINK, ReasoningStyle, style_of_template
from sapwood.core.env import Tool, ToolCall

log = logging.getLogger(__name__)

_TOOL = Tool("look_up", "Finds the meaning of a word.", {"word": "The word."})
_CALL = ToolCall("look_up", {"word": "sapwood"})
_SCHEMAS = HermesFormat([_TOOL]).schemas()
# Texts that no template has of its own.
_QUESTION = "What does that word mean?"
_REASONING = "Better look it up."
_PROSE = "One moment, please."
_RESULT = "The young wood of a tree."
_ANSWER = "It is young wood."
_USER = {"role": "user", "content": _QUESTION}


@dataclass(frozen=True)
class Conventions:
    """What a chat template does with calls, results and reasoning."""

    tool_format: str = "line"
    reasoning: ReasoningStyle = THINK
    shows_tools: bool = False
    # A past reply is given as the text that was sampled, if the template makes the same of that as of its
    # fields. Its tokens then stay as they are, whatever its spacing.
    needs_fields: bool = False
    arguments_as_json: bool = False
    takes_prose_beside_calls: bool = True
    takes_results_without_calls: bool = True
    takes_empty_replies: bool = True
    writes_reasoning: bool = False
    opening: str = THINK.opening  # what a reply has before its reasoning; nothing if the prompt has that
    closing: str = THINK.closing  # and after it
    before_answer: str = ""  # what it writes between the prompt and a reply without reasoning
    after_calls: str = ""

    @functools.cached_property
    def calls(self) -> CallFormat:
        """The format, with no tools to check calls against."""
        return FORMATS[self.tool_format](())

    def with_reasoning(self, reasoning: str, answer: str) -> str:
        """A reply as the model would write it."""
        return self.opening + reasoning + self.closing + self.reasoning.after_reasoning(answer)


def native_format(tokenizer: Any) -> str:
    """The name of the format in which the template writes calls. It is `line` if that is none of ours."""
    if not tokenizer.chat_template:
        return "line"
    source = tokenizer.get_chat_template(tools=_SCHEMAS)
    conventions = find_conventions(tokenizer, source, {})
    if conventions.shows_tools and conventions.tool_format == "line":
        _warn_of_unknown_format(tokenizer.name_or_path)
    return conventions.tool_format


def find_conventions(tokenizer: Any, source: str, options: Mapping[str, Any]) -> Conventions:
    return _Probe(tokenizer, source, options).conventions()


@functools.cache
def _warn_of_unknown_format(model: str) -> None:
    log.warning(
        f"The chat template of {model or 'the model'} shows tools, but Sapwood does not know how it writes "
        "calls. The model gets the line format, on which it was not trained. Set harness.tool_format to "
        "choose a format."
    )


class _Probe:
    """Renders made-up conversations. One that the template refuses gives an empty text."""

    def __init__(self, tokenizer: Any, source: str, options: Mapping[str, Any]) -> None:
        self._tokenizer = tokenizer
        self._source = source
        self._options = {**options, "tools": _SCHEMAS}
        self._prompt = self._render([])
        self._as_json = not self._render(reply_entries("", "", [_CALL], [_RESULT]))

    def conventions(self) -> Conventions:
        style = style_of_template(self._source)
        shows_tools = _TOOL.description in self._prompt
        name = self._format_written() or (shows_tools and self._format_in_vocabulary()) or "line"
        call = FORMATS[name](()).write(_CALL)
        _, has_call, after_calls = self._render(self._exchange()).rpartition(call)
        opening, writes_reasoning, _ = self._after_prompt(self._exchange(_REASONING)).partition(_REASONING)
        closing = _between(self._render(self._exchange(_REASONING)), _REASONING, call)
        return Conventions(
            tool_format=name,
            reasoning=style,
            shows_tools=shows_tools,
            needs_fields=name != "line" and self._needs_fields(call),
            arguments_as_json=self._as_json,
            takes_prose_beside_calls=self._takes_prose(),
            takes_results_without_calls=_RESULT in self._render(reply_entries("", _PROSE, (), [_RESULT])),
            takes_empty_replies=bool(self._render([*reply_entries("", ""), _USER])),
            writes_reasoning=bool(writes_reasoning),
            opening=opening if writes_reasoning else style.opening,
            closing=closing if style.close_tag in closing else style.closing,
            before_answer=_between(self._after_prompt([*reply_entries("", _ANSWER), _USER]), "", _ANSWER),
            after_calls=after_calls if has_call else "",
        )

    def _format_written(self) -> str | None:
        """The format of both of two calls in a row. Some templates garble the second."""
        text = self._render([*self._exchange(), *self._exchange()])
        formats = {name: kind(()) for name, kind in FORMATS.items() if name != "line"}
        for name, call_format in formats.items():
            if text.count(call_format.write(_CALL)) == 2:
                return name
        # Failing that, the template may quote in another way, or add the call's id.
        first_reply, _, _ = _between(text, _QUESTION, _RESULT).partition(self._tokenizer.eos_token or _RESULT)
        for name, call_format in formats.items():
            if call_format.read(first_reply) == (_CALL,) and text.count(_CALL.name) > 2:
                return name
        return None

    def _format_in_vocabulary(self) -> str | None:
        """LFM2's first templates leave calls in a reply's text, so only its tokens show the format."""
        return "lfm2" if Lfm2Format.opening in self._tokenizer.get_added_vocab() else None

    def _needs_fields(self, call: str) -> bool:
        """Whether a reply that is given as the model samples it is rendered otherwise than its fields."""
        if _CALL.arguments["word"] not in self._render(self._exchange()):
            return False  # it ignores the fields
        for reasoning in (_REASONING, ""):  # a prompt may have closed the reasoning already
            as_fields = self._exchange(reasoning)
            before_call, found, _ = self._after_prompt(as_fields).partition(call)
            if found:
                as_text = reply_entries("", before_call + call, (), [_RESULT])
                return not self._renders_alike(as_text, as_fields)
        return True

    def _renders_alike(self, exchange: list[Entry], other: list[Entry]) -> bool:
        """Whether two exchanges give the same text, both while calls go on and after the user's next turn."""
        endings: list[list[Entry]] = [[], [*reply_entries("", _ANSWER), _USER]]
        return all(self._render(2 * exchange + end) == self._render(2 * other + end) for end in endings)

    def _takes_prose(self) -> bool:
        """Whether prose goes before a call. gpt-oss refuses it, and Gemma 4 ends the turn with it."""
        entries = reply_entries(_REASONING, _PROSE, [_CALL], [_RESULT], arguments_as_json=self._as_json)
        _, found, after_result = self._render(entries).partition(_RESULT)
        return bool(found) and _PROSE not in after_result

    def _exchange(self, reasoning: str = "") -> list[Entry]:
        return reply_entries(reasoning, "", [_CALL], [_RESULT], arguments_as_json=self._as_json)

    def _after_prompt(self, entries: Sequence[Entry]) -> str:
        text = self._render(entries)
        return text.removeprefix(self._prompt) if text.startswith(self._prompt) else ""

    def _render(self, entries: Sequence[Entry]) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                [_USER, *entries],
                chat_template=self._source,
                add_generation_prompt=True,
                tokenize=False,
                **self._options,
            )
        except (jinja2.TemplateError, TypeError, ValueError):
            return ""


def _between(text: str, start: str, end: str) -> str:
    """The text between the first `start` and the next `end`, or none if either is missing."""
    position = text.find(start)
    middle, found, _ = text[position + len(start) :].partition(end)
    return middle if found and position >= 0 else ""
