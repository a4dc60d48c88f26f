"""Versions of a function with one small fault each."""

import ast
import copy
import random
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from operator import setitem
from typing import Any

from sapwood.forge.units import Unit, body_of

MAX_MUTANTS = 24
_SWAPS: dict[type, list[type]] = {
    ast.Add: [ast.Sub],
    ast.Sub: [ast.Add],
    ast.Mult: [ast.Add],
    ast.Div: [ast.Mult, ast.FloorDiv],
    ast.FloorDiv: [ast.Mult],
    ast.Mod: [ast.FloorDiv],
    ast.Pow: [ast.Mult],
    ast.LShift: [ast.RShift],
    ast.RShift: [ast.LShift],
    ast.BitAnd: [ast.BitOr],
    ast.BitOr: [ast.BitAnd],
    ast.BitXor: [ast.BitOr],
    ast.And: [ast.Or],
    ast.Or: [ast.And],
    ast.Lt: [ast.LtE, ast.GtE],
    ast.LtE: [ast.Lt, ast.Gt],
    ast.Gt: [ast.GtE, ast.LtE],
    ast.GtE: [ast.Gt, ast.Lt],
    ast.Eq: [ast.NotEq],
    ast.NotEq: [ast.Eq],
    ast.Is: [ast.IsNot],
    ast.IsNot: [ast.Is],
    ast.In: [ast.NotIn],
    ast.NotIn: [ast.In],
    ast.Break: [ast.Continue],
    ast.Continue: [ast.Break],
}

Operator = Callable[[ast.AST], Iterator[ast.AST]]  # gives what may stand in a node's place


def changed(node: ast.AST, **fields: Any) -> ast.AST:
    vars(twin := copy.copy(node)).update(fields)
    return twin


def faults(node: ast.AST) -> Iterator[ast.AST]:
    yield from (kind() for kind in _SWAPS.get(type(node), ()))
    match node:
        case ast.Constant(value=bool(value)):
            yield ast.Constant(not value)
        case ast.Constant(value=int(value) | float(value)):
            yield from (ast.Constant(value + 1), ast.Constant(value - 1))
        case ast.Constant(value=str(text)):
            yield ast.Constant(f"{text}x")
        case ast.UnaryOp(operand=operand):
            yield operand
        case ast.If(test=test) | ast.IfExp(test=test) | ast.While(test=test):
            if not isinstance(test, ast.Compare | ast.UnaryOp):  # which are turned round already
                yield changed(node, test=ast.UnaryOp(ast.Not(), test))
        case (
            ast.Expr() | ast.AugAssign() | ast.Raise() | ast.Delete() | ast.Assign(targets=[ast.Subscript()])
        ):
            yield ast.Pass()
        case ast.Call(args=given, keywords=named):
            yield from (changed(node, keywords=[k for k in named if k is not one]) for one in named)
            if given and not isinstance(given[0], ast.Starred):
                yield given[0]
            if len(given) > 1:
                yield changed(node, args=[given[1], given[0], *given[2:]])


class Versions:
    """A unit's definitions alone, as source that the sandbox can put in the original's place."""

    def __init__(self, unit: Unit) -> None:
        self._owner = unit.owner
        self._definitions = copy.deepcopy(unit.definitions)
        self._uses_class = any(
            isinstance(n, ast.Name) and n.id in ("super", "__class__") for n in ast.walk(unit.node)
        )
        for definition in self._definitions:
            definition.body = body_of(definition) or [ast.Pass()]

    def original(self) -> str:
        return self._render(self._definitions)

    def stub(self) -> str:
        return self._render(
            [changed(one, body=[ast.Raise(ast.Name("NotImplementedError"))]) for one in self._definitions]
        )

    def with_body(self, body: list[ast.stmt]) -> str:
        return self._render([changed(self._definitions[0], body=body)])

    def with_named_sets(self) -> str:
        """`{1, 2}` as `set({1, 2})`, so that another kind of set can take its place."""
        return self._render([_NameSets().visit(one) for one in copy.deepcopy(self._definitions)])

    def mutants(self, operator: Operator, rng: random.Random) -> Iterator[str]:
        """Each once, in a random order."""
        sites = [site for one in self._definitions for site in _sites(one, ["body"])]
        changes = [(put, node, other) for put, node in sites for other in operator(node)]
        rng.shuffle(changes)
        seen = {self.original()}
        for put, node, other in changes:
            put(other)
            source = self.original()
            put(node)
            if source not in seen and _compiles(source):
                seen.add(source)
                yield source

    def _render(self, definitions: list[Any]) -> str:
        first, *helpers = definitions
        if self._uses_class:  # a function's free variables cannot change
            first = changed(first, body=[*first.body, ast.Expr(ast.Name("__class__"))])
        if self._owner:
            first = changed(ast.parse(f"class {self._owner}: pass").body[0], body=[first])
        return "\n".join(["from __future__ import annotations", *map(ast.unparse, [first, *helpers])])


def drawn_mutants(unit: Unit, seed: int) -> list[str]:
    """All that forging ever runs of this unit."""
    return list(islice(Versions(unit).mutants(faults, random.Random(f"{seed} {unit.id}")), MAX_MUTANTS))


class _NameSets(ast.NodeTransformer):
    def visit(self, node: ast.AST) -> ast.AST:
        self.generic_visit(node)
        return ast.Call(ast.Name("set"), [node], []) if isinstance(node, ast.Set | ast.SetComp) else node


def _sites(parent: ast.AST, fields: list[str]) -> Iterator[tuple[Callable[[ast.AST], None], ast.AST]]:
    """Every node that bears on behaviour, with a way to replace it. The wording of errors does not."""
    for name in fields:
        value = getattr(parent, name, None)
        for place, node in enumerate(value if isinstance(value, list) else [value]):
            if not isinstance(node, ast.AST) or name in ("annotation", "returns") or _is_remark(node):
                continue
            holder, key = (value, place) if isinstance(value, list) else (vars(parent), name)
            yield partial(setitem, holder, key), node
            if not isinstance(node, ast.Raise):
                yield from _sites(node, list(node._fields))


def _is_remark(node: ast.AST) -> bool:
    match node:
        case ast.Assert() | ast.Expr(value=ast.Constant()):
            return True
        case ast.Expr(value=ast.Call(func=ast.Name(id="warn") | ast.Attribute(attr="warn"))):
            return True
    return False


def _compiles(source: str) -> bool:
    try:
        with warnings.catch_warnings(action="ignore"):
            compile(source, "mutant", "exec")
    except (SyntaxError, ValueError):
        return False
    return True
