"""Runs a model's SQL on a file that it can only read, and compares results."""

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
MAX_REORDERINGS = 1000  # of the columns, that are tried
_STEPS_BETWEEN_CHECKS = 1000  # instructions of SQLite's virtual machine, between two looks at the clock
_READS = {sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE}
_PRAGMAS = {"table_info", "table_xinfo", "table_list", "foreign_key_list", "index_list"}


@dataclass(frozen=True)
class QueryResult:
    """The names of a query's columns, and its rows."""

    names: list[str]
    rows: list[tuple[Any, ...]]


class ReadOnlyDatabase:
    """A SQLite file on which only queries run, within limits of time and size."""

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

    def run(self, sql: str) -> QueryResult:
        """Run a query. Raises `ValueError` for whatever is wrong with it, its time and size included."""
        deadline = time.monotonic() + SECONDS
        self._connection.set_progress_handler(lambda: time.monotonic() > deadline, _STEPS_BETWEEN_CHECKS)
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
            if time.monotonic() > deadline:
                raise ValueError(f"The query took over {SECONDS:g} s.") from None
            raise ValueError(f"Error: {error}.") from None
        return QueryResult([column[0] for column in cursor.description], rows)

    def schema(self) -> str:
        """A line for each table and view, with the names of its columns."""
        lines = []
        for (table,) in self.run("SELECT name FROM sqlite_master WHERE type IN ('table', 'view')").rows:
            if not table.startswith("sqlite_"):
                quoted = table.replace('"', '""')
                columns = self.run(f'PRAGMA table_info("{quoted}")').rows
                lines.append(f"{table}({', '.join(column[1] for column in columns)})")
        return "\n".join(lines)

    def close(self) -> None:
        self._connection.close()


def same_result(actual: QueryResult, expected: QueryResult, *, ordered: bool) -> bool:
    """Whether two results have the same rows as often, with the columns in any order."""
    if len(actual.rows) != len(expected.rows):
        return False
    if not expected.rows:
        return True
    if len(actual.names) != len(expected.names):
        return False
    collect: Any = list if ordered else Counter
    columns = _columns(actual)
    expected_columns = _columns(expected)
    expected_rows = collect(zip(*expected_columns, strict=True))
    # Only a column with the same values can stand for an expected one, which leaves few orders to try.
    candidates = [
        [index for index, column in enumerate(columns) if collect(column) == collect(expected_column)]
        for expected_column in expected_columns
    ]
    reorderings = itertools.islice(itertools.product(*candidates), MAX_REORDERINGS)
    for order in [range(len(columns)), *reorderings]:
        # Two columns with the same values are candidates for both places, and each may fill only one.
        if len(set(order)) < len(order):
            continue
        if collect(zip(*(columns[index] for index in order), strict=True)) == expected_rows:
            return True
    return False


def orders_its_rows(sql: str) -> bool:
    """Whether the statement has an ORDER BY of its own, outside strings and subqueries."""
    outer = re.sub(r"'[^']*'|\"[^\"]*\"", "", sql)
    # Remove the innermost brackets until none is left.
    while (shorter := re.sub(r"\([^()]*\)", "", outer)) != outer:
        outer = shorter
    return bool(re.search(r"\border\s+by\b", outer, re.I))


def _columns(result: QueryResult) -> list[list[Any]]:
    return [list(map(_rounded, column)) for column in zip(*result.rows, strict=True)]


def _rounded(cell: Any) -> Any:
    """A float to ten digits, as two right queries may add in a different order."""
    return float(f"{cell:.10g}") if isinstance(cell, float) and not cell.is_integer() else cell


def _authorise(action: int, first: str | None, *_: str | None) -> int:
    allowed = action in _READS or (action == sqlite3.SQLITE_PRAGMA and str(first).lower() in _PRAGMAS)
    return sqlite3.SQLITE_OK if allowed else sqlite3.SQLITE_DENY
