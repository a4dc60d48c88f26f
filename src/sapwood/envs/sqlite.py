"""Running a model's SQL on a file that it can only read, and comparing results."""

import itertools
import re
import sqlite3
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sapwood.core.errors import InputError

SECONDS = 5.0
MAX_CELLS = 1_000_000
MAX_CELL_BYTES = 1_000_000
MAX_RESULT_BYTES = 100_000_000
MAX_REORDERINGS = 1000
_READS = {sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE}
_PRAGMAS = {"table_info", "table_xinfo", "table_list", "foreign_key_list", "index_list"}


@dataclass(frozen=True)
class Result:
    names: list[str]
    rows: list[tuple[Any, ...]]


class ReadOnlyDatabase:
    def __init__(self, path: Path) -> None:
        try:
            self._connection = sqlite3.connect(
                f"{path.resolve().as_uri()}?mode=ro", uri=True, check_same_thread=False
            )
            self._connection.execute("SELECT count(*) FROM sqlite_master")
        except sqlite3.Error as error:
            raise InputError(
                f"{path} cannot be opened as SQLite ({error}). Check env.database.", "tasks"
            ) from None
        self._connection.text_factory = lambda data: data.decode(errors="replace")
        self._connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_CELL_BYTES)
        self._connection.set_authorizer(_authorise)

    def run(self, sql: str) -> Result:
        """Raises `ValueError` for whatever is wrong with the SQL, its time and size included."""
        deadline = time.monotonic() + SECONDS
        self._connection.set_progress_handler(lambda: time.monotonic() > deadline, 1000)
        rows: list[tuple[Any, ...]] = []
        size = 0
        try:
            cursor = self._connection.execute(sql)
            if cursor.description is None:
                raise ValueError("Write a SELECT statement.")
            for row in cursor:
                rows.append(row)
                size += sum(len(cell) for cell in row if isinstance(cell, str | bytes))
                if len(rows) * len(row) > MAX_CELLS or size > MAX_RESULT_BYTES:
                    raise ValueError("The result is too large.")
        except sqlite3.Error as error:
            slow = time.monotonic() > deadline
            raise ValueError(f"The query took over {SECONDS:g} s." if slow else f"Error: {error}.") from None
        return Result([column[0] for column in cursor.description], rows)

    def schema(self) -> str:
        lines = []
        for (table,) in self.run("SELECT name FROM sqlite_master WHERE type IN ('table', 'view')").rows:
            if not table.startswith("sqlite_"):
                columns = self.run('PRAGMA table_info("{}")'.format(table.replace('"', '""'))).rows
                lines.append(f"{table}({', '.join(column[1] for column in columns)})")
        return "\n".join(lines)

    def close(self) -> None:
        self._connection.close()


def same_result(ours: Result, expected: Result, *, ordered: bool) -> bool:
    """The same rows as often, with the columns in any order."""
    if len(ours.rows) != len(expected.rows) or not expected.rows:
        return len(ours.rows) == len(expected.rows)
    if len(ours.names) != len(expected.names):
        return False
    arrange: Any = list if ordered else Counter
    columns, wanted = (
        [list(map(_rounded, column)) for column in zip(*r.rows, strict=True)] for r in (ours, expected)
    )
    fitting = [[i for i, column in enumerate(columns) if arrange(column) == arrange(one)] for one in wanted]
    rows = arrange(zip(*wanted, strict=True))
    orders = [range(len(columns)), *itertools.islice(itertools.product(*fitting), MAX_REORDERINGS)]
    return any(
        len(set(order)) == len(order) and arrange(zip(*(columns[i] for i in order), strict=True)) == rows
        for order in orders
    )


def orders_its_rows(sql: str) -> bool:
    """Whether the statement has an ORDER BY of its own, outside strings and subqueries."""
    outer = re.sub(r"'[^']*'|\"[^\"]*\"", "", sql)
    while (shorter := re.sub(r"\([^()]*\)", "", outer)) != outer:
        outer = shorter
    return bool(re.search(r"\border\s+by\b", outer, re.I))


def _rounded(cell: Any) -> Any:
    return float(f"{cell:.10g}") if isinstance(cell, float) and not cell.is_integer() else cell


def _authorise(action: int, first: str | None, *_: str | None) -> int:
    allowed = action in _READS or (action == sqlite3.SQLITE_PRAGMA and str(first).lower() in _PRAGMAS)
    return sqlite3.SQLITE_OK if allowed else sqlite3.SQLITE_DENY
