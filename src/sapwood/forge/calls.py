"""Calls as source text, and finding those that a repository's examples and tests make. Nothing runs here."""

import ast
import builtins
import contextlib
import doctest
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from sapwood.forge.mutants import changed
from sapwood.forge.repository import Module, Repository, parse

MAX_CHARACTERS = 400
MAX_ROWS = 8
MAX_STATEMENTS = 100_000  # of one file, with its loops unrolled
_BUILTINS = {name for name in vars(builtins) if name[0] != "_"} - {"exit", "quit", "help", "input", "open"}
_USUAL = "collections datetime decimal fractions functools itertools math operator re string".split()
UNPARSABLE = (SyntaxError, ValueError, RecursionError, MemoryError)


@dataclass(frozen=True)
class Call:
    receiver: str = ""
    given: tuple[str, ...] = ()
    named: tuple[tuple[str, str], ...] = ()
    then: str = ""  # what is done with the result, if it is a function

    @property
    def arguments(self) -> str:
        return ", ".join([*self.given, *(f"{name}={value}" for name, value in self.named)])

    @property
    def parts(self) -> tuple[str, str, str]:
        return self.receiver, self.arguments, self.then

    def text(self, name: str) -> str:
        return f"{self.receiver}{'.' * bool(self.receiver)}{name}({self.arguments}){self.then}"


@dataclass(frozen=True)
class Found:
    call: Call
    imports: Mapping[str, str]  # the statement that gives each name in it
    is_visible: bool  # to a solver


@dataclass
class Finder:
    """Walks code in order, and writes its variables and loops out into the calls that use them."""

    wanted: Collection[str]
    found: defaultdict[str, list[Found]] = field(default_factory=lambda: defaultdict(list))

    def read(
        self, statements: Iterable[ast.stmt], imports: Mapping[str, str], *, visible: bool = False
    ) -> None:
        self._imports, self._visible, self._left = dict(imports), visible, MAX_STATEMENTS
        with contextlib.suppress(*UNPARSABLE):
            self._walk(statements, {})

    def _walk(self, statements: Iterable[ast.stmt], bound: dict[str, ast.expr]) -> None:
        for statement in statements:
            self._left -= 1
            if self._left < 0:
                return
            match statement:
                case ast.Import() | ast.ImportFrom():
                    self._imports |= imports_of([statement])
                case ast.FunctionDef():
                    self._function(statement, bound)
                case ast.For(target=target, iter=rows, body=body):
                    self._note(rows, bound)
                    for row in _rows(_filled(rows, bound)):
                        _bind(target, row, bound)
                        self._walk(body, bound)
                case _ if hasattr(statement, "body"):
                    self._walk([*statement.body, *getattr(statement, "orelse", ())], bound)
                case _:
                    self._note(statement, bound)
                    if isinstance(statement, ast.Assign):
                        _bind(statement.targets[0], _filled(statement.value, bound), bound)

    def _function(self, node: ast.FunctionDef, bound: dict[str, ast.expr]) -> None:
        parameters = {one.arg for one in ast.walk(node.args) if isinstance(one, ast.arg)}
        inner = {name: value for name, value in bound.items() if name not in parameters}
        match node.decorator_list:
            case [ast.Call(ast.Attribute(attr="parametrize"), [ast.Constant(str(names)), rows, *_]), *_]:
                for row in _rows(_filled(rows, bound)):
                    _bind(expression(names), row, inner)
                    self._walk(node.body, inner)
            case _:
                self._walk(node.body, inner)
        match node.body:
            case [ast.Return(ast.expr() as result)] if not any(a.annotation for a in node.args.args):
                _bind(ast.Name(node.name), _filled(ast.Lambda(node.args, result), bound), bound)

    def _note(self, tree: ast.AST, bound: Mapping[str, ast.expr]) -> None:
        calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
        outer = {id(node.func): node for node in calls}
        for node in calls:
            if (name := getattr(node.func, "id", getattr(node.func, "attr", ""))) in self.wanted:
                then = outer.get(id(node))
                call = _as_call(_filled(node, bound), then and _filled(then, bound))
                needed = free_names(call.text(name)) - {name}
                if len(call.text(name)) <= MAX_CHARACTERS and needed <= self._imports.keys():
                    self.found[name].append(Found(call, {n: self._imports[n] for n in needed}, self._visible))


def find_calls(repository: Repository, wanted: Collection[str]) -> Mapping[str, Sequence[Found]]:
    finder = Finder(wanted)
    for module in repository.modules:
        names = names_in(module)
        for node in ast.walk(module.tree):
            if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
                finder.read(examples_in(ast.get_docstring(node) or ""), names, visible=True)
        finder.read(module.tree.body, names, visible=True)
    for module in repository.outside:
        finder.read(module.tree.body, {})
    for text in repository.manuals:
        finder.read(examples_in(text), {})
    return finder.found


def examples_in(text: str) -> Iterator[ast.stmt]:
    with contextlib.suppress(ValueError):
        for example in doctest.DocTestParser().get_examples(text):
            with contextlib.suppress(*UNPARSABLE):
                yield from parse(example.source).body


def names_in(module: Module) -> dict[str, str]:
    """What an example in the module may use without a word: its public names, and the standard library."""
    names = {name: f"import {name}" for name in _USUAL} | imports_of(module.tree.body)
    defined = [n.name for n in module.tree.body if isinstance(n, ast.FunctionDef | ast.ClassDef)]
    return names | {name: f"from {module.name} import {name}" for name in defined if name[0] != "_"}


def imports_of(statements: Iterable[ast.stmt]) -> dict[str, str]:
    names = {}
    for node in statements:
        if isinstance(node, ast.Import) or (isinstance(node, ast.ImportFrom) and not node.level):
            for alias in node.names:
                if alias.name[0] not in "_*":
                    names[alias.asname or alias.name.partition(".")[0]] = ast.unparse(
                        changed(node, names=[alias])
                    )
    return names


def expression(source: str) -> ast.expr:
    match parse(source).body:
        case [ast.Expr(value)]:
            return value
    raise SyntaxError("not an expression")


def free_names(source: str) -> set[str]:
    tree = expression(source)
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)} - _local(tree) - _BUILTINS


def _local(tree: ast.AST) -> set[str]:
    nodes = list(ast.walk(tree))
    stored = {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    return stored | {node.arg for node in nodes if isinstance(node, ast.arg)}


def _filled(tree: Any, bound: Mapping[str, ast.expr]) -> Any:
    """A copy with the values of its variables written in."""
    local = _local(tree)

    def fill(node: Any) -> Any:
        if isinstance(node, list):
            return [*map(fill, node)]
        if isinstance(node, ast.Name):
            return node if node.id in local else bound.get(node.id, node)
        if isinstance(node, ast.AST):
            return changed(node, **{name: fill(value) for name, value in ast.iter_fields(node)})
        return node

    return fill(tree)


def _bind(target: ast.expr, value: ast.expr | None, bound: dict[str, ast.expr]) -> None:
    if isinstance(target, ast.Name):
        bound.pop(target.id, None)
        if value is not None and len(ast.unparse(value)) <= MAX_CHARACTERS:
            bound[target.id] = value
    elif isinstance(target, ast.Tuple | ast.List):
        values = getattr(value, "elts", ())
        for place, inner in enumerate(target.elts):
            _bind(inner, values[place] if len(values) == len(target.elts) else None, bound)


def _rows(node: ast.expr) -> Sequence[ast.expr | None]:
    return node.elts[:MAX_ROWS] if isinstance(node, ast.List | ast.Tuple) else [None]


def _as_call(node: ast.Call, then: ast.Call | None) -> Call:
    """`module.f(x)` has no receiver. `Class(1).f(x)` has."""
    receiver = getattr(node.func, "value", None)
    given = [inner for one in node.args for inner in _unstarred(one)]
    return Call(
        ast.unparse(receiver) if isinstance(receiver, ast.Call) else "",
        tuple(map(ast.unparse, given)),
        tuple((one.arg, ast.unparse(one.value)) for one in node.keywords if one.arg),
        f"({_as_call(then, None).arguments})" if then else "",
    )


def _unstarred(node: ast.expr) -> Sequence[ast.expr]:
    return getattr(node.value, "elts", [node]) if isinstance(node, ast.Starred) else [node]
