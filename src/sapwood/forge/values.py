"""Values for a parameter, as source: from its type or its name, and by changing one that is known to work."""

import ast
import random
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sapwood.forge.calls import expression

_TEXTS = ["'hello world'", "'Sap wood_and-Bark 42'", "'a,b,,c'", "'abracadabra'", "' Two\\nlines.  '"]
_LISTS = ["[3, 1, 4, 1, 5, 9, 2, 6]", "[0, 1, 2, 3, 4]", "[2, 2, 7]"]
_TESTS = ["lambda x: x % 2 == 0", "lambda x: x > 2", "bool"]
_KEYS = ["lambda x: x % 3", "lambda x: -x", "str", "len", "str.lower", "lambda a, b: a + b"]
_BY_TYPE = {
    "bool": ["True", "False"],
    "int": ["1", "2", "3", "5", "12", "1234"],
    "float": ["0.5", "2.25", "10.0", "1234.5678"],
    "str": _TEXTS,
    "bytes": ["b'hello world'", "b'a\\x00b'"],
    "list": _LISTS,
    "tuple": ["(3, 1, 2)", "(1, 2)"],
    "set": ["{1, 2, 3}", "{2, 5}"],
    "dict": ["{'a': 1, 'b': 2, 'c': 3}", "{1: 'x', 2: 'y'}"],
    "callable": _TESTS + _KEYS,
}
_ALIKE = {"sequence": "list", "iterable": "list", "collection": "list", "mapping": "dict", "frozenset": "set"}
_BY_NAME = {
    r"pred|cond|test": _TESTS,
    r"^key$|func|^fn?$|callback": _KEYS,
    r"^[nkrij]$|num|count|size|len|width|limit|index|start|stop|step|depth|digits": _BY_TYPE["int"],
    r"iter|seq|items|list|values|data|^xs$": _LISTS,
    r"^s$|text|str|name|word|line|prefix|suffix|sep": _TEXTS,
    r"^d$|dict|map": _BY_TYPE["dict"],
}
ANYTHING = [values[0] for values in _BY_TYPE.values()] + ["7", "2"]


def of_type(annotation: ast.expr | None, rng: random.Random) -> list[str]:
    match annotation:
        case ast.Constant(None):
            return ["None"]
        case ast.Constant(str(text)):
            return [value for word in re.findall(r"\w+", text)[:1] for value in of_type(ast.Name(word), rng)]
        case ast.BinOp(left, _, right):
            return of_type(left, rng) + of_type(right, rng)
        case ast.Name(name) | ast.Attribute(attr=name):
            return _BY_TYPE.get(_ALIKE.get(name.lower(), name.lower()), [])
        case ast.Subscript(outer, inner):
            return _of_generic(outer, getattr(inner, "elts", [inner]), rng) or of_type(outer, rng)
    return []


def _of_generic(outer: ast.expr, inner: Sequence[ast.expr], rng: random.Random) -> list[str]:
    name = ast.unparse(outer).rpartition(".")[2].lower()
    if name == "literal":
        return [ast.unparse(one) for one in inner if isinstance(one, ast.Constant)]
    kinds = [of_type(one, rng) for one in inner if ast.unparse(one) != "..."]
    if name in ("optional", "union"):
        return [value for values in kinds for value in values] + ["None"] * (name == "optional")
    if not kinds or not all(kinds):
        return []
    rows = [[[rng.choice(values) for values in kinds] for _ in range(size)] for size in (2, 3, 5)]
    match _ALIKE.get(name, name):
        case "dict":
            return ["{" + ", ".join(": ".join(row) for row in table) + "}" for table in rows]
        case "tuple" if len(kinds) == len(inner):
            return [f"({', '.join(table[0])},)" for table in rows]
        case "list" | "tuple" | "set" as kind:
            opening, closing = tuple({"list": "[]", "tuple": "()", "set": "{}"}[kind])
            return [opening + ", ".join(row[0] for row in table) + closing for table in rows]
    return []


def of_name(name: str) -> list[str]:
    return next((values for pattern, values in _BY_NAME.items() if re.search(pattern, name.lower())), [])


def sort_of(source: str) -> str:
    """Values of one sort are likely to be treated alike."""
    match node := expression(source):
        case ast.Constant(value):
            return f"{type(value).__name__} {bool(value)}"
        case ast.List([]) | ast.Tuple([]) | ast.Dict([]):
            return "empty"
        case ast.List() | ast.Tuple() | ast.Call(ast.Name("range")):
            return "sequence"
    return type(node).__name__


@dataclass(frozen=True)
class Variation:
    rng: random.Random
    constants: Sequence[Any]  # from the function's code, where its boundaries are
    negatives: bool  # whether it has a thought for them

    def of(self, source: str) -> str:
        tree = expression(source)
        self._change(tree)
        return ast.unparse(tree)

    def _change(self, node: ast.AST | None) -> None:
        rng = self.rng
        match node:
            case ast.Constant(value):
                node.value = self._constant(value)
            case ast.List(items) | ast.Tuple(items) | ast.Set(items) if items:
                node.elts = self._sequence(items)
            case ast.Dict(keys, values) if keys and all(keys):
                pairs: list[ast.expr] = [ast.Tuple([k, v]) for k, v in zip(keys, values, strict=True) if k]
                if rng.random() < 0.5:
                    self._change(rng.choice(values))
                else:
                    rows = [vars(pair)["elts"] for pair in self._sequence(pairs, whole=True)]
                    unique = {ast.dump(row[0]): row for row in rows}.values()
                    node.keys, node.values = [row[0] for row in unique], [row[1] for row in unique]
            case ast.Call(args=given, keywords=named) if given or named:
                self._change(rng.choice([*given, *(one.value for one in named)]))
            case ast.UnaryOp(operand=inner) | ast.Starred(inner) | ast.Call(ast.Attribute(inner)):
                self._change(inner)
            case ast.BinOp(left, _, right):
                self._change(rng.choice([left, right]))

    def _sequence(self, items: list[ast.expr], *, whole: bool = False) -> list[ast.expr]:
        rng, place = self.rng, self.rng.randrange(len(items))
        copies = [expression(ast.unparse(rng.choice(items))) for _ in range(rng.randint(1, 3))]
        match rng.randrange(4 if whole else 7):
            case 0:
                return items[:place] + items[place + 1 :]
            case 1:
                return items[: rng.choice([0, 1, place])]
            case 2:
                return rng.sample(items, len(items))
            case 3 | 4:
                for one in copies:
                    self._change(rng.choice(one.elts) if whole and isinstance(one, ast.Tuple) else one)
                return items[:place] + copies + items[place:]
            case 5:
                return items[:place] + copies + items[place:]
        self._change(items[place])
        return items

    def _constant(self, value: Any) -> Any:
        rng = self.rng
        alike = [one for one in self.constants if type(one) is type(value)] or [value]
        match value:
            case bool():
                return not value
            case int():
                near = rng.choice(alike) + rng.randint(-1, 1)
                number = rng.choice(
                    [value + 1, value - 1, 2 * value, near, rng.randint(-2, 3), rng.randint(0, 12)]
                )
                return number if self.negatives else abs(number)
            case float():
                number = rng.choice(
                    [value / 2, value * 3, value + 1, rng.choice(alike), rng.uniform(-2, 9), 0.0]
                )
                return round(number if self.negatives else abs(number), 4)
            case str():
                return self._text(value, rng.choice(alike))
            case bytes():
                text = self._text(value.decode("latin-1"), rng.choice(alike).decode("latin-1"))
                return text.encode("latin-1", "ignore")
        return value

    def _text(self, text: str, constant: str) -> str:
        rng = self.rng
        pieces = re.findall(r"[^\W\d_]+|\d+|.", text, re.S) if re.search(r"\W", text) else list(text)
        start, end = sorted(rng.randint(0, len(pieces)) for _ in range(2))
        before, middle, after = map("".join, (pieces[:start], pieces[start:end], pieces[end:]))
        other_digits = re.sub(r"\d", lambda _: str(rng.randrange(10)), text)
        return rng.choice(
            [
                middle,
                before + after,
                before + middle + middle + after,
                before + middle.swapcase() + after,
                before + constant + after,
                middle + before + after,
                text + constant,
                constant,
                other_digits if other_digits != text else before + rng.choice("aeZ 1_.") + middle + after,
            ]
        )
