"""Calls as source text, and finding those that a repository's examples and tests make. Nothing runs here."""

import ast
import builtins
import contextlib
import doctest
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sapwood.forge.mutants import replace_fields
from sapwood.forge.repository import Module, Repository, parse

MAX_CALL_CHARACTERS = 400
MAX_UNROLLED_ROWS = 8  # of a loop, or of `pytest.mark.parametrize`
MAX_STATEMENTS = 100_000  # of one file, with its loops unrolled
PARSE_ERRORS = (SyntaxError, ValueError, RecursionError, MemoryError)

_UNUSABLE_BUILTINS = {"exit", "quit", "help", "input", "open"}
_BUILTINS = {name for name in vars(builtins) if not name.startswith("_")} - _UNUSABLE_BUILTINS
# Examples often use these without importing them.
_COMMON_MODULES = "collections datetime decimal fractions functools itertools math operator re string".split()

Bindings = dict[str, ast.expr]  # the known value of each variable


@dataclass(frozen=True)
class CallSource:
    """The source text of a call, without the name of the function."""

    receiver: str = ""  # the expression before the dot, for a method
    args: tuple[str, ...] = ()
    kwargs: tuple[tuple[str, str], ...] = ()
    chained: str = ""  # a call of the result, such as "(1, 2)", if that is a function

    @property
    def arguments(self) -> str:
        return ", ".join([*self.args, *(f"{name}={value}" for name, value in self.kwargs)])

    @property
    def parts(self) -> tuple[str, str, str]:
        """The form in which the sandbox takes it."""
        return self.receiver, self.arguments, self.chained

    def text(self, name: str) -> str:
        """Write it out as a call of the function `name`."""
        function = f"{self.receiver}.{name}" if self.receiver else name
        return f"{function}({self.arguments}){self.chained}"


@dataclass(frozen=True)
class FoundCall:
    """A call that the repository makes, or that the writer suggests."""

    call: CallSource
    imports: Mapping[str, str]  # the import statement for each name in it
    is_visible: bool  # whether a solver can read it in the workspace


class CallFinder:
    """Walks code in order, and inlines its variables and loops into the calls of the `wanted` names."""

    def __init__(self, wanted: Collection[str]) -> None:
        self.found: defaultdict[str, list[FoundCall]] = defaultdict(list)
        self._wanted = wanted

    def read(
        self, statements: Iterable[ast.stmt], imports: Mapping[str, str], *, visible: bool = False
    ) -> None:
        """Add the calls in one file or docstring to `found`. `imports` has the names that it starts with."""
        self._imports = dict(imports)
        self._visible = visible
        self._statements_left = MAX_STATEMENTS
        with contextlib.suppress(*PARSE_ERRORS):
            self._walk(statements, {})

    def _walk(self, statements: Iterable[ast.stmt], bindings: Bindings) -> None:
        for statement in statements:
            self._statements_left -= 1
            if self._statements_left < 0:
                return
            match statement:
                case ast.Import() | ast.ImportFrom():
                    self._imports |= _imports_in([statement])
                case ast.FunctionDef():
                    self._walk_function(statement, bindings)
                case ast.For(target=target, iter=rows, body=body):
                    self._collect(rows, bindings)
                    for row in _unrolled(_inlined(rows, bindings)):
                        _bind(target, row, bindings)
                        self._walk(body, bindings)
                case _ if hasattr(statement, "body"):
                    self._walk([*statement.body, *getattr(statement, "orelse", ())], bindings)
                case _:
                    self._collect(statement, bindings)
                    if isinstance(statement, ast.Assign):
                        _bind(statement.targets[0], _inlined(statement.value, bindings), bindings)

    def _walk_function(self, node: ast.FunctionDef, bindings: Bindings) -> None:
        parameters = {child.arg for child in ast.walk(node.args) if isinstance(child, ast.arg)}
        local_bindings = {name: value for name, value in bindings.items() if name not in parameters}
        match node.decorator_list:
            case [ast.Call(ast.Attribute(attr="parametrize"), [ast.Constant(str(names)), rows, *_]), *_]:
                for row in _unrolled(_inlined(rows, bindings)):
                    _bind(parse_expression(names), row, local_bindings)
                    self._walk(node.body, local_bindings)
            case _:
                self._walk(node.body, local_bindings)

        # A function that only returns an expression can be passed on as a lambda, which has no annotations.
        is_annotated = any(parameter.annotation for parameter in node.args.args)
        match node.body:
            case [ast.Return(ast.expr() as result)] if not is_annotated:
                _bind(ast.Name(node.name), _inlined(ast.Lambda(node.args, result), bindings), bindings)

    def _collect(self, tree: ast.AST, bindings: Bindings) -> None:
        """Keep each wanted call in `tree` that is short, and whose names can all be imported."""
        nodes = [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
        calls_by_callee = {id(node.func): node for node in nodes}
        for node in nodes:
            name = _function_name(node)
            if name not in self._wanted:
                continue
            outer = calls_by_callee.get(id(node))  # as in `f(x)(y)`
            call = _as_source(_inlined(node, bindings), _inlined(outer, bindings) if outer else None)
            text = call.text(name)
            needed = free_names(text) - {name}
            if len(text) <= MAX_CALL_CHARACTERS and needed <= self._imports.keys():
                imports = {needed_name: self._imports[needed_name] for needed_name in needed}
                self.found[name].append(FoundCall(call, imports, self._visible))


def find_calls(repository: Repository, wanted: Collection[str]) -> Mapping[str, Sequence[FoundCall]]:
    """Find the calls of each wanted name in the repository's doctests, code, tests and manuals."""
    finder = CallFinder(wanted)
    for module in repository.modules:
        imports = implicit_imports(module)
        for node in ast.walk(module.tree):
            if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
                finder.read(_doctest_statements(ast.get_docstring(node) or ""), imports, visible=True)
        finder.read(module.tree.body, imports, visible=True)
    for module in repository.outside:
        finder.read(module.tree.body, {})
    for text in repository.manuals:
        finder.read(_doctest_statements(text), {})
    return finder.found


def implicit_imports(module: Module) -> dict[str, str]:
    """Give an import statement for each name that an example in the module may use without importing it."""
    imports = {name: f"import {name}" for name in _COMMON_MODULES}
    imports |= _imports_in(module.tree.body)
    for node in module.tree.body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and not node.name.startswith("_"):
            imports[node.name] = f"from {module.name} import {node.name}"
    return imports


def parse_expression(source: str) -> ast.expr:
    """Parse one expression. Raises one of `PARSE_ERRORS` for anything else."""
    match parse(source).body:
        case [ast.Expr(value)]:
            return value
    raise SyntaxError("not an expression")


def free_names(source: str) -> set[str]:
    """Return the names in an expression that have to be imported."""
    tree = parse_expression(source)
    names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    return names - _local_names(tree) - _BUILTINS


def _doctest_statements(text: str) -> Iterator[ast.stmt]:
    with contextlib.suppress(ValueError):
        for example in doctest.DocTestParser().get_examples(text):
            with contextlib.suppress(*PARSE_ERRORS):
                yield from parse(example.source).body


def _imports_in(statements: Iterable[ast.stmt]) -> dict[str, str]:
    """Map each public name that is imported absolutely to a statement that imports it alone."""
    imports = {}
    for node in statements:
        if isinstance(node, ast.Import) or (isinstance(node, ast.ImportFrom) and not node.level):
            for alias in node.names:
                if not alias.name.startswith(("_", "*")):
                    name = alias.asname or alias.name.partition(".")[0]
                    imports[name] = ast.unparse(replace_fields(node, names=[alias]))
    return imports


def _function_name(call: ast.Call) -> str:
    match call.func:
        case ast.Name(id=name) | ast.Attribute(attr=name):
            return name
    return ""


def _local_names(tree: ast.AST) -> set[str]:
    """Return the names that `tree` binds itself, as a lambda or a comprehension does."""
    nodes = list(ast.walk(tree))
    stored = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    return stored | {node.arg for node in nodes if isinstance(node, ast.arg)}


def _inlined(tree: Any, bindings: Bindings) -> Any:
    """Return a copy of `tree` with the values of its variables written in."""
    local_names = _local_names(tree)

    def inline(node: Any) -> Any:
        if isinstance(node, list):
            return [*map(inline, node)]
        if isinstance(node, ast.Name):
            return node if node.id in local_names else bindings.get(node.id, node)
        if isinstance(node, ast.AST):
            return replace_fields(node, **{name: inline(value) for name, value in ast.iter_fields(node)})
        return node

    return inline(tree)


def _bind(target: ast.expr, value: ast.expr | None, bindings: Bindings) -> None:
    """Record an assignment. A value that is unknown or too long makes the variable unknown."""
    if isinstance(target, ast.Name):
        bindings.pop(target.id, None)
        if value is not None and len(ast.unparse(value)) <= MAX_CALL_CHARACTERS:
            bindings[target.id] = value
    elif isinstance(target, ast.Tuple | ast.List):
        values = getattr(value, "elts", ())
        if len(values) != len(target.elts):
            values = [None] * len(target.elts)
        for inner_target, inner_value in zip(target.elts, values, strict=True):
            _bind(inner_target, inner_value, bindings)


def _unrolled(rows: ast.expr) -> Sequence[ast.expr | None]:
    """Return the first items of a literal. A loop over anything else runs once, with an unknown value."""
    return rows.elts[:MAX_UNROLLED_ROWS] if isinstance(rows, ast.List | ast.Tuple) else [None]


def _as_source(node: ast.Call, outer: ast.Call | None) -> CallSource:
    # `Class(1).f(x)` has a receiver, and `module.f(x)` has none.
    receiver = getattr(node.func, "value", None)
    args = [item for argument in node.args for item in _unstarred(argument)]
    return CallSource(
        receiver=ast.unparse(receiver) if isinstance(receiver, ast.Call) else "",
        args=tuple(map(ast.unparse, args)),
        kwargs=tuple((keyword.arg, ast.unparse(keyword.value)) for keyword in node.keywords if keyword.arg),
        chained=f"({_as_source(outer, None).arguments})" if outer else "",
    )


def _unstarred(argument: ast.expr) -> Sequence[ast.expr]:
    """Expand `*[1, 2]` into its items. Any other argument stays as it is."""
    if isinstance(argument, ast.Starred):
        return getattr(argument.value, "elts", [argument])
    return [argument]
