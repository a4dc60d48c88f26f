"""Values for a parameter, as source: from its type or its name, and by changing one that is known to work."""

import ast
import random
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sapwood.forge.calls import parse_expression

COLLECTION_SIZES = (2, 3, 5)
FLOAT_DECIMALS = 4
DICT_VALUE_CHANCE = 0.5  # that a dict's mutation changes one value, and not which keys it has

_TEXTS = ["'hello world'", "'Sap wood_and-Bark 42'", "'a,b,,c'", "'abracadabra'", "' Two\\nlines.  '"]
_LISTS = ["[3, 1, 4, 1, 5, 9, 2, 6]", "[0, 1, 2, 3, 4]", "[2, 2, 7]"]
_PREDICATES = ["lambda x: x % 2 == 0", "lambda x: x > 2", "bool"]
_FUNCTIONS = ["lambda x: x % 3", "lambda x: -x", "str", "len", "str.lower", "lambda a, b: a + b"]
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
    "callable": _PREDICATES + _FUNCTIONS,
}
_CONCRETE_TYPES = {
    "sequence": "list",
    "iterable": "list",
    "collection": "list",
    "mapping": "dict",
    "frozenset": "set",
}
_BRACKETS = {"list": ("[", "]"), "tuple": ("(", ")"), "set": ("{", "}")}
_BY_NAME = {
    r"pred|cond|test": _PREDICATES,
    r"^key$|func|^fn?$|callback": _FUNCTIONS,
    r"^[nkrij]$|num|count|size|len|width|limit|index|start|stop|step|depth|digits": _BY_TYPE["int"],
    r"iter|seq|items|list|values|data|^xs$": _LISTS,
    r"^s$|text|str|name|word|line|prefix|suffix|sep": _TEXTS,
    r"^d$|dict|map": _BY_TYPE["dict"],
}
VALUES_OF_EVERY_TYPE = [values[0] for values in _BY_TYPE.values()] + ["7", "2"]

# The ways to mutate a sequence. A way that is listed twice is twice as likely.
_DICT_MUTATIONS = ("delete", "truncate", "shuffle", "insert changed")
_SEQUENCE_MUTATIONS = (*_DICT_MUTATIONS, "insert changed", "insert copies", "change")


def values_for_type(annotation: ast.expr | None, rng: random.Random) -> list[str]:
    """Return values that fit an annotation. There are none for a type that is not known here."""
    match annotation:
        case ast.Constant(None):
            return ["None"]
        case ast.Constant(str(text)):  # a quoted annotation, of which only the first name is read
            word = re.search(r"\w+", text)
            return values_for_type(ast.Name(word[0]), rng) if word else []
        case ast.BinOp(left, _, right):
            return values_for_type(left, rng) + values_for_type(right, rng)
        case ast.Name(name) | ast.Attribute(attr=name):
            name = name.lower()
            return _BY_TYPE.get(_CONCRETE_TYPES.get(name, name), [])
        case ast.Subscript(outer, inner):
            parameters = getattr(inner, "elts", [inner])
            return _values_for_generic(outer, parameters, rng) or values_for_type(outer, rng)
    return []


def _values_for_generic(outer: ast.expr, parameters: Sequence[ast.expr], rng: random.Random) -> list[str]:
    name = ast.unparse(outer).rpartition(".")[2].lower()
    if name == "literal":
        return [ast.unparse(node) for node in parameters if isinstance(node, ast.Constant)]

    choices = [values_for_type(node, rng) for node in parameters if ast.unparse(node) != "..."]
    if name in ("optional", "union"):
        values = [value for values in choices for value in values]
        return [*values, "None"] if name == "optional" else values
    if not choices or not all(choices):
        return []

    # Each table becomes one collection. A row is an item, with a value for each parameter of the type.
    tables = [[[*map(rng.choice, choices)] for _ in range(size)] for size in COLLECTION_SIZES]
    match _CONCRETE_TYPES.get(name, name):
        case "dict":
            return ["{" + ", ".join(": ".join(row) for row in table) + "}" for table in tables]
        case "tuple" if len(choices) == len(parameters):  # it has no "...", so its length is fixed
            return [f"({', '.join(table[0])},)" for table in tables]
        case "list" | "tuple" | "set" as kind:
            opening, closing = _BRACKETS[kind]
            return [opening + ", ".join(row[0] for row in table) + closing for table in tables]
    return []


def values_for_name(parameter: str) -> list[str]:
    """Return values that the name of a parameter suggests."""
    for pattern, values in _BY_NAME.items():
        if re.search(pattern, parameter.lower()):
            return values
    return []


def category_of(source: str) -> str:
    """Name a class of values that a function is likely to treat alike."""
    node = parse_expression(source)
    match node:
        case ast.Constant(value):
            return f"{type(value).__name__} {bool(value)}"
        case ast.List([]) | ast.Tuple([]) | ast.Dict([]):
            return "empty"
        case ast.List() | ast.Tuple() | ast.Call(ast.Name("range")):
            return "sequence"
    return type(node).__name__


@dataclass(frozen=True)
class ValueMutator:
    """Makes one small random change to an argument."""

    rng: random.Random
    constants: Sequence[Any]  # from the function's code, where its boundary cases are
    allows_negatives: bool

    def mutate(self, source: str) -> str:
        tree = parse_expression(source)
        self._mutate_node(tree)
        return ast.unparse(tree)

    def _mutate_node(self, node: ast.AST | None) -> None:
        rng = self.rng
        match node:
            case ast.Constant(value):
                node.value = self._mutate_constant(value)
            case ast.List(items) | ast.Tuple(items) | ast.Set(items) if items:
                node.elts = self._mutate_items(items)
            case ast.Dict(keys) if keys and all(keys):  # a key is None for `**other`
                self._mutate_dict(node)
            case ast.Call(args=args, keywords=keywords) if args or keywords:
                arguments = [*args, *(keyword.value for keyword in keywords)]
                self._mutate_node(rng.choice(arguments))
            case ast.UnaryOp(operand=inner) | ast.Starred(inner) | ast.Call(ast.Attribute(inner)):
                self._mutate_node(inner)
            case ast.BinOp(left, _, right):
                self._mutate_node(rng.choice([left, right]))

    def _mutate_dict(self, node: ast.Dict) -> None:
        if self.rng.random() < DICT_VALUE_CHANCE:
            self._mutate_node(self.rng.choice(node.values))
            return
        entries = zip(node.keys, node.values, strict=True)
        pairs: list[ast.expr] = [ast.Tuple([key, value]) for key, value in entries if key]
        mutated: list[Any] = self._mutate_items(pairs, are_pairs=True)
        by_key = {ast.dump(pair.elts[0]): pair.elts for pair in mutated}  # each key once
        node.keys = [key for key, _ in by_key.values()]
        node.values = [value for _, value in by_key.values()]

    def _mutate_items(self, items: list[ast.expr], *, are_pairs: bool = False) -> list[ast.expr]:
        rng = self.rng
        index = rng.randrange(len(items))
        copies = [parse_expression(ast.unparse(rng.choice(items))) for _ in range(rng.randint(1, 3))]
        match rng.choice(_DICT_MUTATIONS if are_pairs else _SEQUENCE_MUTATIONS):
            case "delete":
                return items[:index] + items[index + 1 :]
            case "truncate":
                return items[: rng.choice([0, 1, index])]
            case "shuffle":
                return rng.sample(items, len(items))
            case "insert changed":
                for item in copies:
                    if are_pairs and isinstance(item, ast.Tuple):  # a pair has to stay a pair
                        self._mutate_node(rng.choice(item.elts))
                    else:
                        self._mutate_node(item)
                return items[:index] + copies + items[index:]
            case "insert copies":
                return items[:index] + copies + items[index:]
            case _:
                self._mutate_node(items[index])
                return items

    def _mutate_constant(self, value: Any) -> Any:
        rng = self.rng
        from_code = [constant for constant in self.constants if type(constant) is type(value)] or [value]
        match value:
            case bool():
                return not value
            case int():
                near_boundary = rng.choice(from_code) + rng.randint(-1, 1)
                near_zero = rng.randint(-2, 3)
                small = rng.randint(0, 12)
                return self._signed(
                    rng.choice([value + 1, value - 1, 2 * value, near_boundary, near_zero, small])
                )
            case float():
                boundary = rng.choice(from_code)
                arbitrary = rng.uniform(-2, 9)
                number = rng.choice([value / 2, value * 3, value + 1, boundary, arbitrary, 0.0])
                return round(self._signed(number), FLOAT_DECIMALS)
            case str():
                return self._mutate_text(value, rng.choice(from_code))
            case bytes():
                text = self._mutate_text(value.decode("latin-1"), rng.choice(from_code).decode("latin-1"))
                return text.encode("latin-1", "ignore")
        return value

    def _signed(self, number: float) -> float:
        return number if self.allows_negatives else abs(number)

    def _mutate_text(self, text: str, constant: str) -> str:
        rng = self.rng
        # A text with separators is cut between its words, and a single word between its letters.
        pieces = re.findall(r"[^\W\d_]+|\d+|.", text, re.S) if re.search(r"\W", text) else list(text)
        start, end = sorted(rng.randint(0, len(pieces)) for _ in range(2))
        before = "".join(pieces[:start])
        middle = "".join(pieces[start:end])
        after = "".join(pieces[end:])

        other_characters = re.sub(r"\d", lambda _: str(rng.randrange(10)), text)
        if other_characters == text:
            other_characters = before + rng.choice("aeZ 1_.") + middle + after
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
                other_characters,
            ]
        )
