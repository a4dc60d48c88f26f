"""The changes between two states, in a form that does not depend on how they came about."""

import functools
import re
import sqlite3
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Literal

from sapwood.worlds.images import DbImage, Row, connect

Cells = tuple[tuple[str, Any], ...]  # pairs of a column and its value
Schema = tuple[tuple[str, str], ...]  # each name, and the SQL that made it

_AUTOINCREMENT = re.compile(r"\bprimary\s+key\b[^,]*\bautoincrement\b", re.I)


@dataclass(frozen=True)
class Change:
    """A new row, a deleted row, one changed cell of a row that stayed, or a changed definition."""

    kind: Literal["insert", "update", "delete", "alter"]
    table: str
    key: Cells = ()
    cells: Cells = ()

    @property
    def place(self) -> tuple[str, ...]:
        """The kind, the table and the columns of the change, without its row and its values."""
        return (self.kind, self.table, *(column for column, _ in self.cells))

    def __str__(self) -> str:
        words = [self.kind, self.table]
        if self.key:
            words.append(f"({_describe(self.key)})")
        if self.cells:
            words.append(_describe(self.cells))
        return " ".join(words)


Changes = Counter[Change]


@dataclass(frozen=True)
class TableSchema:
    """What a diff needs to know about one table."""

    name: str
    columns: tuple[str, ...]
    key: tuple[str, ...]
    autoincrement: bool  # such a key says only in which order the rows came
    parents: Mapping[str, str]  # for each foreign key's column, the table that it points at

    def key_of(self, row: Row) -> Cells:
        return tuple((name, row[name]) for name in self.key)


@dataclass(frozen=True)
class _TableDiff:
    """The rows of one table that differ between two states."""

    table: TableSchema
    deleted: list[Row]
    inserted: list[Row]
    updated: list[tuple[Row, Row]]  # each before and after


def changes(before: DbImage, after: DbImage, ignored: Collection[str] = ()) -> Changes:
    """Return the changes from one state to another, but for the `ignored` tables and columns."""
    if before == after:
        return Changes()
    with closing(_connect(after)) as db:
        db.execute("ATTACH ':memory:' AS earlier")
        db.deserialize(before, name="earlier")
        schema = _schema(db, "main")
        # A table whose definition differs is one change, as its rows cannot be compared column by column.
        altered = {name for name, _ in set(schema) ^ set(_schema(db, "earlier"))}
        table_diffs = [
            _diff_table(db, table, ignored)
            for table in _tables(db, schema)
            if table.name not in altered and table.name not in ignored
        ]
    alterations = [Change("alter", name) for name in sorted(altered)]
    return Changes([*alterations, *_RowChanges(table_diffs, ignored)])


def tables(image: DbImage) -> list[TableSchema]:
    with closing(_connect(image)) as db:
        return _tables(db, _schema(db, "main"))


def quoted(name: str) -> str:
    """Quote the name of a table or a column for SQL."""
    escaped = name.replace('"', '""')
    return f'"{escaped}"'


def _describe(cells: Cells) -> str:
    return ", ".join(f"{name}={value!r:.60}" for name, value in cells)


def _connect(image: DbImage) -> sqlite3.Connection:
    db = connect(image)
    db.row_factory = None
    # SQLite does not check that text is valid UTF-8.
    db.text_factory = functools.partial(str, errors="surrogateescape")
    return db


def _schema(db: sqlite3.Connection, database: str) -> Schema:
    return tuple(db.execute(f"SELECT name, sql FROM {database}.sqlite_master WHERE name NOT GLOB 'sqlite_*'"))


_tables_by_schema: dict[Schema, list[TableSchema]] = {}


def _tables(db: sqlite3.Connection, schema: Schema) -> list[TableSchema]:
    if schema not in _tables_by_schema:
        listing = "SELECT name FROM pragma_table_list WHERE schema = 'main' AND type IN ('table', 'virtual')"
        names = {name for (name,) in db.execute(listing)}
        _tables_by_schema[schema] = [_read_table(db, name, sql) for name, sql in schema if name in names]
    return _tables_by_schema[schema]


def _read_table(db: sqlite3.Connection, name: str, sql: str) -> TableSchema:
    columns = db.execute("SELECT name, pk FROM pragma_table_info(?, 'main')", [name]).fetchall()
    parents = db.execute(
        """SELECT "from", name FROM pragma_foreign_key_list(?, 'main')
        JOIN main.sqlite_master ON name = "table" COLLATE NOCASE""",
        [name],
    )
    return TableSchema(
        name=name,
        columns=tuple(column for column, _ in columns),
        key=tuple(column for column, is_key in columns if is_key),
        autoincrement=bool(_AUTOINCREMENT.search(sql)),
        parents=dict(parents),
    )


def _diff_table(db: sqlite3.Connection, table: TableSchema, ignored: Collection[str]) -> _TableDiff:
    removed, added = _differing_rows(db, table, ignored)
    # A removed row and an added one with the same key are one row that was updated.
    removed_by_key = {table.key_of(row): row for row in removed if table.key}
    updated_by_key = {table.key_of(row): row for row in added if table.key_of(row) in removed_by_key}
    return _TableDiff(
        table=table,
        deleted=[row for row in removed if table.key_of(row) not in updated_by_key],
        inserted=[row for row in added if table.key_of(row) not in updated_by_key],
        updated=[(removed_by_key[key], row) for key, row in updated_by_key.items()],
    )


def _differing_rows(
    db: sqlite3.Connection, table: TableSchema, ignored: Collection[str]
) -> tuple[list[Row], list[Row]]:
    """Return the rows that only the earlier state has, and those that only the later one has.

    SQLite finds them, so that no other row has to be read into Python.
    """
    columns = [name for name in table.columns if name in table.key or f"{table.name}.{name}" not in ignored]
    # A column's own collation could hide a change, such as one of case.
    selected = ", ".join(f"{quoted(column)} COLLATE BINARY" for column in columns) or "NULL"
    # Each later row counts +1 and each earlier one -1, so equal rows cancel out, even without a key.
    signed_rows = (
        f"SELECT 1 AS sapwood_sign, * FROM main.{quoted(table.name)} UNION ALL "
        f"SELECT -1 AS sapwood_sign, * FROM earlier.{quoted(table.name)}"
    )
    net_counts = db.execute(
        f"SELECT sum(sapwood_sign), {selected} FROM ({signed_rows}) "
        f"GROUP BY {selected} HAVING sum(sapwood_sign)"
    )
    removed: list[Row] = []
    added: list[Row] = []
    for net_count, *cells in net_counts:
        row = dict(zip(columns, map(_rounded, cells), strict=False))
        if net_count > 0:
            added += [row] * net_count
        else:
            removed += [row] * -net_count
    return removed, added


def _rounded(cell: Any) -> Any:
    """Drop a float's last bits, in which two ways to the same sum differ."""
    if isinstance(cell, float) and not cell.is_integer():
        return float(f"{round(cell, 9):.12g}")
    return cell


class _RowChanges:
    """Turns differing rows into changes that do not depend on the order in which new rows were inserted."""

    def __init__(self, table_diffs: list[_TableDiff], ignored: Collection[str]) -> None:
        self._table_diffs = table_diffs
        self._ignored = ignored
        # The new rows that an AUTOINCREMENT key has numbered, by their table's name and their number.
        self._numbered_rows = {
            (diff.table.name, row[diff.table.key[0]]): (diff.table, row)
            for diff in table_diffs
            if diff.table.autoincrement
            for row in diff.inserted
        }

    def __iter__(self) -> Iterator[Change]:
        for diff in self._table_diffs:
            table = diff.table
            for row in diff.deleted:
                yield Change("delete", table.name, key=table.key_of(row) or tuple(row.items()))
            for row in diff.inserted:
                yield Change("insert", table.name, cells=self._cells(table, row))
            for old, new in diff.updated:
                for column, value in self._cells(table, new):
                    if old[column] != new[column]:
                        yield Change("update", table.name, key=table.key_of(new), cells=((column, value),))

    def _cells(self, table: TableSchema, row: Row, expanding: tuple[object, ...] = ()) -> Cells:
        """Return a row's cells. Where one holds the number of a new row, that row's cells replace it."""
        cells = []
        for column, value in row.items():
            is_row_number = table.autoincrement and column in table.key
            if is_row_number or f"{table.name}.{column}" in self._ignored:
                continue
            parent = (table.parents.get(column, ""), value)
            if parent in expanding:  # new rows may point at each other in a cycle
                value = f"the new row {expanding.index(parent)} steps back"
            elif parent in self._numbered_rows:
                parent_table, parent_row = self._numbered_rows[parent]
                value = self._cells(parent_table, parent_row, (parent, *expanding))
            cells.append((column, value))
        return tuple(cells)
