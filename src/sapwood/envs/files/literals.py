"""Parses lists and objects that were written as text, as Python prints them or as NumPy does."""

import ast
import re
from typing import Any

_TOKEN = re.compile(
    r"""
      (?P<opening> (?:array|np\.\w+)\( )
    | (?P<closing> ,\s*dtype=[^)]{1,40}\) )
    | [bu]?'(?:[^'\\]|\\.)*+'?
    | [bu]?"(?:[^"\\]|\\.)*+"?
    | [\w.+-]+
    | \S
    """,
    re.S | re.X,
)
_BRACKETS = {"opening": "(", "closing": ")"}  # to which `array(` and `, dtype=...)` shrink


def python_literal(text: str) -> Any:
    """Like `ast.literal_eval`, but it also takes NumPy's arrays and scalars."""
    tokens: list[str] = []
    for match in _TOKEN.finditer(text):
        token = _BRACKETS.get(match.lastgroup or "", match[0])
        if token == "...":
            raise ValueError("some elements were left out")
        # NumPy puts no commas between elements, and Python would join the strings of ['a' 'b'] into one.
        if tokens and tokens[-1] not in "([{,:" and token not in ")]},:":
            tokens.append(",")
        tokens.append(token)
    return ast.literal_eval("".join(tokens))
