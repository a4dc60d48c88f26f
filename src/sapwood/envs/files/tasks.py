"""Records to tasks: the columns that an environment needs, an id, and a split if the file gives one."""

import contextlib
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from sapwood.core.errors import suggest
from sapwood.core.task import Column, FileRow, NamedFile, Split, Task
from sapwood.envs.files.arrow import HUB, is_saved_dataset, read_dataset, read_parquet
from sapwood.envs.files.documents import read_json
from sapwood.envs.files.rows import Record, bad_file, plain_name
from sapwood.envs.files.tables import read_table
from sapwood.envs.splits import SPLIT_NAMES

MAX_DEPTH = 20
_IDS = ("id", "task_id", "_id", "uid")
_ABSENT = object()
_SCALARS = (str, int, float, type(None))


def read_tasks(source: str, columns: Sequence[Column], mapping: Mapping[str, str]) -> list[Task]:
    """A task's data has every column, by its name in lower case, and those of `columns` by theirs too."""
    declared = {column.name: column for column in columns}
    names = {column.name: [plain_name(name) for name in column.names] for column in columns}
    names |= {ours: [plain_name(theirs)] for ours, theirs in mapping.items()}
    records = _read(source, {name for options in names.values() for name in options} | {*_IDS, "split"})
    if not records:
        raise bad_file(source, "it holds no tasks. Add some, below a header if it is a table.")
    rows = [_plain_row(source, record) for record in records]
    for name, options in names.items():
        required = name in declared and declared[name].required
        found = next(
            (option for option in options if any(_at(row, option) is not _ABSENT for row in rows)), None
        )
        if found is None and (required or name in mapping):
            raise bad_file(
                source,
                f"it has no column {options[0]}. {suggest(options[0], rows[0])} "
                f"Name the right one with env.columns.{name}=...",
            )
        if not found:
            continue
        for record, row in zip(records, rows, strict=True):
            if not _is_empty(value := _at(row, found)):
                row[name] = _parsed(source, record, declared[name], value) if name in declared else value
            elif required and not declared[name].may_be_empty:
                raise bad_file(source, f"{record.place} has no {found}. Fill it in, or remove that task.")
            else:
                row.pop(name, None)
    splits = [_pop_split(source, record, row) for record, row in zip(records, rows, strict=True)]
    return list(map(Task, _ids(rows), rows, splits))


def _read(source: str, known: set[str]) -> list[Record]:
    path = Path(source).expanduser()
    if source.startswith(HUB) or is_saved_dataset(path):
        return read_dataset(source)
    if not path.is_file():
        problem = "it is a folder. Name a file in it." if path.is_dir() else "there is no such file."
        raise bad_file(source, f"{problem} A Hugging Face data set is written hf:NAME.")
    match Path(path.name.lower().removesuffix(".gz")).suffix:
        case ".jsonl" | ".json" | ".ndjson":
            return read_json(path)
        case ".csv" | ".tsv" | ".tab":
            return read_table(path, lambda name: plain_name(name) in known)
        case ".parquet" | ".pq":
            return read_parquet(path)
    raise bad_file(source, "its suffix is not known. Save it as .jsonl, .json, .csv, .tsv or .parquet.")


def _plain_row(source: str, record: Record) -> dict[str, Any]:
    row = FileRow({plain_name(name): value for name, value in record.values.items()})
    row.stored = record.values
    if len(row) < len(record.values):
        twice = Counter(map(plain_name, record.values)).most_common(1)[0][0]
        raise bad_file(source, f"{record.place} has two columns named {twice}. Rename one.")
    level = [value for value in row.values() if not isinstance(value, _SCALARS)]
    for _ in range(MAX_DEPTH):
        if not level:
            return row
        nested = (v.values() if isinstance(v, dict) else v for v in level if isinstance(v, dict | list))
        level = [value for values in nested for value in values if not isinstance(value, _SCALARS)]
    raise bad_file(source, f"{record.place} is nested over {MAX_DEPTH} levels deep. Flatten it.")


def _at(row: Mapping[str, Any], name: str) -> Any:
    """A dotted name reaches into a nested column, as verl's reward_model.ground_truth."""
    if name in row or "." not in name:
        return row.get(name, _ABSENT)
    outer, _, inner = name.partition(".")
    if not isinstance(nested := row.get(outer), dict):
        return _ABSENT
    return _at({plain_name(key): value for key, value in nested.items()}, inner)


def _parsed(source: str, record: Record, column: Column, value: Any) -> Any:
    given = _named_file(source, record, value) if column.is_file else value
    try:
        return column.parse(given) if column.parse else given
    except ValueError as error:
        raise bad_file(source, f"{record.place} has the {column.name} {value!r:.60}. {error}") from None


def _named_file(source: str, record: Record, name: Any) -> NamedFile:
    with contextlib.suppress(OSError):  # too long for a name
        if isinstance(name, str) and (path := Path(source).expanduser().parent / name.strip()).is_file():
            return NamedFile(path.resolve())
    raise bad_file(
        source, f"{record.place} names {name!r:.80}, which is no file. Give a path from this file's folder."
    )


def _is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is _ABSENT or value is None or (isinstance(value, float) and math.isnan(value))


def _pop_split(source: str, record: Record, row: dict[str, Any]) -> Split:
    if _is_empty(given := row.pop("split", None)):
        return "train"
    if (split := SPLIT_NAMES.get(plain_name(str(given)))) is None:
        raise bad_file(
            source, f"{record.place} has the split {given!r:.40}. Use train, dev, validation or test."
        )
    return split


def _ids(rows: Sequence[Mapping[str, Any]]) -> list[str]:
    """The file's own ids if they tell all tasks apart, and otherwise their numbers."""
    for name in _IDS:
        ids = [str(row[name]).strip() for row in rows if not _is_empty(row.get(name))]
        if len(set(ids)) == len(rows):
            return ids
    return [str(number) for number in range(1, len(rows) + 1)]
