"""Makes tasks of records: the columns that an environment needs, an id, and a split if the file gives one."""

import contextlib
import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sapwood.core.task import Column, FileRow, NamedFile, Split, Task
from sapwood.envs.datasets.splits import SPLIT_NAMES
from sapwood.envs.files.arrow import HUB, is_saved_dataset, read_dataset, read_parquet
from sapwood.envs.files.columns import (
    ABSENT,
    MAX_FAULTY_SHARE,
    ColumnValues,
    LayoutColumn,
    TaskTable,
    is_empty,
    value_at,
)
from sapwood.envs.files.documents import read_json
from sapwood.envs.files.joint_layout import lay_out_alike
from sapwood.envs.files.nested_records import unnested
from sapwood.envs.files.rows import Record, bad_file, plain_name, read_text
from sapwood.envs.files.tables import read_table
from sapwood.envs.files.workbooks import names_a_workbook, read_workbook

log = logging.getLogger(__name__)

MAX_DEPTH = 20
VERSION = 2  # of `tasks_version`. The first has no layouts
_IDS = ("id", "task_id", "_id", "uid")
_SCALARS = (str, int, float, type(None))


@dataclass(frozen=True)
class FileReport:
    """Which columns of a file were read as what, and what was left out."""

    sources: Mapping[str, tuple[str, ...]]  # the file's columns, by the name that the environment reads
    unread: tuple[str, ...]
    left_out: tuple[str, ...]  # the places of rows that lack what a task needs


def read_tasks(source: str, columns: Sequence[Column], mapping: Mapping[str, str]) -> list[Task]:
    """The tasks of a file. `mapping` is `env.columns`."""
    tasks, _ = read_file(source, columns, mapping)
    return tasks


def read_file(
    source: str, columns: Sequence[Column], mapping: Mapping[str, str], version: int = VERSION
) -> tuple[list[Task], FileReport]:
    """A task's data has every column, by its name in lower case, and those of `columns` by theirs too."""
    return read_alike([source], columns, mapping, version)[0]


def read_alike(
    sources: Sequence[str], columns: Sequence[Column], mapping: Mapping[str, str], version: int = VERSION
) -> list[tuple[list[Task], FileReport]]:
    """Each file's tasks, where the same cell means the same in all of them."""
    layout_columns = [column for column in columns if isinstance(column, LayoutColumn) and version > 1]
    needed = {column.name: column for column in columns}
    needed |= {name: Column(name, required=False) for name in mapping if name not in needed}

    def layout(table: TaskTable) -> dict[str, ColumnValues]:
        return {name: values for column in layout_columns for name, values in column.layout(table).items()}

    tables = [_read_table(source, needed, layout_columns, mapping) for source in sources]
    pairs = zip(tables, lay_out_alike(tables, layout), strict=True)
    return [_make_tasks(table, needed, laid_out) for table, laid_out in pairs]


def _read_table(
    source: str,
    needed: Mapping[str, Column],
    layout_columns: Sequence[LayoutColumn],
    mapping: Mapping[str, str],
) -> TaskTable:
    header_names = {name for column in needed.values() for name in _names(column, mapping)}
    header_names |= {name for column in layout_columns for name in column.header_names}
    records = _read_records(source, header_names | {*_IDS, "split"})
    if layout_columns:
        records = unnested(source, records)
    if not records:
        raise bad_file(source, "it holds no tasks. Add some, below a header if it is a table.")
    rows = [_plain_row(source, record) for record in records]
    return TaskTable(
        source,
        places=[record.place for record in records],
        rows=rows,
        names=dict.fromkeys(name for row in rows for name in row),
        mapping=mapping,
        required={column.name for column in needed.values() if column.required},
    )


def _make_tasks(
    table: TaskTable, needed: Mapping[str, Column], laid_out: Mapping[str, ColumnValues]
) -> tuple[list[Task], FileReport]:
    """The table's rows become the tasks' data, with each needed column written into them."""
    rows = table.rows
    filled = [name for name in table.names if not all(is_empty(row.get(name)) for row in rows)]
    extras = {name: Column(name, required=False) for name in laid_out if name not in needed}
    sources: dict[str, tuple[str, ...]] = {}
    faulty: dict[int, str] = {}
    for name, column in {**needed, **extras}.items():
        values = laid_out.get(name) or _find_by_name(table, column)
        if values:
            sources[name] = values.sources
            faulty |= _write_column(table, column, values)
    left_out = _left_out(table, faulty)
    splits = _pop_splits(table)
    id_column, ids = _ids(rows)
    tasks = [task for index, task in enumerate(map(Task, ids, rows, splits)) if index not in faulty]

    read = {id_column, "split", *(name for names in sources.values() for name in names)}
    read |= {name.partition(".")[0] for name in read}
    unread = tuple(name for name in filled if name not in read)
    return tasks, FileReport(sources, unread, left_out)


def _read_records(source: str, header_names: set[str]) -> list[Record]:
    def is_known(name: str) -> bool:
        return plain_name(name) in header_names

    path = Path(source).expanduser()
    if source.startswith(HUB) or is_saved_dataset(path):
        return read_dataset(source)
    if names_a_workbook(source):
        return read_workbook(source, is_known)
    if not path.is_file():
        problem = "it is a folder. Name a file in it." if path.is_dir() else "there is no such file."
        raise bad_file(source, f"{problem} A Hugging Face data set is written hf:NAME.")
    match Path(path.name.lower().removesuffix(".gz")).suffix:
        case ".jsonl" | ".json" | ".ndjson":
            return read_json(path)
        case ".csv" | ".tsv" | ".tab":
            return read_table(path, is_known)
        case ".txt":
            is_json = read_text(path).lstrip().startswith(("{", "["))
            return read_json(path) if is_json else read_table(path, is_known)
        case ".parquet" | ".pq":
            return read_parquet(path)
    raise bad_file(
        source, "its suffix is not known. Save it as .jsonl, .json, .csv, .tsv, .xlsx or .parquet."
    )


def _plain_row(source: str, record: Record) -> dict[str, Any]:
    """The record under plain names. It is also kept as stored, which is how reward functions get it."""
    row = FileRow({plain_name(name): value for name, value in record.values.items()})
    row.stored = record.values
    if len(row) < len(record.values):
        [(repeated, _)] = Counter(map(plain_name, record.values)).most_common(1)
        raise bad_file(source, f"{record.place} has two columns named {repeated}. Rename one.")
    if _is_nested_too_deeply(row):
        raise bad_file(source, f"{record.place} is nested over {MAX_DEPTH} levels deep. Flatten it.")
    return row


def _is_nested_too_deeply(row: Mapping[str, Any]) -> bool:
    level = [value for value in row.values() if not isinstance(value, _SCALARS)]
    for _ in range(MAX_DEPTH):
        if not level:
            return False
        inner: list[Any] = []
        for value in level:
            if isinstance(value, dict):
                inner += value.values()
            elif isinstance(value, list):
                inner += value
        level = [value for value in inner if not isinstance(value, _SCALARS)]
    return True


def _names(column: Column, mapping: Mapping[str, str]) -> list[str]:
    """The names under which the file may have the column."""
    names = [mapping[column.name]] if column.name in mapping else [column.name, *column.aliases]
    return list(map(plain_name, names))


def _find_by_name(table: TaskTable, column: Column) -> ColumnValues | None:
    if table.is_off(column.name) and not column.required:
        return None
    names = _names(column, table.mapping)
    for name in names:
        values = [value_at(row, name) for row in table.rows]
        if any(value is not ABSENT for value in values):
            return ColumnValues([None if is_empty(value) else value for value in values], (name,))
    if column.required or column.name in table.mapping:
        raise table.lacking(names[0], column.name)
    return None


def _write_column(table: TaskTable, column: Column, values: ColumnValues) -> dict[int, str]:
    """Put the values in the rows. Gives the rows that lack one and need it, with its name in the file."""
    faulty = {}
    for index, (row, value) in enumerate(zip(table.rows, values.values, strict=True)):
        if value is not None:
            row[column.name] = _parsed(table.source, table.places[index], column, value)
        elif column.required and not column.may_be_empty:
            faulty[index] = values.name
        else:
            row.pop(column.name, None)
    return faulty


def _left_out(table: TaskTable, faulty: Mapping[int, str]) -> tuple[str, ...]:
    """The places of the faulty rows. Large public files often have a few, but more mean a misread file."""
    if not faulty:
        return ()
    first = min(faulty)
    problem = f"{table.places[first]} has no {faulty[first]}"
    if len(faulty) > MAX_FAULTY_SHARE * len(table.rows):
        raise table.refusal(f"{problem}. Fill it in, or remove that task.")
    log.warning(
        "%s: %d of %d rows are left out, as they cannot be played or scored: %s that can be used.",
        table.source,
        len(faulty),
        len(table.rows),
        problem,
    )
    return tuple(table.places[index] for index in sorted(faulty))


def _parsed(source: str, place: str, column: Column, cell: Any) -> Any:
    value = _named_file(source, place, cell) if column.is_file else cell
    try:
        return column.parse(value) if column.parse else value
    except ValueError as error:
        raise bad_file(source, f"{place} has the {column.name} {cell!r:.60}. {error}") from None


def _named_file(source: str, place: str, name: Any) -> NamedFile:
    if isinstance(name, str):
        path = Path(source).expanduser().parent / name.strip()
        with contextlib.suppress(OSError):  # too long for a name
            if path.is_file():
                return NamedFile(path.resolve())
    raise bad_file(
        source, f"{place} names {name!r:.80}, which is no file. Give a path from this file's folder."
    )


def _pop_splits(table: TaskTable) -> list[Split]:
    """Each row's split, which is taken out of its data."""
    cells = [row.pop("split", None) for row in table.rows]
    names = ["train" if is_empty(cell) else plain_name(str(cell)) for cell in cells]
    if len(set(names)) == 1:  # whatever it is called, it parts no tasks from others
        return [SPLIT_NAMES.get(names[0], "train")] * len(names)
    for place, cell, name in zip(table.places, cells, names, strict=True):
        if name not in SPLIT_NAMES:
            raise table.refusal(f"{place} has the split {cell!r:.40}. Use train, dev, validation or test.")
    return [SPLIT_NAMES[name] for name in names]


def _ids(rows: Sequence[Mapping[str, Any]]) -> tuple[str, list[str]]:
    """A column of the file and its ids, if they tell all tasks apart, and otherwise their numbers."""
    for name in _IDS:
        ids = [str(row[name]).strip() for row in rows if not is_empty(row.get(name))]
        if len(set(ids)) == len(rows):
            return name, ids
    return "", [str(number) for number in range(1, len(rows) + 1)]
