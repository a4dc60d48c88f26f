"""A run's metrics by step, gathered from every file that has some."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from sapwood.logs import trl, verl
from sapwood.logs.console import read_console
from sapwood.logs.dialects import RawRow, after_restarts
from sapwood.logs.events import read_events
from sapwood.logs.files import Files, refuse_several
from sapwood.logs.kinds import FileKind
from sapwood.logs.lines import read_records
from sapwood.logs.messages import csv_records
from sapwood.logs.values import to_count

_STEP_KEYS = ("train/global_step", "global_step", "step", "_step")


def _read_export(path: Path, notes: Counter[str]) -> Iterator[RawRow]:
    """Read a tracker's export, which has a row for each step."""
    rows = read_records(path, notes) if ".json" in path.name.lower() else csv_records(path, {})
    for number, (_, row) in enumerate(rows, 1):
        yield _step_of(row, default=number), row


def _step_of(row: Mapping[str, Any], default: int) -> int:
    for key in _STEP_KEYS:
        step = to_count(row.get(key))
        if step is not None:
            return step
    return default


# Where two kinds have the same value, the later one is the more exact.
_READERS: dict[FileKind, Callable[[Path, Counter[str]], Iterable[RawRow]]] = {
    "console": read_console,
    "events": read_events,
    "metrics": _read_export,
    "verl logger": verl.read_logger,
    "trl state": trl.read_state,
}


def read_metrics(files: Files, notes: Counter[str]) -> dict[int, dict[str, Any]]:
    """Return each step's values under the framework's own keys. Files of several runs are refused."""
    steps: dict[int, dict[str, Any]] = defaultdict(dict)
    for kind, read in _READERS.items():
        attempts = _without_copies({path: list(read(path, notes)) for path in files[kind]})
        for step, values in after_restarts(_in_order(kind, attempts)).items():
            steps[step].update(values)
    return dict(sorted(steps.items()))


def _without_copies(rows_by_file: Mapping[Path, list[RawRow]]) -> dict[Path, list[RawRow]]:
    """Drop the empty files, and a tracker's own copy of the console, which may end sooner."""
    kept: dict[Path, list[RawRow]] = {}
    for path, rows in sorted(rows_by_file.items(), key=lambda entry: -len(entry[1])):
        if rows and not any(_is_copy(rows, longer) for longer in kept.values()):
            kept[path] = rows
    return kept


def _is_copy(rows: list[RawRow], longer: list[RawRow]) -> bool:
    # The copy's last row may be cut short.
    return rows[0] == longer[0] and rows[:-1] == longer[: len(rows) - 1]


def _in_order(kind: FileKind, attempts: Mapping[Path, list[RawRow]]) -> Iterable[RawRow]:
    """Join the files of a run's first attempt and of its restarts."""
    first_steps = {path: rows[0][0] for path, rows in attempts.items()}
    # A restart begins later than the first attempt, so two files that begin together are two runs.
    earliest = min(first_steps.values(), default=0)
    runs = [path for path, step in first_steps.items() if step <= earliest + 1]
    if kind == "events":  # TensorBoard keeps a run's attempts in one folder
        runs = sorted({path.parent for path in runs})
    refuse_several(runs)
    paths = sorted(first_steps, key=first_steps.__getitem__)
    return itertools.chain.from_iterable(attempts[path] for path in paths)
