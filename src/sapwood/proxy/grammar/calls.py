"""The grammar of a tool's calls. A format shows its syntax by writing made-up calls, so none is named here.

The exception is the line format, whose arguments go by position.
"""

import json
from collections.abc import Iterator, Mapping
from typing import Any, Literal

from sapwood.chat.calls import CallFormat, LineFormat, as_text
from sapwood.core.env import ToolCall
from sapwood.core.tree import shared_length
from sapwood.proxy.grammar.lark import COMPACT, SPACED, LarkWriter, Separators, quoted
from sapwood.proxy.grammar.parameters import ParameterValues, parameters_of
from sapwood.proxy.requests import FunctionDefinition

Kind = Literal["text", "other"]  # a format may write more around a string than around other values

# Names and values that no format has of its own. The names are in alphabetical order.
_FIRST = "a_made_up_name"
_SECOND = "b_made_up_name"
_SAMPLES: Mapping[Kind, Any] = {"text": "MadeUpValue", "other": 918273645}
_SAMPLE_OBJECT = {_FIRST: "one", _SECOND: [True, None]}

_ANY_TEXT = r"/(?s:.*)/"
_SOME_TEXT = r"/(?s:.+)/"
_WORD_OR_QUOTED = r'/[^\s"]+|"[^"\n]*"/'
_REST_OF_LINE = r"/\S[^\n]*/"
_INSIDE_QUOTES = {'"': r'/([^"\\\x00-\x1f]|\\["\\nt])*/', "'": r"/([^'\\\x00-\x1f]|\\['\\nt])*/"}


class CallGrammar:
    """Writes the rule of one function's calls in one format."""

    def __init__(self, lark: LarkWriter, call_format: CallFormat, function: FunctionDefinition) -> None:
        self._lark = lark
        self._format = call_format
        self._function = function
        self._parameters = parameters_of(function)
        self.opening: str | None = None  # if only a call's beginning can be enforced

    def write(self) -> str:
        if isinstance(self._format, LineFormat):
            return self._by_position()
        text = self._written(_SAMPLE_OBJECT)
        if separators := _separators_in(text):
            before, _, after = text.partition(json.dumps(_SAMPLE_OBJECT, separators=separators))
            schema = {"additionalProperties": False} | self._function.arguments_schema | {"type": "object"}
            arguments = self._lark.json(schema, separators, lenient=True)
            return f"{self._lark.literal(before)} {arguments} {self._lark.literal(after)}"

        separators = _separators_in(self._written({_FIRST: _SAMPLE_OBJECT}))
        types = {schema["type"] for parameter in self._parameters for schema in parameter.schemas}
        if not separators and types & {"array", "object"}:  # Gemma 4 writes these in a syntax of its own
            return self._opening_alone()
        return self._by_name(separators or SPACED)

    def _by_position(self) -> str:
        """Only the last arguments can be left out, and only the last can hold a space without quotes."""
        rest = ""
        may_end = True
        for parameter in reversed(self._parameters):
            is_last = not rest
            texts = [as_text(constant) for constant in parameter.constants]
            options = [quoted(text if is_last or len(text.split()) == 1 else f'"{text}"') for text in texts]
            separators = SPACED if is_last else COMPACT
            options += [self._lark.json(schema, separators, lenient=True) for schema in parameter.schemas]
            if parameter.takes_any_text:
                options = [_REST_OF_LINE if is_last else _WORD_OR_QUOTED]
            may_end = may_end and parameter.is_optional
            rule = self._lark.rule(f'" " {self._lark.either(options)} {rest}')
            rest = f"{rule}?" if may_end else rule
        return f"{quoted(self._function.name)} {rest}"

    def _by_name(self, separators: Separators) -> str:
        """The arguments in order, each with the text that the format writes between it and the one before."""
        lark = self._lark
        # For each kind of the value before, the rule of the rest of the call. None has the whole call.
        rests: dict[Kind | None, str] = {None: lark.literal(self._written({}))}
        rests |= {kind: self._after(kind, self._around(kind)[1]) for kind in _SAMPLES}
        for parameter in reversed(self._in_written_order()):
            values = {kind: lark.either(options) for kind, options in self._values(parameter, separators)}
            earlier_rests = {}
            for before, skipped in rests.items():
                options = [skipped] if parameter.is_optional else []
                for kind, value in values.items():
                    lead = self._after(before, self._between(before, parameter.name, kind))
                    options.append(f"{lead} {value} {rests[kind]}")
                earlier_rests[before] = lark.either(options)
            rests = earlier_rests
        return rests[None]

    def _values(self, parameter: ParameterValues, separators: Separators) -> Iterator[tuple[Kind, list[str]]]:
        """The rules of a parameter's values by their kind. Those of a text include what closes it."""
        closing = self._closing()
        texts = [quoted(self._spelt(c, "text") + closing) for c in parameter.constants if isinstance(c, str)]
        if parameter.takes_any_text:
            # A closing tag is text too, so the match must be lazy to end at it.
            body = f"{_INSIDE_QUOTES.get(closing, _ANY_TEXT)} {quoted(closing)}"
            texts = [self._lark.rule(body, "[lazy]") if closing.endswith(">") else self._lark.terminal(body)]
        others = [quoted(self._spelt(c, "other")) for c in parameter.constants if not isinstance(c, str)]
        others += [self._lark.json(schema, separators, lenient=True) for schema in parameter.schemas]
        if texts:
            yield "text", texts
        if others:
            yield "other", others

    def _opening_alone(self) -> str:
        """The text with which all calls that have arguments begin, and a whole call if it needs none."""
        names = [parameter.name for parameter in self._parameters]
        first, *others = (self._written({name: value}) for name in names for value in _SAMPLES.values())
        self.opening = first[: min(shared_length(first, other) for other in others)]
        options = [f"{self._lark.literal(self.opening)} {_SOME_TEXT}"]
        if all(parameter.is_optional for parameter in self._parameters):
            options.append(self._lark.literal(self._written({})))
        return self._lark.either(options)

    def _in_written_order(self) -> list[ParameterValues]:
        marks = {parameter.name: f"MadeUp{index}Value" for index, parameter in enumerate(self._parameters)}
        text = self._written(marks)
        return sorted(self._parameters, key=lambda parameter: text.find(marks[parameter.name]))

    def _after(self, kind: Kind | None, text: str) -> str:
        """The literal for what follows a value of that kind."""
        return self._lark.literal(text.removeprefix(self._closing()) if kind == "text" else text)

    def _closing(self) -> str:
        """What ends a string: a quote, a tag, or whatever comes before a control token."""
        text = self._lark.before_controls(self._around("text")[1])
        if text[:1] in _INSIDE_QUOTES:
            return text[:1]
        tag, end, _ = text.partition(">")
        return tag + end

    def _between(self, before: Kind | None, name: str, kind: Kind) -> str:
        """The text before an argument's value, from the last value or else from the start of the call."""
        if before is None:
            return self._around(kind)[0].replace(_FIRST, name)
        text = self._written({_FIRST: _SAMPLES[before], _SECOND: _SAMPLES[kind]})
        _, _, rest = text.partition(str(_SAMPLES[before]))
        between, _, _ = rest.partition(str(_SAMPLES[kind]))
        return between.replace(_SECOND, name)

    def _around(self, kind: Kind) -> tuple[str, str]:
        """The text before and after the value of a call with one argument."""
        before, _, after = self._written({_FIRST: _SAMPLES[kind]}).partition(str(_SAMPLES[kind]))
        return before, after

    def _spelt(self, value: Any, kind: Kind) -> str:
        before, after = self._around(kind)
        return self._written({_FIRST: value}).removeprefix(before).removesuffix(after)

    def _written(self, arguments: Mapping[str, Any]) -> str:
        return self._format.write(ToolCall(self._function.name, arguments))


def _separators_in(text: str) -> Separators | None:
    """How the sample object is spaced in the text, if it is there as JSON."""
    spacings = (SPACED, COMPACT)
    return next((each for each in spacings if json.dumps(_SAMPLE_OBJECT, separators=each) in text), None)
