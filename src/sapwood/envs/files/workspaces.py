"""Terminal tasks that start from one shared set of files, each with a few lines changed."""

import functools
import hashlib
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import ConfigDict

from sapwood.core.digest import digest
from sapwood.core.errors import InputError
from sapwood.core.task import Split
from sapwood.core.versioned import parse_versioned
from sapwood.envs.files.rows import bad_file, read_text

SHARED = "__shared__"  # the folder of the shared files, beside those of the tasks
MANIFEST = "task.json"
_IGNORED = re.compile(r"(^|/)(\.|__pycache__/)")


@dataclass(frozen=True, order=True)
class LineEdit:
    """An edit in which `text` takes the place of the lines from `start` up to `end`, counted from 0."""

    path: str
    start: int
    end: int
    text: str


@dataclass(frozen=True)
class TaskManifest:
    """A task's task.json."""

    __pydantic_config__ = ConfigDict(extra="forbid")

    format: Literal[1]
    split: Split = "train"
    shared: str | None = None  # the digest of the shared files, if the task starts from them
    edits: tuple[LineEdit, ...] = ()
    sealed: bool = False  # no installed packages are in sight, and jobs end before the checks come


def read_manifest(path: Path) -> TaskManifest:
    try:
        return parse_versioned(TaskManifest, read_text(path), path, known=1, part="tasks")
    except ValueError:
        raise bad_file(path, "it is not a task.json of format 1. Fix it.") from None


def apply_edits(files: Mapping[str, bytes], edits: Iterable[LineEdit]) -> dict[str, bytes]:
    """A copy of the files with the edits made."""
    result = dict(files)
    for edit in sorted(edits, reverse=True):  # from the end, so that the earlier lines keep their numbers
        lines = result.get(edit.path, b"").splitlines(keepends=True)
        lines[edit.start : edit.end] = [edit.text.encode()]
        result[edit.path] = b"".join(lines)
    return result


def read_files(folder: Path, max_bytes: int) -> dict[str, bytes]:
    """Every file under a folder, by its relative path. Links are left out."""
    paths = [path for path in sorted(folder.rglob("*")) if path.is_file() and not path.is_symlink()]
    if sum(path.stat().st_size for path in paths) > max_bytes:
        raise InputError(f"The files of {folder} do not fit the sandbox. Raise env.sandbox.disk_mb.", "tasks")
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def files_digest(files: Mapping[str, bytes]) -> str:
    return digest({name: hashlib.sha256(data).hexdigest() for name, data in files.items()})


@functools.lru_cache(maxsize=4)
def shared_files(folder: Path, expected: str, max_bytes: int) -> Mapping[str, bytes]:
    """The shared files, which must have the `expected` digest.

    Edits go by line, so in other files than they were made for they could leave an answer standing.
    """
    # Running the code leaves bytecode there, which holds what the edits take out.
    files = {name: data for name, data in read_files(folder, max_bytes).items() if not _IGNORED.search(name)}
    if files_digest(files) != expected:
        raise bad_file(
            folder, "it is missing, or has changed since the tasks were made. Put it back as it was."
        )
    return files
