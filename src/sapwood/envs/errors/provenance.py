"""Whether a value in a tool's failing expression came from the model's arguments.

Parsing, slicing and arithmetic keep a value the model's, also within a helper of the tool's. A look-up in the
tool's own data does not: what `self.rooms[ticket]` gives is the tool's, whoever chose the ticket.
"""

import ast
import builtins
import dataclasses
import functools
import inspect
import itertools
import linecache
import re
import sys
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType, ModuleType, TracebackType
from typing import Any

from pydantic import BaseModel

from sapwood.core.user_code import is_user_file

_MAX_PARTS = 1_000  # of a value that are looked at
_AFFIX = 12  # characters that a key may add to an argument, as in "user:NAME"
_MAX_HELPERS = 4  # that are followed within each other
_ADDERS = ("append", "extend", "add")
_PLAIN = re.compile(r"\w[\w ]{0,80}")  # text that is unlikely to break the statement that it is put in
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)

_NodesByEnd = dict[tuple[int | None, int | None], list[tuple[ast.expr | ast.stmt, ast.AST | None]]]


class Arguments:
    def __init__(self, given: Mapping[str, Any]) -> None:
        self.given = given
        parts = itertools.islice(_parts(list(given.values())), _MAX_PARTS)
        values = [part for part in parts if isinstance(part, str | int | float)]
        self._words = list(map(_words, values))
        self.are_plain = all(_PLAIN.fullmatch(value) for value in values if isinstance(value, str))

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


@dataclasses.dataclass
class Scope:
    """A function of the tool's code."""

    function: ast.AST | None
    code: CodeType
    local: Mapping[str, Any]  # of a call that has returned, only `self` is known
    outer: Mapping[str, Any]
    arguments: Arguments
    parameters: Mapping[str, bool]  # those of known origin, and whether each holds something of the model's
    depth: int = 0

    def is_the_models(self, node: ast.AST, *, or_picked_by_it: bool = False, loosely: bool = False) -> bool:
        """With `or_picked_by_it`, also the items of the tool's own that passed a test on an argument.

        `loosely` takes any call for a conversion. That is for a value that looks like an argument.
        """
        followed = set[tuple[str, bool]]()

        def visit(node: ast.AST, loosely: bool) -> bool:
            if isinstance(node, ast.Name):
                return visit_name(node.id, loosely)
            if isinstance(node, ast.Attribute) and visit_name(ast.unparse(node), loosely):
                return True
            if isinstance(node, ast.Subscript):
                return visit(node.value, loosely)
            if isinstance(node, ast.Call) and not (loosely or self.only_converts(node.func)):
                return visit(node.func, loosely) or visit_helper(node)
            if isinstance(node, ast.Dict) and not loosely:  # a row of the tool's may repeat an argument
                return bool(node.values) and all(visit(value, loosely) for value in node.values)
            parts = list(ast.iter_child_nodes(node))
            if isinstance(node, _COMPREHENSIONS):
                parts = [loop.iter for loop in node.generators]
                parts += [test for loop in node.generators for test in loop.ifs if or_picked_by_it]
            return any(visit(part, loosely) for part in parts)

        def visit_name(name: str, loosely: bool) -> bool:
            if (name, loosely) in followed:  # as in `text = text.strip()`
                return self.parameters.get(name, False)
            followed.add((name, loosely))
            # An equal value proves nothing where the source says that it came from elsewhere.
            looks_alike = self.arguments.holds(self.local.get(name))
            if sources := list(_assigned_to(name, self.function)):
                is_unchanged = looks_alike and self.parameters.get(name, False)
                found = is_unchanged or any(visit(source, loosely or looks_alike) for source in sources)
            else:
                found = self.parameters.get(name, looks_alike)
            if found:
                followed.remove((name, loosely))  # so that it counts again, as another argument of a helper
            return found

        def visit_helper(call: ast.Call) -> bool:
            if (helper := self._helper(call.func)) is None:
                return False
            passed = self.passed(call, helper.code)
            helper.parameters = {name: visit(value, False) for name, value in passed}
            results = _returned(helper.function)
            return any(helper.is_the_models(one, or_picked_by_it=or_picked_by_it) for one in results)

        return visit(node, loosely)

    def only_converts(self, function: ast.expr) -> bool:
        """True of the standard library's functions, of a record's class, and of a parser's call of itself."""
        if _name_of(function) == self.code.co_name and isinstance(function, ast.Name):
            return True
        root = function
        while isinstance(root, ast.Attribute):
            root = root.value
        if not isinstance(root, ast.Name):
            return isinstance(root, ast.Constant)
        if root.id in self.local or root.id in self.code.co_varnames:
            return False
        value = self.outer.get(root.id, vars(builtins).get(root.id))
        if isinstance(value, re.Pattern | str):
            return True
        if root is function and isinstance(value, type) and _is_a_record(value):
            return True
        if isinstance(value, ModuleType):
            module = value.__name__
        else:
            module = getattr(value, "__module__", "") if callable(value) else ""
        return str(module).partition(".")[0] in sys.stdlib_module_names

    def passed(self, call: ast.Call, code: CodeType) -> list[tuple[str, ast.expr]]:
        """Each parameter of `code` with what the call gives it."""
        names = code.co_varnames[: code.co_argcount]
        if names[:1] in (("self",), ("cls",)) or self._is_bound(call.func):
            names = names[1:]
        values = list(call.args)
        if values and isinstance(values[-1], ast.Starred):
            values += [values[-1]] * len(names)
        named = [(keyword.arg, keyword.value) for keyword in call.keywords if keyword.arg]
        return [*zip(names, values, strict=False), *named]

    def _is_bound(self, function: ast.expr) -> bool:
        if not isinstance(function, ast.Attribute):
            return False
        kind = type(self._value_of(function.value))
        return isinstance(inspect.getattr_static(kind, function.attr, None), FunctionType)

    def _helper(self, function: ast.expr) -> "Scope | None":
        """The user's own function that this names, if its source is at hand."""
        found = self._value_of(function)
        found = found.__func__ if isinstance(found, staticmethod | classmethod) else found
        found = inspect.getattr_static(found, "__wrapped__", found)
        if not isinstance(found, FunctionType) or self.depth == _MAX_HELPERS:
            return None
        code = found.__code__
        is_theirs = code.co_filename == self.code.co_filename or is_user_file(code.co_filename)
        if not is_theirs or (node := _definition(found)) is None:
            return None
        owner = self._value_of(function.value) if isinstance(function, ast.Attribute) else None
        local = dict.fromkeys(code.co_varnames[:1], owner) if self._is_bound(function) else {"cls": owner}
        return Scope(node, code, local, found.__globals__, self.arguments, {}, self.depth + 1)

    def _value_of(self, node: ast.expr) -> Any:
        """Without running any of the user's code, such as a property."""
        if isinstance(node, ast.Attribute):
            return inspect.getattr_static(self._value_of(node.value), node.attr, None)
        return self.local.get(node.id, self.outer.get(node.id)) if isinstance(node, ast.Name) else None


class Site(Scope):
    """A frame of the tool's code, and the expression that it was evaluating. `node` needs the source."""

    def __init__(self, entry: TracebackType, arguments: Arguments, caller: "Site | None") -> None:
        frame = entry.tb_frame
        self.node, function = _located(entry)
        super().__init__(function, frame.f_code, frame.f_locals, frame.f_globals, arguments, {})
        self.parameters = self._parameters_from(caller)

    @property
    def callee(self) -> str:
        return _name_of(self.node.func) if isinstance(self.node, ast.Call) else ""

    def _parameters_from(self, caller: "Site | None") -> Mapping[str, bool]:
        code = self.code
        if caller and code.co_name.startswith("<"):  # a comprehension or a lambda within it
            return caller.parameters
        if caller and isinstance(call := caller.node, ast.Call) and caller.callee == code.co_name:
            return {
                name: caller.is_the_models(value, loosely=self.arguments.holds(self.local.get(name)))
                for name, value in caller.passed(call, code)
            }
        if caller and any(caller.parameters.values()):
            return {}
        # The tool itself, perhaps behind a decorator.
        names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        return dict.fromkeys(self.arguments.given.keys() & names, True)


def _is_a_record(kind: type) -> bool:
    return dataclasses.is_dataclass(kind) or issubclass(kind, tuple | BaseModel)


def _returned(function: ast.AST | None) -> list[ast.expr]:
    if isinstance(function, ast.Lambda):
        return [function.body]
    nodes = ast.walk(function) if function else ()
    return [node.value for node in nodes if isinstance(node, ast.Return | ast.Yield) and node.value]


def _definition(function: FunctionType) -> ast.AST | None:
    code = function.__code__
    source = "".join(linecache.getlines(code.co_filename, function.__globals__))
    for node, _ in itertools.chain.from_iterable(_by_end(source).values()):
        if isinstance(node, (*_FUNCTIONS, ast.Lambda)) and getattr(node, "name", "<lambda>") == code.co_name:
            start = min(one.lineno for one in [node, *getattr(node, "decorator_list", ())])
            if start == code.co_firstlineno:
                return node
    return None


def _name_of(function: ast.expr) -> str:
    return function.attr if isinstance(function, ast.Attribute) else getattr(function, "id", "")


def _assigned_to(name: str, function: ast.AST | None) -> Iterator[ast.AST]:
    """`name` may be an attribute, as in `self.square`."""
    source: ast.AST
    for node in ast.walk(function) if function else ():
        if isinstance(node, ast.Assign):
            targets, source = node.targets, node.value
        elif isinstance(node, ast.AnnAssign | ast.NamedExpr) and node.value:
            targets, source = [node.target], node.value
        elif isinstance(node, ast.For | ast.AsyncFor | ast.comprehension):
            targets, source = [node.target], node.iter
        elif isinstance(node, ast.AugAssign):
            targets, source = [node.target], node  # which keeps what it had
        elif isinstance(node, ast.Call) and _adds_to(name, node):
            yield node.func
            yield from node.args
            continue
        else:
            continue
        parts = (one for target in targets for one in ast.walk(target))
        stored = (one for one in parts if isinstance(getattr(one, "ctx", None), ast.Store))
        if name in map(ast.unparse, stored):
            yield source


def _adds_to(name: str, call: ast.Call) -> bool:
    owner = call.func.value if isinstance(call.func, ast.Attribute) else None
    return _name_of(call.func) in _ADDERS and isinstance(owner, ast.Name) and owner.id == name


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
