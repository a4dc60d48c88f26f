"""Mutants: versions of a function with one small bug each, which show how strong its tests are."""

import ast
import copy
import random
import warnings
from collections.abc import Callable, Iterable, Iterator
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

Operator = Callable[[ast.AST], Iterator[ast.AST]]  # gives the nodes that may replace a node
Site = tuple[Callable[[ast.AST], None], ast.AST]  # a function that replaces a node in its tree, and the node


def replace_fields(node: ast.AST, **fields: Any) -> ast.AST:
    """Return a shallow copy of a node with these fields replaced."""
    replaced = copy.copy(node)
    vars(replaced).update(fields)
    return replaced


def standard_mutations(node: ast.AST) -> Iterator[ast.AST]:
    """Yield the usual replacements: another operator or constant, a negated test, or a part left out."""
    yield from (kind() for kind in _SWAPS.get(type(node), ()))
    match node:
        case ast.Constant(value=bool(value)):
            yield ast.Constant(not value)
        case ast.Constant(value=int(value) | float(value)):
            yield ast.Constant(value + 1)
            yield ast.Constant(value - 1)
        case ast.Constant(value=str(text)):
            yield ast.Constant(f"{text}x")
        case ast.UnaryOp(operand=operand):
            yield operand
        case ast.If(test=test) | ast.IfExp(test=test) | ast.While(test=test):
            if not isinstance(test, ast.Compare | ast.UnaryOp):  # other mutations negate those already
                yield replace_fields(node, test=ast.UnaryOp(ast.Not(), test))
        case (
            ast.Expr() | ast.AugAssign() | ast.Raise() | ast.Delete() | ast.Assign(targets=[ast.Subscript()])
        ):
            yield ast.Pass()
        case ast.Call(args=args, keywords=keywords):
            for dropped in keywords:
                yield replace_fields(node, keywords=[kept for kept in keywords if kept is not dropped])
            if args and not isinstance(args[0], ast.Starred):
                yield args[0]
            if len(args) > 1:
                yield replace_fields(node, args=[args[1], args[0], *args[2:]])


class UnitVersions:
    """Writes versions of a unit's definitions, as source that the sandbox can put in the original's place."""

    def __init__(self, unit: Unit) -> None:
        self._owner = unit.owner
        self._uses_class_cell = any(
            isinstance(node, ast.Name) and node.id in ("super", "__class__") for node in ast.walk(unit.node)
        )
        self._definitions = copy.deepcopy(unit.definitions)
        for definition in self._definitions:
            definition.body = body_of(definition) or [ast.Pass()]

    def original(self) -> str:
        return self._render(self._definitions)

    def stub(self) -> str:
        body = [ast.Raise(ast.Name("NotImplementedError"))]
        return self._render([replace_fields(definition, body=body) for definition in self._definitions])

    def with_body(self, body: list[ast.stmt]) -> str:
        return self._render([replace_fields(self._definitions[0], body=body)])

    def with_named_sets(self) -> str:
        """Write `{1, 2}` as `set({1, 2})`, so that another kind of set can take its place."""
        definitions = copy.deepcopy(self._definitions)
        return self._render([_NameSets().visit(definition) for definition in definitions])

    def mutants(self, operator: Operator, rng: random.Random) -> Iterator[str]:
        """Yield each distinct mutant that compiles, in a random order."""
        sites = [site for definition in self._definitions for site in _sites(definition, ["body"])]
        mutations = [(put, node, replacement) for put, node in sites for replacement in operator(node)]
        rng.shuffle(mutations)
        seen = {self.original()}
        for put, node, replacement in mutations:
            # The tree is changed in place and restored, which saves a copy of it for each mutant.
            put(replacement)
            source = self._render(self._definitions)
            put(node)
            if source not in seen and _compiles(source):
                seen.add(source)
                yield source

    def _render(self, definitions: list[Any]) -> str:
        main, *helpers = definitions
        # The sandbox swaps a function's code object, and the new one must have the same free variables.
        if self._uses_class_cell:
            main = replace_fields(main, body=[*main.body, ast.Expr(ast.Name("__class__"))])
        # Code objects are matched by their qualified names.
        if self._owner:
            empty_class = ast.parse(f"class {self._owner}: pass").body[0]
            main = replace_fields(empty_class, body=[main])
        return "\n".join(["from __future__ import annotations", *map(ast.unparse, [main, *helpers])])


def sample_mutants(unit: Unit, seed: int) -> list[str]:
    """Draw the mutants that a unit's tests are tried on. `forge` runs no others."""
    rng = random.Random(f"{seed} {unit.id}")
    return list(islice(UnitVersions(unit).mutants(standard_mutations, rng), MAX_MUTANTS))


class _NameSets(ast.NodeTransformer):
    def visit(self, node: ast.AST) -> ast.AST:
        self.generic_visit(node)
        return ast.Call(ast.Name("set"), [node], []) if isinstance(node, ast.Set | ast.SetComp) else node


def _sites(parent: ast.AST, fields: Iterable[str]) -> Iterator[Site]:
    """Yield every node under these fields that bears on behaviour."""
    for name in fields:
        if name in ("annotation", "returns"):
            continue
        value = getattr(parent, name, None)
        if isinstance(value, list):
            children = [(partial(setitem, value, index), node) for index, node in enumerate(value)]
        else:
            children = [(partial(setitem, vars(parent), name), value)]
        for put, node in children:
            if isinstance(node, ast.AST) and not _has_no_tested_effect(node):
                yield put, node
                if not isinstance(node, ast.Raise):  # tests ignore the wording of an error
                    yield from _sites(node, node._fields)


def _has_no_tested_effect(node: ast.AST) -> bool:
    """Return whether it is an assertion, a docstring or a warning."""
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
