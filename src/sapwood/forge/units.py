"""What a task takes out: the body of a public function or method, and the helpers that only it uses."""

import ast
import functools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from sapwood.envs.files.workspaces import LineEdit
from sapwood.forge.report import Unfit
from sapwood.forge.repository import Module, Repository

MIN_NODES = 12
MAX_CHARACTERS = 12_000
MAX_CONSTANT = 16
_NOT_CALLED = re.compile(r"property|setter|deleter|overload|abstract|contextmanager")


@dataclass(frozen=True, eq=False)
class Unit:
    module: Module
    owner: str  # its class, if it is a method
    node: ast.FunctionDef
    helpers: Sequence[ast.FunctionDef]

    @property
    def name(self) -> str:
        return self.node.name

    @property
    def qualname(self) -> str:
        return f"{self.owner}.{self.name}".lstrip(".")

    @property
    def id(self) -> str:
        return f"{self.module.name}.{self.qualname}"

    @property
    def key(self) -> str:
        """As the sandbox names a function that ran."""
        return f"{self.module.path}:{self.qualname}"

    @property
    def definitions(self) -> list[ast.FunctionDef]:
        return [self.node, *self.helpers]

    @property
    def docstring(self) -> str:
        return ast.get_docstring(self.node) or ""

    @property
    def decorators(self) -> set[str]:
        return set(map(ast.unparse, self.node.decorator_list))

    @property
    def needs_instance(self) -> bool:
        return bool(self.owner) and not self.decorators & {"staticmethod", "classmethod"}

    @functools.cached_property
    def positional(self) -> list[ast.arg]:
        given = [*self.node.args.posonlyargs, *self.node.args.args]
        return given[1:] if self.owner and "staticmethod" not in self.decorators else given

    @functools.cached_property
    def defaults(self) -> dict[str, ast.expr]:
        arguments = self.node.args
        pairs = [*zip(self.positional[::-1], arguments.defaults[::-1], strict=False)]
        named = zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)
        return {parameter.arg: default for parameter, default in [*pairs, *named] if default}

    @functools.cached_property
    def stub(self) -> list[LineEdit]:
        """Comments go with the code that they explain."""
        path = self.module.path
        lines = self.module.lines
        first = body_of(self.node)[0]
        start = self.node.body[0].end_lineno if first is not self.node.body[0] else None
        indent = lines[first.lineno - 1][: first.col_offset]
        start = start or _above(lines, first_line(first) - 1, r"\s*(#|$)")
        edits = [LineEdit(path, start, _end(lines, self.node), f"{indent}raise NotImplementedError\n")]
        edits += [
            LineEdit(path, _above(lines, first_line(h) - 1, "#"), _end(lines, h), "") for h in self.helpers
        ]
        return sorted(edits)

    def removed_by(self, edit: LineEdit) -> str:
        return "".join(self.module.lines[edit.start : edit.end])

    @property
    def answer(self) -> str:
        return "".join(map(self.removed_by, self.stub))

    @property
    def source(self) -> str:
        return "\n".join("".join(self.module.lines[d.lineno - 1 : d.end_lineno]) for d in self.definitions)

    @property
    def code(self) -> Iterator[ast.AST]:
        return (
            node for one in self.definitions for statement in body_of(one) for node in ast.walk(statement)
        )

    @functools.cached_property
    def constants(self) -> list[object]:
        """The short ones in its code, without the wording of errors."""
        wording = {inner for node in self.code if isinstance(node, ast.Raise) for inner in ast.walk(node)}
        values = [node.value for node in self.code if isinstance(node, ast.Constant) and node not in wording]
        return [value for value in values if len(ascii(value)) <= MAX_CONSTANT]

    def check_size(self) -> None:
        body = body_of(self.node)
        nodes = sum(isinstance(node, ast.stmt | ast.expr) for node in self.code)
        if (
            not body
            or nodes < MIN_NODES
            or self.module.lines[body[0].lineno - 1][: body[0].col_offset].strip()
        ):
            raise Unfit("size", "there is too little to write")
        if len(self.source) > MAX_CHARACTERS:
            raise Unfit("size", f"it has over {MAX_CHARACTERS:,} characters")


def find_units(repository: Repository) -> list[Unit]:
    mentions = Counter(name for module in repository.modules for name in _mentions(module.tree))
    units: dict[str, Unit] = {}  # by an id that differs on any file system; a later definition replaces
    for module in repository.modules:
        private = {n.name: n for n in module.tree.body if isinstance(n, ast.FunctionDef) and n.name[0] == "_"}
        for owner, node in _public_definitions(module.tree):
            unit = Unit(module, owner, node, _helpers(node, private, mentions))
            units[unit.id.casefold()] = unit
    return list(units.values())


def body_of(node: ast.FunctionDef) -> list[ast.stmt]:
    return node.body[ast.get_docstring(node, clean=False) is not None :]


def first_line(node: ast.stmt) -> int:
    return min(one.lineno for one in [node, *getattr(node, "decorator_list", ())])


def _public_definitions(tree: ast.Module) -> Iterator[tuple[str, ast.FunctionDef]]:
    classes = [(node.name, node.body) for node in tree.body if isinstance(node, ast.ClassDef)]
    for owner, body in [("", tree.body), *classes]:
        for node in body:
            if isinstance(node, ast.FunctionDef) and "_" not in (owner[:1], node.name[0]) and _is_plain(node):
                yield owner, node


def _is_plain(node: ast.FunctionDef) -> bool:
    return not any(_NOT_CALLED.search(ast.unparse(one)) for one in node.decorator_list)


def _helpers(
    node: ast.FunctionDef, private: dict[str, ast.FunctionDef], mentions: Counter[str]
) -> list[ast.FunctionDef]:
    """Those that nothing else names. What the signature names has to stay."""
    helpers = []
    inside = Counter(name for statement in node.body for name in _mentions(statement))
    while fresh := [
        one
        for name, one in private.items()
        if name in inside
        and one not in helpers
        and not one.decorator_list
        and inside[name] + Counter(_mentions(one))[name] == mentions[name]
    ]:
        helpers += fresh
        inside.update(name for one in fresh for name in _mentions(one))
    return helpers


def _mentions(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        match node:
            case ast.Name(id=name) | ast.Attribute(attr=name) | ast.alias(name=name):
                yield name
            case ast.Constant(value=str(name)):
                yield name


def _above(lines: Sequence[str], start: int, pattern: str) -> int:
    while start and re.match(pattern, lines[start - 1]):
        start -= 1
    return start


def _end(lines: Sequence[str], node: ast.FunctionDef) -> int:
    end = node.end_lineno or node.lineno
    for number in range(end, len(lines)):
        indent, mark, _ = lines[number].partition("#")
        if indent.strip() or (mark and len(indent) <= node.col_offset):
            break
        end = number + 1 if mark else end
    return end
