"""Whether a value in a tool's failing expression came from the model's arguments.

Parsing, slicing and arithmetic keep a value the model's. A look-up in the tool's own data does not: what
`self.rooms[ticket]` gives is the tool's, whoever chose the ticket.
"""

import ast
import functools
import itertools
import linecache
import re
import sys
from collections.abc import Iterator, Mapping
from types import ModuleType, TracebackType
from typing import Any

from pydantic import BaseModel

_MAX_PARTS = 1_000  # of a value that are looked at
_AFFIX = 12  # characters that a key may add to an argument, as in "user:NAME"
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)

_NodesByEnd = dict[tuple[int | None, int | None], list[tuple[ast.expr | ast.stmt, ast.AST | None]]]


class Arguments:
    def __init__(self, given: Mapping[str, Any]) -> None:
        self.given = given
        parts = itertools.islice(_parts(list(given.values())), _MAX_PARTS)
        self._words = [_words(part) for part in parts if isinstance(part, str | int | float)]

    def holds(self, value: Any) -> bool:
        """Whether `value` is an argument or some of its words, but for case and punctuation."""
        if isinstance(value, tuple | list):
            return any(self.holds(part) for part in value[:_MAX_PARTS] if not isinstance(part, tuple | list))
        if not isinstance(value, str | int | float) or not (words := _words(value)).strip():
            return False
        return any(words in own or _is_key_for(words, own) for own in self._words)


def _parts(value: Any) -> Iterator[Any]:
    if isinstance(value, BaseModel):
        value = [inner for _, inner in value]
    if isinstance(value, Mapping):
        value = [*value, *value.values()]
    if isinstance(value, list | tuple | set):
        for inner in value:
            yield from _parts(inner)
    else:
        yield value


def _words(value: str | int | float) -> str:
    """Between spaces, so that `in` matches whole words."""
    if isinstance(value, int) and value.bit_length() > 1000:  # which `str` may refuse
        return ""
    return " ".join(["", *re.findall(r"[^\W_]+", str(value)[:10_000].casefold()), ""])


def _is_key_for(words: str, argument: str) -> bool:
    is_joined = words.replace(" ", "") == argument.replace(" ", "")
    has_affix = len(argument.strip()) > 2 and argument in words and len(words) <= len(argument) + _AFFIX
    return is_joined or has_affix


class Site:
    """A frame of the tool's code, and the expression that it was evaluating. `node` needs the source."""

    def __init__(self, entry: TracebackType, arguments: Arguments, caller: "Site | None") -> None:
        self._frame = entry.tb_frame
        self._arguments = arguments
        self.node, self._function = _located(entry)
        self._parameters = self._parameters_from(caller)  # those that hold something of the model's

    @property
    def callee(self) -> str:
        return _name_of(self.node.func) if isinstance(self.node, ast.Call) else ""

    def is_the_models(self, node: ast.AST, *, or_picked_by_it: bool = False) -> bool:
        """With `or_picked_by_it`, also the items of the tool's own that passed a test on an argument."""
        followed = set[str]()

        def visit(node: ast.AST) -> bool:
            if isinstance(node, ast.Name):
                return visit_name(node.id)
            if isinstance(node, ast.Subscript):
                return visit(node.value)
            if isinstance(node, ast.Call) and not self._only_converts(node.func):
                return visit(node.func)
            if isinstance(node, _COMPREHENSIONS):
                tests = [test for loop in node.generators for test in loop.ifs if or_picked_by_it]
                return any(map(visit, [*(loop.iter for loop in node.generators), *tests]))
            return any(map(visit, ast.iter_child_nodes(node)))

        def visit_name(name: str) -> bool:
            if name in followed:  # as in `text = text.strip()`
                return name in self._parameters
            followed.add(name)
            if self._arguments.holds(self._frame.f_locals.get(name)):
                return True
            sources = list(_assigned_to(name, self._function))
            return any(map(visit, sources)) if sources else name in self._parameters

        return visit(node)

    def _only_converts(self, function: ast.expr) -> bool:
        """True of the standard library's functions, and of a function that calls itself, as a parser does."""
        if _name_of(function) == self._frame.f_code.co_name and isinstance(function, ast.Name):
            return True
        root = function
        while isinstance(root, ast.Attribute):
            root = root.value
        if not isinstance(root, ast.Name):
            return isinstance(root, ast.Constant)
        if root.id in self._frame.f_locals:
            return False
        value = self._frame.f_globals.get(root.id, self._frame.f_builtins.get(root.id))
        if isinstance(value, re.Pattern):
            return True
        if isinstance(value, ModuleType):
            module = value.__name__
        else:
            module = getattr(value, "__module__", "") if callable(value) else ""
        return str(module).partition(".")[0] in sys.stdlib_module_names

    def _parameters_from(self, caller: "Site | None") -> set[str]:
        code = self._frame.f_code
        if caller and code.co_name.startswith("<"):  # a comprehension or a lambda within it
            return caller._parameters
        if caller and isinstance(call := caller.node, ast.Call) and caller.callee == code.co_name:
            names = [name for name in code.co_varnames[: code.co_argcount] if name not in ("self", "cls")]
            passed = [*zip(names, call.args, strict=False), *((one.arg, one.value) for one in call.keywords)]
            return {name for name, value in passed if name and caller.is_the_models(value)}
        # The tool itself, perhaps behind a decorator.
        names = list(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
        is_the_tool = caller is None or not caller._parameters
        return self._arguments.given.keys() & names if is_the_tool else set()


def _name_of(function: ast.expr) -> str:
    return function.attr if isinstance(function, ast.Attribute) else getattr(function, "id", "")


def _assigned_to(name: str, function: ast.AST | None) -> Iterator[ast.AST]:
    for node in ast.walk(function) if function else ():
        if isinstance(node, ast.Assign):
            targets, source = node.targets, node.value
        elif isinstance(node, ast.AnnAssign | ast.NamedExpr) and node.value:
            targets, source = [node.target], node.value
        elif isinstance(node, ast.For | ast.AsyncFor | ast.comprehension):
            targets, source = [node.target], node.iter
        else:
            continue
        stored = (one for target in targets for one in ast.walk(target) if isinstance(one, ast.Name))
        if any(one.id == name and isinstance(one.ctx, ast.Store) for one in stored):
            yield source


def _located(entry: TracebackType) -> tuple[ast.AST | None, ast.AST | None]:
    """The expression that raised, and the function around it."""
    code = entry.tb_frame.f_code
    position = next(itertools.islice(code.co_positions(), entry.tb_lasti // 2, None))
    line, last_line, column, last_column = position
    source = "".join(linecache.getlines(code.co_filename, entry.tb_frame.f_globals))
    ending_there = _by_end(source).get((last_line, last_column), [])
    # A method's call that spans lines is placed at the method's name, so its start may match no node.
    exact = [pair for pair in ending_there if (pair[0].lineno, pair[0].col_offset) == (line, column)]
    calls = [pair for pair in ending_there if isinstance(pair[0], ast.Call)]
    if not (found := exact or calls):
        return None, None
    node, function = found[-1]
    return node.value if isinstance(node, ast.Await) else node, function


@functools.lru_cache(maxsize=16)
def _by_end(source: str) -> _NodesByEnd:
    """Each node with its function, outer nodes first."""
    nodes: _NodesByEnd = {}
    try:
        pending: list[tuple[ast.AST, ast.AST | None]] = [(ast.parse(source), None)]
    except (SyntaxError, ValueError, RecursionError):  # the file has been edited since
        return nodes
    while pending:
        node, function = pending.pop()
        if isinstance(node, ast.expr | ast.stmt):
            nodes.setdefault((node.end_lineno, node.end_col_offset), []).append((node, function))
        is_scope = isinstance(node, _FUNCTIONS) or (isinstance(node, ast.Lambda) and function is None)
        inner = node if is_scope else function
        pending += [(child, inner) for child in ast.iter_child_nodes(node)]
    return nodes
