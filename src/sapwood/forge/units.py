"""What a task takes out: the body of a public function or method, and the helpers that only it uses."""

import ast
import functools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from sapwood.envs.files.workspaces import LineEdit
from sapwood.forge.report import UnitRejected
from sapwood.forge.repository import Module, Repository

MIN_NODES = 12  # statements and expressions
MAX_CHARACTERS = 12_000
MAX_CONSTANT_LENGTH = 16
# Decorators under which a function is not used by a plain call.
_NOT_CALLED = re.compile(r"property|setter|deleter|overload|abstract|contextmanager")


@dataclass(frozen=True, eq=False)
class Unit:
    """The unit under test: a public function or method, with the private functions that only it uses."""

    module: Module
    owner: str  # the name of its class, or "" if it is no method
    node: ast.FunctionDef
    helpers: Sequence[ast.FunctionDef]

    @property
    def name(self) -> str:
        return self.node.name

    @property
    def qualname(self) -> str:
        return f"{self.owner}.{self.name}" if self.owner else self.name

    @property
    def id(self) -> str:
        """The id of its task."""
        return f"{self.module.name}.{self.qualname}"

    @property
    def key(self) -> str:
        """The name under which the sandbox reports that it ran."""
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
        """The parameters that a caller can pass by position, so without `self` or `cls`."""
        parameters = [*self.node.args.posonlyargs, *self.node.args.args]
        is_bound = self.owner and "staticmethod" not in self.decorators
        return parameters[1:] if is_bound else parameters

    @functools.cached_property
    def defaults(self) -> dict[str, ast.expr]:
        arguments = self.node.args
        # The defaults belong to the last of the positional parameters.
        positional = zip(reversed(self.positional), reversed(arguments.defaults), strict=False)
        keyword_only = zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)
        return {parameter.arg: default for parameter, default in [*positional, *keyword_only] if default}

    @functools.cached_property
    def stub(self) -> list[LineEdit]:
        """The edits that take it out of its module, with the comments that would explain the answer."""
        path = self.module.path
        lines = self.module.lines
        first_statement = body_of(self.node)[0]
        indent = lines[first_statement.lineno - 1][: first_statement.col_offset]
        edits = [
            LineEdit(path, self.body_start, _end(lines, self.node), f"{indent}raise NotImplementedError\n")
        ]
        for helper in self.helpers:
            start = _extend_upwards(lines, first_line(helper) - 1, "#")
            edits.append(LineEdit(path, start, _end(lines, helper), ""))
        return sorted(edits)

    @property
    def body_start(self) -> int:
        """The index of the first line after the signature and the docstring."""
        first_statement = body_of(self.node)[0]
        if first_statement is not self.node.body[0]:
            docstring = self.node.body[0]
            return docstring.end_lineno or docstring.lineno
        return _extend_upwards(self.module.lines, first_line(first_statement) - 1, r"\s*(#|$)")

    def removed_by(self, edit: LineEdit) -> str:
        return "".join(self.module.lines[edit.start : edit.end])

    @property
    def answer(self) -> str:
        """All the text that the stub removes."""
        return "".join(map(self.removed_by, self.stub))

    @property
    def source(self) -> str:
        lines = self.module.lines
        return "\n".join("".join(lines[node.lineno - 1 : node.end_lineno]) for node in self.definitions)

    @property
    def body_nodes(self) -> Iterator[ast.AST]:
        """Every node of the code that a solver has to write."""
        for definition in self.definitions:
            for statement in body_of(definition):
                yield from ast.walk(statement)

    @functools.cached_property
    def constants(self) -> list[object]:
        """The short constants in its code, apart from those in error messages."""
        raises = [node for node in self.body_nodes if isinstance(node, ast.Raise)]
        in_raises = {node for statement in raises for node in ast.walk(statement)}
        values = [
            node.value for node in self.body_nodes if isinstance(node, ast.Constant) and node not in in_raises
        ]
        return [value for value in values if len(ascii(value)) <= MAX_CONSTANT_LENGTH]

    def check_size(self) -> None:
        """Raise `UnitRejected` if it is too small or too large to be a task."""
        node_count = sum(isinstance(node, ast.stmt | ast.expr) for node in self.body_nodes)
        if not body_of(self.node) or node_count < MIN_NODES or self._body_starts_mid_line():
            raise UnitRejected("size", "there is too little to write")
        if len(self.source) > MAX_CHARACTERS:
            raise UnitRejected("size", f"it has over {MAX_CHARACTERS:,} characters")

    def _body_starts_mid_line(self) -> bool:
        """A stub replaces whole lines, so it cannot take the body out of `def f(): return 1`."""
        first_statement = body_of(self.node)[0]
        text_before = self.module.lines[first_statement.lineno - 1][: first_statement.col_offset]
        return bool(text_before.strip())


def find_units(repository: Repository) -> list[Unit]:
    """List every public function of the repository, and every public method of its public classes."""
    mentions = Counter(name for module in repository.modules for name in _mentions(module.tree))
    units: dict[str, Unit] = {}
    for module in repository.modules:
        functions = [node for node in module.tree.body if isinstance(node, ast.FunctionDef)]
        private = {node.name: node for node in functions if node.name.startswith("_")}
        for owner, node in _public_definitions(module.tree):
            unit = Unit(module, owner, node, _exclusive_helpers(node, private, mentions))
            # An id names a folder, and some file systems ignore case. A later definition wins, as in Python.
            units[unit.id.casefold()] = unit
    return list(units.values())


def body_of(node: ast.FunctionDef) -> list[ast.stmt]:
    """Return a function's statements without its docstring."""
    has_docstring = ast.get_docstring(node, clean=False) is not None
    return node.body[1:] if has_docstring else node.body[:]


def first_line(node: ast.stmt) -> int:
    """Return the number of a statement's first line, which may be that of a decorator."""
    return min(part.lineno for part in [node, *getattr(node, "decorator_list", ())])


def _public_definitions(tree: ast.Module) -> Iterator[tuple[str, ast.FunctionDef]]:
    classes = [(node.name, node.body) for node in tree.body if isinstance(node, ast.ClassDef)]
    for owner, body in [("", tree.body), *classes]:
        if owner.startswith("_"):
            continue
        for node in body:
            if isinstance(node, ast.FunctionDef) and not node.name.startswith("_") and _is_called(node):
                yield owner, node


def _is_called(node: ast.FunctionDef) -> bool:
    return not any(_NOT_CALLED.search(ast.unparse(decorator)) for decorator in node.decorator_list)


def _exclusive_helpers(
    node: ast.FunctionDef, private: dict[str, ast.FunctionDef], mentions: Counter[str]
) -> list[ast.FunctionDef]:
    """Find the private functions that only `node` and its other helpers mention."""
    helpers: list[ast.FunctionDef] = []
    # The signature stays in the workspace, so only mentions in the body go away with the unit.
    inside = Counter(name for statement in node.body for name in _mentions(statement))

    def is_new_helper(function: ast.FunctionDef) -> bool:
        name = function.name
        if name not in inside or function in helpers or function.decorator_list:
            return False
        recursive_mentions = Counter(_mentions(function))[name]
        return inside[name] + recursive_mentions == mentions[name]

    while new_helpers := list(filter(is_new_helper, private.values())):
        helpers.extend(new_helpers)
        inside.update(name for helper in new_helpers for name in _mentions(helper))
    return helpers


def _mentions(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        match node:
            case ast.Name(id=name) | ast.Attribute(attr=name) | ast.alias(name=name):
                yield name
            case ast.Constant(value=str(name)):  # as in `__all__` or `getattr`
                yield name


def _extend_upwards(lines: Sequence[str], start: int, pattern: str) -> int:
    """Move the index `start` up past the lines that match `pattern`."""
    while start and re.match(pattern, lines[start - 1]):
        start -= 1
    return start


def _end(lines: Sequence[str], node: ast.FunctionDef) -> int:
    """Return the index after a function's last line, which may be a comment that is indented into it."""
    end = node.end_lineno or node.lineno
    for index in range(end, len(lines)):
        before_comment, comment_mark, _ = lines[index].partition("#")
        if before_comment.strip():
            break
        if comment_mark:
            if len(before_comment) <= node.col_offset:
                break
            end = index + 1
    return end
