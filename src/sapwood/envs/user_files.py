"""The files that a user's code is made of, found without running it."""

import ast
import os
import sys
import sysconfig
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

MAX_FILES = 500  # of one environment
MAX_SOURCE_BYTES = 1_000_000
_OF_LOGS = (".log", ".out", ".lock")
_WRITERS = ("write_text", "write_bytes", "touch")
_WRITING_MODES = ("w", "a", "wb", "ab", "wt", "at", "w+", "a+")
_INSTALLED = [Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")]
_NOT_THE_USERS = [Path(__file__).parents[1], *_INSTALLED]


def user_files(roots: Iterable[Path]) -> set[Path]:
    """These, the modules that they import, and the files that they read. Nothing that is installed."""
    found: set[Path] = set()
    pending = list(roots)
    while pending and len(found) < MAX_FILES:
        path = pending.pop().resolve()
        if path in found or not _is_readable(path) or any(map(path.is_relative_to, _NOT_THE_USERS)):
            continue
        found.add(path)
        if path.suffix == ".py" and path.stat().st_size <= MAX_SOURCE_BYTES:
            pending += _files_used_by(path)
    return found


def _files_used_by(path: Path) -> Iterator[Path]:
    folders = [path.parent, *map(Path, sys.path)]
    nodes = syntax_of(path)
    written = _names_written(nodes)
    for node in nodes:
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _module_files(alias.name, folders)
        elif isinstance(node, ast.ImportFrom):
            homes = list(path.parents[node.level - 1 : node.level]) if node.level else folders
            for alias in node.names:
                yield from _module_files(f"{node.module or ''}.{alias.name}".lstrip("."), homes)
        elif parts := _path_parts(node):
            if parts[-1] in written or parts[-1].endswith(_OF_LOGS):
                continue
            for folder in (path.parent, Path.cwd()):
                yield from filter(_is_readable, [folder.joinpath(*parts)])


def _path_parts(node: ast.AST) -> list[str]:
    """The literals of what may be a path: one string, `folder / "data" / "key.json"`, or a call of `join`."""
    if isinstance(node, ast.Constant):
        return [node.value] if isinstance(node.value, str) else []
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div):
        return _path_parts(node.left) + _path_parts(node.right)
    if isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("path.join", "joinpath", "Path")):
        return [part for argument in node.args for part in _path_parts(argument)]
    return []


def _names_written(nodes: Sequence[ast.AST]) -> set[str]:
    """Of the files that the code plainly writes to. They are its output, and differ at each run."""
    assigned = {
        ast.unparse(target): node.value
        for node in nodes
        if isinstance(node, ast.Assign)
        for target in node.targets
    }
    parts = [
        part for node in nodes if isinstance(node, ast.Call) and _writes(node) for part in _file_of(node)
    ]
    for part in list(parts):
        if isinstance(part, ast.Name | ast.Attribute) and (value := assigned.get(ast.unparse(part))):
            parts += ast.walk(value)
    return {part.value for part in parts if isinstance(part, ast.Constant) and isinstance(part.value, str)}


def _writes(call: ast.Call) -> bool:
    name = ast.unparse(call.func).rpartition(".")[2]
    arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
    modes = [argument.value for argument in arguments if isinstance(argument, ast.Constant)]
    return name in _WRITERS or (name == "open" and any(mode in _WRITING_MODES for mode in modes))


def _file_of(call: ast.Call) -> Iterator[ast.AST]:
    """The nodes that say which file: a method's object, or else the first argument."""
    for expression in [call.func.value] if isinstance(call.func, ast.Attribute) else call.args[:1]:
        yield from ast.walk(expression)


def files_named_in(value: Any) -> Iterator[Path]:
    """By the texts within an environment's options."""
    if isinstance(value, str):
        yield from _files_named(value, Path.cwd())
    elif isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from files_named_in(inner)


def _files_named(text: str, folder: Path) -> Iterator[Path]:
    """As a path, as `file.py:name`, or as `package.module:name`."""
    code = text.rpartition(":")[0]
    yield from filter(_is_readable, [folder / text, folder / code])
    if all(part.isidentifier() for part in code.split(".")):
        yield from _module_files(code, map(Path, sys.path))


def _module_files(name: str, folders: Iterable[Path]) -> Iterator[Path]:
    """With those of the packages that it is in. As for `import`, the first folder that has it counts."""
    for place in folders:
        found: list[Path] = []
        for part in name.split("."):
            place /= part
            found += filter(_is_readable, [place.with_name(f"{part}.py"), place / "__init__.py"])
        if found:
            yield from found
            return


def _is_readable(path: Path) -> bool:
    try:
        return path.is_file() and os.access(path, os.R_OK)
    except OSError:  # any text may be taken for a path here
        return False


def syntax_of(file: Path) -> list[ast.AST]:
    """Every node. A file that does not parse has none: if it is ever imported, that will say why."""
    try:
        with warnings.catch_warnings(action="ignore"):  # of escapes in its regular expressions
            return list(ast.walk(ast.parse(file.read_bytes())))
    except (SyntaxError, ValueError):
        return []
