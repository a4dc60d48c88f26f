"""The files that a user's code is made of, found without running it."""

import ast
import os
import sys
import sysconfig
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

MAX_FILES = 500  # of one environment
MAX_SOURCE_BYTES = 1_000_000
_INSTALLED = [Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")]
_NOT_THE_USERS = [Path(__file__).parents[1], *_INSTALLED]


def user_files(roots: Iterable[Path]) -> set[Path]:
    """These, the modules that they import, and the files that they name. Nothing that is installed."""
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
    for node in syntax_of(path):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _module_files(alias.name, folders)
        elif isinstance(node, ast.ImportFrom):
            homes = list(path.parents[node.level - 1 : node.level]) if node.level else folders
            for alias in node.names:
                yield from _module_files(f"{node.module or ''}.{alias.name}".lstrip("."), homes)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            for folder in (path.parent, Path.cwd()):
                yield from filter(_is_readable, [folder / node.value])


def files_named(text: str, folder: Path) -> Iterator[Path]:
    """As a path, as `file.py:name`, or as `package.module:name`."""
    code = text.rpartition(":")[0]
    yield from filter(_is_readable, [folder / text, folder / code])
    if all(part.isidentifier() for part in code.split(".")):
        yield from _module_files(code, map(Path, sys.path))


def _module_files(name: str, folders: Iterable[Path]) -> Iterator[Path]:
    """With those of the packages that it is in."""
    for place in folders:
        for part in name.split("."):
            place /= part
            yield from filter(_is_readable, [place.with_name(f"{part}.py"), place / "__init__.py"])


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
