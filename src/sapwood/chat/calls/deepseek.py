"""DeepSeek's calls. All those of a reply stand in one block."""

import re
from abc import abstractmethod
from collections.abc import Sequence

from sapwood.chat.calls.base import BadCall, TaggedFormat
from sapwood.chat.calls.values import as_json, as_text, as_value
from sapwood.core.env import ToolCall

_BAR = "\N{FULLWIDTH VERTICAL LINE}"
_DSML = f"{_BAR}DSML{_BAR}"


def _token(words: str) -> str:
    return "<" + _BAR + words.replace(" ", "\N{LOWER ONE EIGHTH BLOCK}") + _BAR + ">"


_BLOCK_BEGIN = _token("tool calls begin")
_BLOCK_END = _token("tool calls end")
_BEGIN = _token("tool call begin")
_END = _token("tool call end")
_SEP = _token("tool sep")

_FENCED_CALL = re.compile(rf"\s*function{_SEP}(\S*)\s*```json\b(.*)```\s*", re.DOTALL)
_PARAMETER = re.compile(rf'([^"]*)" string="(true|false)">(.*)</{_DSML} parameter>\s*', re.DOTALL)


class _BlockFormat(TaggedFormat):
    """A block of calls, each of which has tags of its own."""

    opening = _BLOCK_BEGIN
    closing = _BLOCK_END
    call_opening = _BEGIN
    call_closing = _END
    markers: tuple[str, ...] = (_BLOCK_BEGIN, _BLOCK_END, _BEGIN, _END, _SEP)
    padding = ""  # inside the block's tags

    def write(self, call: ToolCall) -> str:
        return self._write_calls([call])

    def _write_calls(self, calls: Sequence[ToolCall]) -> str:
        written = [self.call_opening + self._write_call(call) + self.call_closing for call in calls]
        return self.padding.join([self.opening, self.separator.join(written), self.closing])

    def _parse_body(self, body: str) -> list[ToolCall | BadCall]:
        calls = []
        for block in body.split(self.call_opening)[1:]:
            text, closing, _ = block.partition(self.call_closing)
            calls.append(self._parse_call(text) if closing else self._unreadable())
        return calls or [self._unreadable()]

    @abstractmethod
    def _write_call(self, call: ToolCall) -> str: ...

    @abstractmethod
    def _parse_call(self, text: str) -> ToolCall | BadCall: ...


class DeepSeekV3Format(_BlockFormat):
    """JSON in a code fence, as DeepSeek-V3-0324 and R1-0528 write it."""

    example = f"a call: {_BLOCK_BEGIN}{_BEGIN}function{_SEP}NAME\n```json\n{{...}}\n```{_END}{_BLOCK_END}"

    def _write_call(self, call: ToolCall) -> str:
        return f"function{_SEP}{call.name}\n```json\n{as_json(dict(call.arguments))}\n```"

    def _parse_call(self, text: str) -> ToolCall | BadCall:
        call = _FENCED_CALL.fullmatch(text)
        return self._validate_json(call[1], call[2]) if call else self._unreadable()


class DeepSeekV31Format(_BlockFormat):
    """Bare JSON, as DeepSeek-V3.1 and V3.2-Exp write it."""

    example = f"a call: {_BLOCK_BEGIN}{_BEGIN}NAME{_SEP}{{...}}{_END}{_BLOCK_END}"
    separator = ""

    def _write_call(self, call: ToolCall) -> str:
        return call.name + _SEP + as_json(dict(call.arguments))

    def _parse_call(self, text: str) -> ToolCall | BadCall:
        name, found, arguments = text.partition(_SEP)
        return self._validate_json(name.strip(), arguments) if found else self._unreadable()


class DsmlFormat(_BlockFormat):
    """Markup in which each parameter says whether it is a string, as DeepSeek-V4.1 writes it."""

    opening = f"<{_DSML} calls>"
    closing = f"</{_DSML} calls>"
    call_opening = f'<{_DSML} invoke name="'
    call_closing = f"</{_DSML} invoke>"
    markers = (_DSML,)
    padding = "\n"
    after_prose = "\n\n"
    example = (
        f'a call: {opening}\n{call_opening}NAME">\n<{_DSML} parameter name="NAME" string="true">...'
        f"</{_DSML} parameter>\n{call_closing}\n{closing}"
    )

    def _write_call(self, call: ToolCall) -> str:
        parameters = "\n".join(
            f'<{_DSML} parameter name="{name}" string="{as_json(isinstance(value, str))}">'
            f"{as_text(value)}</{_DSML} parameter>"
            for name, value in call.arguments.items()
        )
        return f'{call.name}">\n{parameters}\n'

    def _parse_call(self, text: str) -> ToolCall | BadCall:
        head, *blocks = text.split(f'<{_DSML} parameter name="')
        name, _, rest = head.partition('">')
        if rest.strip():
            return self._unreadable()
        arguments = {}
        for block in blocks:
            parameter = _PARAMETER.fullmatch(block)
            if parameter is None:
                return self._unreadable()
            key, is_string, value = parameter.groups()
            arguments[key] = value if is_string == "true" else as_value(value)
        return self._validate(name or None, arguments)
