"""Finding the files of one run, by kind."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from sapwood.core.errors import InputError
from sapwood.logs.kinds import FileKind, kind_of

MAX_FILES = 200_000
MAX_DEPTH = 6
_MAX_RUNS_NAMED = 5
_SUFFIXES = {"", *".json .jsonl .parquet .csv .tsv .log .txt .out .err .ipynb .gz".split()}
_NO_LOGS = re.compile(r"\.|(tokenizer|vocab|merges|added_tokens|.*config)\b")  # hidden files, and a model's
_CHECKPOINT = re.compile(r"checkpoint-\d+")
_LOOK_LIKE_CONVERSATIONS = ("verl dump", "verifiers results")

Files = dict[FileKind, list[Path]]


def find_files(paths: Sequence[Path], fields: Mapping[str, str]) -> Files:
    """Return the logs at or under these paths. Those of several runs are refused."""
    files: Files = defaultdict(list)
    candidates = {file for path in paths for file in _candidates(path)}
    for file in sorted(candidates, key=_natural_order):
        kind = kind_of(file)
        if _has_named_fields(file, kind, fields, was_named=file in paths):
            kind = "messages"
        if kind:
            files[kind].append(file)
    refuse_several(sorted({_run_of(file.parent) for file in files["trl state"]}))
    refuse_several(sorted({file.parent.parent for file in files["episodes"]}))
    refuse_several(files["verl logger"])
    refuse_several(files["verifiers results"])
    del files["trl state"][:-1]  # the last has the earlier ones' history
    return files


def refuse_several(runs: Sequence[Path]) -> None:
    """Raise `InputError` if there is more than one run, as their steps would be mixed."""
    if len(runs) > 1:
        names = ", ".join(map(str, runs[:_MAX_RUNS_NAMED]))
        if len(runs) > _MAX_RUNS_NAMED:
            names += ", ..."
        raise InputError(f"That is {len(runs)} runs. Name one of them: {names}")


def _has_named_fields(
    file: Path, kind: FileKind | None, fields: Mapping[str, str], *, was_named: bool
) -> bool:
    """Return whether --field describes the file's rows, which makes them conversations."""
    # A folder has many other .json files, so one counts only if the user gave its path.
    suffix = ".json" if was_named else ".jsonl"
    if suffix not in file.name.lower():
        return False
    if kind is None:
        return bool(fields)
    # `success` alone may name one of a known format's rewards.
    return kind in _LOOK_LIKE_CONVERSATIONS and bool(fields.keys() - {"success"})


def _candidates(path: Path) -> Iterator[Path]:
    if path.is_file():
        yield path
    if path.name == "trainer_state.json" or _CHECKPOINT.fullmatch(path.name):
        # TRL's completions lie beside its checkpoints.
        folder = path if path.is_dir() else path.parent
        yield from _run_of(folder).glob("completions/*.parquet")
    count = 0
    for parent, folders, names in os.walk(path):
        folders[:] = [name for name in folders if not name.startswith(".") and name != "superseded"]
        if len(Path(parent).relative_to(path).parts) >= MAX_DEPTH:
            folders.clear()
        count += len(names)
        if count > MAX_FILES:
            raise InputError(f"{path} holds over {MAX_FILES:,} files. Name the folder of one run.")
        for name in names:
            file = Path(parent, name)
            may_be_log = file.suffix.lower() in _SUFFIXES or "tfevents" in name
            if may_be_log and not _NO_LOGS.match(name) and file.is_file():
                yield file


def _run_of(folder: Path) -> Path:
    return folder.parent if _CHECKPOINT.fullmatch(folder.name) else folder


def _natural_order(path: Path) -> list[tuple[int, str]]:
    """Sort longer numbers later, so that verl's 10.jsonl comes after its 9.jsonl."""
    return [(len(part) if part.isdigit() else 0, part) for part in re.split(r"(\d+)", str(path))]
