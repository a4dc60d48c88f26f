"""A run's `before` and `after` are scored by one grader, also if that changed between two attempts."""

import ast
import inspect
import logging
import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

from sapwood.core.digest import digest
from sapwood.core.task import NamedFile
from sapwood.envs.catalog import EnvSource
from sapwood.recipes.secrets import without_secrets
from sapwood.runs.folder import RunFolder
from sapwood.train.venue import Venue

log = logging.getLogger(__name__)

MAX_FILES = 500  # of one environment
MAX_SOURCE_BYTES = 1_000_000
_NOT_THE_USERS = (Path(__file__).parents[1], *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))
_PLACES_OF_TASKS = {"tasks", "test_tasks", "splits"}


def forget_other_graders(folder: RunFolder, venue: Venue) -> None:
    """Set aside the evaluations that another grader may have scored, so that they are played again."""
    was, now = folder.grader(), grader_digest(venue)
    # Healing and evolving train several times in one command, and a file that the environment writes to
    # may differ each time. A run without a record is one of the first release.
    may_differ = not folder.is_grader_current and (was is not None or folder.holds_run)
    if may_differ and was != now and folder.set_aside_evaluations():
        log.warning("The grader may have changed, so the starting model is evaluated again with this one.")
    folder.write_grader(now)


def grader_digest(venue: Venue) -> str:
    """It errs towards a change, which costs only an evaluation."""
    return digest(version("sapwood"), [_digest_of(arena.tasks.source) for arena in venue.everywhere])


def _digest_of(source: EnvSource) -> str:
    settings = source.settings
    roots = [Path(inspect.getfile(kind)) for kind in source.kind.__mro__ if kind is not object]
    for text in _texts_in([settings.name, settings.options]):
        roots += _files_named(text, Path.cwd())
    contents = sorted(NamedFile(path).digest for path in user_files(roots))
    written = without_secrets(settings).model_dump(mode="json", exclude={"name", *_PLACES_OF_TASKS})
    return digest(source.verifier_digest(), source.code_digest(), written, contents)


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
    try:
        tree = ast.parse(path.read_bytes())
    except (SyntaxError, ValueError):
        return
    folders = [path.parent, *map(Path, sys.path)]
    for node in ast.walk(tree):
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


def _files_named(text: str, folder: Path) -> Iterator[Path]:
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


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(inner)
