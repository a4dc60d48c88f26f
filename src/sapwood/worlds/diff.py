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

Cells = tuple[tuple[str, Any], ...]
Schema = tuple[tuple[str, str], ...]  # each name, and the SQL that made it


@dataclass(frozen=True)
class Change:
    """A new row, a lost one, or one cell of a row that stayed."""

    kind: Literal["insert", "update", "delete", "alter"]
    table: str
    key: Cells = ()
    cells: Cells = ()

    @property
    def place(self) -> tuple[str, ...]:
        """What is changed, apart from the row and the values."""
        return (self.kind, self.table, *(column for column, _ in self.cells))

    def __str__(self) -> str:
        key, cells = (", ".join(f"{name}={value!r:.60}" for name, value in c) for c in (self.key, self.cells))
        return " ".join(filter(None, [self.kind, self.table, key and f"({key})", cells]))


Changes = Counter[Change]


@dataclass(frozen=True)
class Table:
    name: str
    columns: tuple[str, ...]
    key: tuple[str, ...]
    numbered: bool  # whether its key is AUTOINCREMENT, and so says only in which order rows came
    parents: Mapping[str, str]  # the table whose key a column holds

    def key_of(self, row: Row) -> Cells:
        return tuple((name, row[name]) for name in self.key)


@dataclass(frozen=True)
class _Rows:
    """Those of one table that differ."""

    table: Table
    lost: list[Row]
    new: list[Row]
    updated: list[tuple[Row, Row]]


def changes(before: DbImage, after: DbImage, ignored: Collection[str] = ()) -> Changes:
    if before == after:
        return Changes()
    with closing(_opened(after)) as db:
        db.execute("ATTACH ':memory:' AS earlier")
        db.deserialize(before, name="earlier")
        schema = _schema(db, "main")
        altered = {name for name, _ in set(schema) ^ set(_schema(db, "earlier"))}
        compared = [table for table in _tables(db, schema) if table.name not in altered]
        rows = [_differing(db, table, ignored) for table in compared if table.name not in ignored]
    return Changes([*(Change("alter", name) for name in sorted(altered)), *_Diff(rows, ignored).changes()])


def tables(image: DbImage) -> list[Table]:
    with closing(_opened(image)) as db:
        return _tables(db, _schema(db, "main"))


def _opened(image: DbImage) -> sqlite3.Connection:
    db = connect(image)
    db.row_factory, db.text_factory = None, functools.partial(str, errors="surrogateescape")
    return db


def _schema(db: sqlite3.Connection, which: str) -> Schema:
    return tuple(db.execute(f"SELECT name, sql FROM {which}.sqlite_master WHERE name NOT GLOB 'sqlite_*'"))


_known: dict[Schema, list[Table]] = {}


def _tables(db: sqlite3.Connection, schema: Schema) -> list[Table]:
    if schema not in _known:
        own = "SELECT name FROM pragma_table_list WHERE schema = 'main' AND type IN ('table', 'virtual')"
        names = {name for (name,) in db.execute(own)}
        _known[schema] = [_table(db, name, sql) for name, sql in schema if name in names]
    return _known[schema]


def _table(db: sqlite3.Connection, name: str, sql: str) -> Table:
    columns = db.execute("SELECT name, pk FROM pragma_table_info(?, 'main')", [name]).fetchall()
    parents = db.execute(
        """SELECT "from", name FROM pragma_foreign_key_list(?, 'main')
        JOIN main.sqlite_master ON name = "table" COLLATE NOCASE""",
        [name],
    )
    return Table(
        name,
        tuple(column for column, _ in columns),
        tuple(column for column, is_key in columns if is_key),
        bool(re.search(r"\bprimary\s+key\b[^,]*\bautoincrement\b", sql, re.I)),
        dict(parents),
    )


def _differing(db: sqlite3.Connection, table: Table, ignored: Collection[str]) -> _Rows:
    """SQLite finds them, so that no other row has to be read into Python."""
    columns = [c for c in table.columns if c in table.key or f"{table.name}.{c}" not in ignored]
    listed = ", ".join(f"{quoted(column)} COLLATE BINARY" for column in columns) or "NULL"
    both = " UNION ALL ".join(
        f"SELECT {sign} AS sapwood_sign, * FROM {which}.{quoted(table.name)}"
        for sign, which in ((1, "main"), (-1, "earlier"))
    )
    lost, new = list[Row](), list[Row]()
    for gain, *cells in db.execute(
        f"SELECT sum(sapwood_sign), {listed} FROM ({both}) GROUP BY {listed} HAVING sum(sapwood_sign)"
    ):
        (new if gain > 0 else lost).extend(
            [dict(zip(columns, map(_rounded, cells), strict=False))] * abs(gain)
        )
    old = {table.key_of(row): row for row in lost if table.key}
    stayed = {key: row for row in new if (key := table.key_of(row)) in old}
    return _Rows(
        table,
        [row for row in lost if table.key_of(row) not in stayed],
        [row for row in new if table.key_of(row) not in stayed],
        [(old[key], row) for key, row in stayed.items()],
    )


def _rounded(cell: Any) -> Any:
    """Two ways to the same sum differ in their last bits."""
    return float(f"{round(cell, 9):.12g}") if isinstance(cell, float) and not cell.is_integer() else cell


def quoted(name: str) -> str:
    return '"{}"'.format(name.replace('"', '""'))


class _Diff:
    def __init__(self, differing: list[_Rows], ignored: Collection[str]) -> None:
        self._differing, self._ignored = differing, ignored
        self._numbered = {
            (rows.table.name, row[rows.table.key[0]]): (rows.table, row)
            for rows in differing
            if rows.table.numbered
            for row in rows.new
        }

    def changes(self) -> Iterator[Change]:
        for rows in self._differing:
            table = rows.table
            for row in rows.lost:
                yield Change("delete", table.name, table.key_of(row) or tuple(row.items()))
            for row in rows.new:
                yield Change("insert", table.name, (), self._cells(table, row))
            for was, now in rows.updated:
                for column, value in self._cells(table, now):
                    if was[column] != now[column]:
                        yield Change("update", table.name, table.key_of(now), ((column, value),))

    def _cells(self, table: Table, row: Row, within: tuple[object, ...] = ()) -> Cells:
        """Where a cell holds the number of a new row, that row's cells stand in its place."""
        cells = []
        for column, value in row.items():
            if f"{table.name}.{column}" in self._ignored or (table.numbered and column in table.key):
                continue
            if (parent := (table.parents.get(column, ""), value)) in within:
                value = f"the new row {within.index(parent)} steps back"
            elif parent in self._numbered:
                value = self._cells(*self._numbered[parent], (parent, *within))
            cells.append((column, value))
        return tuple(cells)
