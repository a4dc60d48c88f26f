"""Traces whether a value in a tool's failing expression came from the model's arguments.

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
_MAX_CHARACTERS = 10_000  # of a value that are compared
_MAX_INTEGER_BITS = 1000  # `str` may refuse a larger integer
_MIN_AFFIXED = 3  # characters of an argument that a key adds to; a shorter one is found there by chance
_INSTRUCTION_BYTES = 2
_ADDERS = ("append", "extend", "add")
_PLAIN = re.compile(r"\w[\w ]{0,80}")  # text that is unlikely to break the statement that it is put in
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)

_NodesByEnd = dict[tuple[int | None, int | None], list[tuple[ast.expr | ast.stmt, ast.AST | None]]]


class ToolArguments:
    """The arguments that the model gave a tool, by parameter."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values = values
        leaves = itertools.islice(_leaves(list(values.values())), _MAX_PARTS)
        scalars = [leaf for leaf in leaves if isinstance(leaf, str | int | float)]
        self._words = list(map(_words, scalars))
        self.are_plain = all(_PLAIN.fullmatch(scalar) for scalar in scalars if isinstance(scalar, str))

    def contains(self, value: Any) -> bool:
        """Whether `value` is an argument or some of its words, but for case and punctuation."""
        if isinstance(value, tuple | list):
            parts = [part for part in value[:_MAX_PARTS] if not isinstance(part, tuple | list)]
            return any(map(self.contains, parts))
        if not isinstance(value, str | int | float):
            return False
        words = _words(value)
        if not words.strip():
            return False
        return any(words in argument or _is_key_for(words, argument) for argument in self._words)


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, BaseModel):
        value = [inner for _, inner in value]
    if isinstance(value, Mapping):
        value = [*value, *value.values()]
    if isinstance(value, list | tuple | set):
        for inner in value:
            yield from _leaves(inner)
    else:
        yield value


def _words(value: str | int | float) -> str:
    """The value's words, each between spaces, so that `in` matches whole words."""
    if isinstance(value, int) and value.bit_length() > _MAX_INTEGER_BITS:
        return ""
    words = re.findall(r"[^\W_]+", str(value)[:_MAX_CHARACTERS].casefold())
    return " ".join(["", *words, ""])


def _is_key_for(words: str, argument: str) -> bool:
    """Whether `words` may be a key that was made from the argument, by joining or by a short affix."""
    if words.replace(" ", "") == argument.replace(" ", ""):
        return True
    return (
        len(argument.strip()) >= _MIN_AFFIXED and argument in words and len(words) <= len(argument) + _AFFIX
    )


@dataclasses.dataclass
class FunctionScope:
    """A function of the tool's code, with what is known of its variables."""

    function: ast.AST | None
    code: CodeType
    local: Mapping[str, Any]  # of a call that has returned, only `self` is known
    outer: Mapping[str, Any]
    arguments: ToolArguments
    parameters: Mapping[str, bool]  # those of known origin, and whether each holds something of the model's
    depth: int = 0

    def is_from_model(self, node: ast.AST, *, or_filtered: bool = False, loosely: bool = False) -> bool:
        """Whether the expression's value derives from the model's arguments.

        With `or_filtered`, so do the items of the tool's own that passed a test on an argument. `loosely`
        takes any call for a conversion, which is for a value that looks like an argument.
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
                if or_filtered:
                    parts += [test for loop in node.generators for test in loop.ifs]
            return any(visit(part, loosely) for part in parts)

        def visit_name(name: str, loosely: bool) -> bool:
            if (name, loosely) in followed:  # as in `text = text.strip()`
                return self.parameters.get(name, False)
            followed.add((name, loosely))
            # An equal value proves nothing where the source says that it came from elsewhere.
            looks_alike = self.arguments.contains(self.local.get(name))
            sources = list(_assigned_to(name, self.function))
            if sources:
                is_unchanged = looks_alike and self.parameters.get(name, False)
                found = is_unchanged or any(visit(source, loosely or looks_alike) for source in sources)
            else:
                found = self.parameters.get(name, looks_alike)
            if found:
                followed.remove((name, loosely))  # so that it counts again, as another argument of a helper
            return found

        def visit_helper(call: ast.Call) -> bool:
            helper = self._helper(call.func)
            if helper is None:
                return False
            bound = self.bind_arguments(call, helper.code)
            helper.parameters = {name: visit(value, loosely=False) for name, value in bound}
            results = _returned(helper.function)
            return any(helper.is_from_model(result, or_filtered=or_filtered) for result in results)

        return visit(node, loosely)

    def only_converts(self, function: ast.expr) -> bool:
        """True of the standard library's functions, of a record's class, and of a parser's call of itself."""
        if _callee_name(function) == self.code.co_name and isinstance(function, ast.Name):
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
        if root is function and isinstance(value, type) and _is_record(value):
            return True
        module = ""
        if isinstance(value, ModuleType):
            module = value.__name__
        elif callable(value):
            module = getattr(value, "__module__", "")
        return str(module).partition(".")[0] in sys.stdlib_module_names

    def bind_arguments(self, call: ast.Call, code: CodeType) -> list[tuple[str, ast.expr]]:
        """Each parameter of `code` with what the call gives it."""
        names = code.co_varnames[: code.co_argcount]
        if names[:1] in (("self",), ("cls",)) or self._is_bound(call.func):
            names = names[1:]
        values = list(call.args)
        if values and isinstance(values[-1], ast.Starred):
            values += [values[-1]] * len(names)  # it may fill any of the rest
        named = [(keyword.arg, keyword.value) for keyword in call.keywords if keyword.arg]
        return [*zip(names, values, strict=False), *named]

    def _is_bound(self, function: ast.expr) -> bool:
        if not isinstance(function, ast.Attribute):
            return False
        owner_class = type(self._value_of(function.value))
        return isinstance(inspect.getattr_static(owner_class, function.attr, None), FunctionType)

    def _helper(self, function: ast.expr) -> "FunctionScope | None":
        """The user's own function that this names, if its source is at hand."""
        helper = self._value_of(function)
        if isinstance(helper, staticmethod | classmethod):
            helper = helper.__func__
        helper = inspect.getattr_static(helper, "__wrapped__", helper)
        if not isinstance(helper, FunctionType) or self.depth == _MAX_HELPERS:
            return None
        code = helper.__code__
        if code.co_filename != self.code.co_filename and not is_user_file(code.co_filename):
            return None
        definition = _definition(helper)
        if definition is None:
            return None
        owner = self._value_of(function.value) if isinstance(function, ast.Attribute) else None
        local = dict.fromkeys(code.co_varnames[:1], owner) if self._is_bound(function) else {"cls": owner}
        return FunctionScope(
            function=definition,
            code=code,
            local=local,
            outer=helper.__globals__,
            arguments=self.arguments,
            parameters={},
            depth=self.depth + 1,
        )

    def _value_of(self, node: ast.expr) -> Any:
        """The value of a name or an attribute, found without running the user's code, such as a property."""
        if isinstance(node, ast.Attribute):
            return inspect.getattr_static(self._value_of(node.value), node.attr, None)
        if isinstance(node, ast.Name):
            return self.local.get(node.id, self.outer.get(node.id))
        return None


class ErrorSite(FunctionScope):
    """A frame of the tool's code, and the expression that it was evaluating. `node` needs the source."""

    def __init__(self, entry: TracebackType, arguments: ToolArguments, caller: "ErrorSite | None") -> None:
        frame = entry.tb_frame
        self.node, function = _locate(entry)
        super().__init__(function, frame.f_code, frame.f_locals, frame.f_globals, arguments, parameters={})
        self.parameters = self._parameters_from(caller)

    @property
    def callee(self) -> str:
        """The name of the function that the expression calls, if it is a call."""
        return _callee_name(self.node.func) if isinstance(self.node, ast.Call) else ""

    def _parameters_from(self, caller: "ErrorSite | None") -> Mapping[str, bool]:
        code = self.code
        if caller and code.co_name.startswith("<"):  # a comprehension or a lambda within it
            return caller.parameters
        if caller and isinstance(caller.node, ast.Call) and caller.callee == code.co_name:
            return {
                name: caller.is_from_model(value, loosely=self.arguments.contains(self.local.get(name)))
                for name, value in caller.bind_arguments(caller.node, code)
            }
        if caller and any(caller.parameters.values()):
            return {}
        # The tool itself, perhaps behind a decorator.
        names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        return dict.fromkeys(self.arguments.values.keys() & names, True)


def _is_record(cls: type) -> bool:
    return dataclasses.is_dataclass(cls) or issubclass(cls, tuple | BaseModel)


def _returned(function: ast.AST | None) -> list[ast.expr]:
    """The expressions that a function returns or yields."""
    if isinstance(function, ast.Lambda):
        return [function.body]
    nodes = ast.walk(function) if function else ()
    return [node.value for node in nodes if isinstance(node, ast.Return | ast.Yield) and node.value]


def _definition(function: FunctionType) -> ast.AST | None:
    code = function.__code__
    source = "".join(linecache.getlines(code.co_filename, function.__globals__))
    for node, _ in itertools.chain.from_iterable(_nodes_by_end(source).values()):
        if isinstance(node, (*_FUNCTIONS, ast.Lambda)) and getattr(node, "name", "<lambda>") == code.co_name:
            # The code's first line is that of its first decorator.
            start = min(part.lineno for part in [node, *getattr(node, "decorator_list", ())])
            if start == code.co_firstlineno:
                return node
    return None


def _callee_name(function: ast.expr) -> str:
    return function.attr if isinstance(function, ast.Attribute) else getattr(function, "id", "")


def _assigned_to(name: str, function: ast.AST | None) -> Iterator[ast.AST]:
    """The expressions whose values go into `name`, which may be an attribute, as in `self.square`."""
    for node in ast.walk(function) if function else ():
        if isinstance(node, ast.Assign) and _stores(name, *node.targets):
            yield node.value
        elif isinstance(node, ast.For | ast.AsyncFor | ast.comprehension) and _stores(name, node.target):
            yield node.iter
        elif isinstance(node, ast.AnnAssign | ast.NamedExpr) and node.value and _stores(name, node.target):
            yield node.value
        elif isinstance(node, ast.AugAssign) and _stores(name, node.target):
            yield node  # the whole statement, as the variable keeps what it had
        elif isinstance(node, ast.Call) and _adds_to(name, node):
            yield node.func
            yield from node.args


def _stores(name: str, *targets: ast.expr) -> bool:
    parts = (part for target in targets for part in ast.walk(target))
    stored = (part for part in parts if isinstance(getattr(part, "ctx", None), ast.Store))
    return name in map(ast.unparse, stored)


def _adds_to(name: str, call: ast.Call) -> bool:
    owner = call.func.value if isinstance(call.func, ast.Attribute) else None
    return _callee_name(call.func) in _ADDERS and isinstance(owner, ast.Name) and owner.id == name


def _locate(entry: TracebackType) -> tuple[ast.AST | None, ast.AST | None]:
    """The expression that raised, and the function around it."""
    code = entry.tb_frame.f_code
    # `co_positions` has an entry for each instruction, and `tb_lasti` is an offset in bytes.
    position = next(itertools.islice(code.co_positions(), entry.tb_lasti // _INSTRUCTION_BYTES, None))
    line, last_line, column, last_column = position
    source = "".join(linecache.getlines(code.co_filename, entry.tb_frame.f_globals))
    ending_there = _nodes_by_end(source).get((last_line, last_column), [])
    # A method's call that spans lines is placed at the method's name, so its start may match no node.
    exact = [pair for pair in ending_there if (pair[0].lineno, pair[0].col_offset) == (line, column)]
    calls = [pair for pair in ending_there if isinstance(pair[0], ast.Call)]
    if not (exact or calls):
        return None, None
    node, function = (exact or calls)[-1]
    if isinstance(node, ast.Await):
        node = node.value
    return node, function


@functools.lru_cache(maxsize=16)
def _nodes_by_end(source: str) -> _NodesByEnd:
    """Each node with the function around it, by the position of its end, outer nodes first."""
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
