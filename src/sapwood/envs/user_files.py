"""Finds the files that a user's code is made of, without running it."""

import ast
import functools
import os
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from sapwood.core.user_code import is_user_file

MAX_FILES = 500  # of one environment
MAX_SOURCE_BYTES = 1_000_000
_LOG_SUFFIXES = (".log", ".out", ".lock")
_WRITERS = ("write_text", "write_bytes", "touch")
_WRITING_MODES = ("w", "a", "wb", "ab", "wt", "at", "w+", "a+")


def user_files(roots: Iterable[Path]) -> set[Path]:
    """These files, the modules that they import and the files that they read, but nothing installed."""
    found: set[Path] = set()
    pending = list(roots)
    while pending and len(found) < MAX_FILES:
        path = pending.pop().resolve()
        if path in found or not _is_readable(path) or not is_user_file(str(path)):
            continue
        found.add(path)
        if path.suffix == ".py" and path.stat().st_size <= MAX_SOURCE_BYTES:
            pending += _files_used_by(path)
    return found


def files_named_in(value: Any) -> Iterator[Path]:
    """The files that the texts within an environment's options name."""
    if isinstance(value, str):
        yield from _files_named(value, Path.cwd())
    elif isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from files_named_in(inner)


def syntax_nodes(file: Path) -> Sequence[ast.AST]:
    """Every node of a Python file. One that does not parse has none: importing it will say why."""
    return _parse(file.read_bytes())


@functools.lru_cache(maxsize=32)  # by content, so a file that was edited is parsed again
def _parse(source: bytes) -> Sequence[ast.AST]:
    try:
        with warnings.catch_warnings(action="ignore"):  # of escapes in its regular expressions
            return tuple(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError):
        return ()


def _files_used_by(path: Path) -> Iterator[Path]:
    search_path = [path.parent, *map(Path, sys.path)]
    nodes = syntax_nodes(path)
    outputs = _names_written(nodes)
    for node in nodes:
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _module_files(alias.name, search_path)
        elif isinstance(node, ast.ImportFrom):
            # A relative import has one folder to look in. As a slice, too many dots give none and no error.
            folders = list(path.parents[node.level - 1 : node.level]) if node.level else search_path
            for alias in node.names:
                yield from _module_files(f"{node.module or ''}.{alias.name}".lstrip("."), folders)
        else:
            parts = _path_parts(node)
            if parts and parts[-1] not in outputs and not parts[-1].endswith(_LOG_SUFFIXES):
                candidates = [folder.joinpath(*parts) for folder in (path.parent, Path.cwd())]
                yield from filter(_is_readable, candidates)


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
    """The names of files that the code plainly writes to. They are its output, and differ at each run."""
    assigned = {}
    path_nodes: list[ast.AST] = []
    for node in nodes:
        if isinstance(node, ast.Assign):
            assigned.update({ast.unparse(target): node.value for target in node.targets})
        elif isinstance(node, ast.Call) and _writes(node):
            path_nodes += _path_nodes(node)
    # A variable is followed one step, to the expression that it was given.
    for node in list(path_nodes):
        if isinstance(node, ast.Name | ast.Attribute) and ast.unparse(node) in assigned:
            path_nodes += ast.walk(assigned[ast.unparse(node)])
    constants = [node.value for node in path_nodes if isinstance(node, ast.Constant)]
    return {constant for constant in constants if isinstance(constant, str)}


def _writes(call: ast.Call) -> bool:
    name = ast.unparse(call.func).rpartition(".")[2]
    arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
    modes = [argument.value for argument in arguments if isinstance(argument, ast.Constant)]
    return name in _WRITERS or (name == "open" and any(mode in _WRITING_MODES for mode in modes))


def _path_nodes(call: ast.Call) -> list[ast.AST]:
    """The nodes that say which file a call writes: a method's object, or else the first argument."""
    if isinstance(call.func, ast.Attribute):
        return list(ast.walk(call.func.value))
    return list(ast.walk(call.args[0])) if call.args else []


def _files_named(text: str, folder: Path) -> Iterator[Path]:
    """The files that a text names as a path, as `file.py:name`, or as `package.module:name`."""
    module = text.rpartition(":")[0]
    yield from filter(_is_readable, [folder / text, folder / module])
    if all(part.isidentifier() for part in module.split(".")):
        yield from _module_files(module, map(Path, sys.path))


def _module_files(name: str, folders: Iterable[Path]) -> list[Path]:
    """The files of a module and of its packages. As for `import`, the first folder that has any counts."""
    for path in folders:
        files: list[Path] = []
        for part in name.split("."):
            path /= part
            files += filter(_is_readable, [path.with_name(f"{part}.py"), path / "__init__.py"])
        if files:
            return files
    return []


def _is_readable(path: Path) -> bool:
    try:
        return path.is_file() and os.access(path, os.R_OK)
    except OSError:  # any text may be taken for a path here
        return False
