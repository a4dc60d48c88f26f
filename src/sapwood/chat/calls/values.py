"""The values of arguments, as JSON and as Python's literals."""

import ast
import json
import warnings
from typing import Any

MAX_DEPTH = 32  # of lists and objects in a call's arguments; chat templates write them by recursion
# Python's parser gives up on deep nesting with the last two.
UNPARSABLE = (SyntaxError, ValueError, RecursionError, MemoryError)

_JSON_CONSTANTS = {"true": True, "false": False, "null": None}


def as_json(value: Any) -> str:
    """A value as chat templates write JSON."""
    return json.dumps(value, ensure_ascii=False)


def as_text(value: Any) -> str:
    """A string as it is, and any other value as JSON."""
    return value if isinstance(value, str) else as_json(value)


def as_value(text: str) -> Any:
    """The value that a text holds as JSON, or else the text itself."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def as_value_or_literal(text: str) -> Any:
    """The value that a text holds as JSON or as Python, or else the text itself."""
    value = as_value(text)
    if value != text:
        return value
    try:
        return literal_value(parse_expression(text))
    except UNPARSABLE:
        return text


def parse_expression(text: str) -> ast.expr:
    """Parse a Python expression, which is never run. Raises one of `UNPARSABLE`."""
    with warnings.catch_warnings(action="ignore"):  # such as of "\d", which models often write
        return ast.parse(text.strip(), mode="eval").body


def literal_value(node: ast.expr) -> Any:
    """The JSON value of a Python literal, in which JSON's constants may stand. Raises `ValueError`."""
    match node:
        case ast.Constant(value=str() | int() | float() | None as value):
            return value
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float() as number)):
            return -number
        case ast.Name(id=name) if name in _JSON_CONSTANTS:
            return _JSON_CONSTANTS[name]
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return [literal_value(item) for item in items]
        case ast.Dict(keys=keys, values=values) if all(keys):  # a key is None for **other
            names = [as_text(literal_value(key)) for key in keys if key]
            return dict(zip(names, map(literal_value, values), strict=True))
    raise ValueError("not a literal")


def is_too_deep(value: Any, depth: int = 0) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return depth == MAX_DEPTH or any(is_too_deep(item, depth + 1) for item in items)
