"""Lists and objects that were written as text: as JSON, as Python prints them, or as NumPy does."""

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


def python_literal(text: str) -> Any:
    """NumPy puts no commas between elements, and Python would join the strings of ['a' 'b'] into one."""
    tokens: list[str] = []
    for match in _TOKEN.finditer(text):
        token = {"opening": "(", "closing": ")"}.get(match.lastgroup or "", match[0])
        if token == "...":
            raise ValueError("some elements were left out")
        if tokens and tokens[-1] not in "([{,:" and token not in ")]},:":
            tokens.append(",")
        tokens.append(token)
    return ast.literal_eval("".join(tokens))
