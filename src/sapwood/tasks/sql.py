"""Explore a SQLite file, then answer with a query. Its result is compared with the reference query's."""

import contextlib
import functools
import itertools
import os
import random
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from sapwood.core.cache import cache_folder
from sapwood.core.digest import digest
from sapwood.core.env import ToolCall
from sapwood.core.errors import InputError
from sapwood.core.task import Column, Task
from sapwood.envs.files.columns import LayoutColumn
from sapwood.envs.layouts.queries import sql_layout
from sapwood.envs.sqlite import ReadOnlyDatabase, orders_its_rows, same_result
from sapwood.envs.tools import ToolEnv, tool
from sapwood.tasks.directory import CITIES, NAMES
from sapwood.verifiers.blocks import code_blocks

SHOWN_ROWS = 10
SHOWN_CELL_CHARACTERS = 200
GENERATED_ROWS = 200
JOBS = "baker doctor farmer nurse pilot singer teacher writer".split()
VALUES = {"name": NAMES, "city": CITIES, "job": JOBS}


class Sql(ToolEnv):
    """Text to SQL. `database` is a file, or Spider's folder, where a task's is `DB_ID/DB_ID.sqlite`."""

    instructions = "Answer the question with one SQLite query."
    columns = (
        LayoutColumn("question", identifies=True, layout=sql_layout),
        Column("query", ("sql", "answer"), identifies=True),
        Column("db_id", required=False),
    )

    def __init__(self, database: Path | None = None) -> None:
        if database and not database.exists():
            raise InputError(f"env.database: there is no {database}. Check the path.", "tasks")
        self.database = database
        self.submitted: str | None = None
        self.connections = contextlib.ExitStack()

    def reset(self, task: Task, seed: int) -> str:
        self.connection = self.connections.enter_context(contextlib.closing(self._open(task)))
        return f"{self.connection.schema()}\n{task.data['question']}"

    @tool(multiline=True)
    def query(self, sql: str) -> str:
        """Try a query, and see its first rows."""
        result = self.connection.run(_bare(sql))
        rows = [result.names, *result.rows[:SHOWN_ROWS]]
        lines = [" | ".join(str(cell)[:SHOWN_CELL_CHARACTERS] for cell in row) for row in rows]
        return "\n".join([*lines, f"({len(result.rows)} rows)"])

    @tool(ends=True, multiline=True)
    def answer(self, sql: str) -> None:
        """Give the query that answers the question."""
        self.submitted = _bare(sql)

    def verify(self, task: Task) -> float:
        expected = self.connection.run(task.data["query"])  # a failure here is the task's, and is unscored
        try:
            result = self.connection.run(self.submitted or "")
        except ValueError:
            return 0.0
        return float(same_result(result, expected, ordered=orders_its_rows(task.data["query"])))

    def snapshot(self) -> object:
        return (self.submitted,)

    def restore(self, snapshot: Any) -> None:
        (self.submitted,) = snapshot

    def close(self) -> None:
        self.connections.close()

    def tasks(self) -> Iterator[Task]:
        if self.database:
            raise InputError("env.database needs its questions. Give a file of them in env.tasks.", "tasks")
        return (_generated(str(number), *pair) for number, pair in enumerate(_questions(VALUES), 1))

    def examples(self) -> list[Task]:
        questions = _questions({"city": ["Oslo"], "name": ["Zoe"]})
        return [_generated("example", *pair) for pair in itertools.islice(questions, 0, None, 4)]

    def reference(self, task: Task) -> list[ToolCall]:
        return [ToolCall("answer", {"sql": task.data["query"]})]

    def expected(self, task: Task) -> str | None:
        """Return a hash of the reference query's result, which is what an answer has to match."""
        with contextlib.suppress(ValueError), contextlib.closing(self._open(task)) as connection:
            return digest(sorted(map(str, connection.run(task.data["query"]).rows)))
        return None

    def guesses(self) -> list[ToolCall]:
        return [ToolCall("answer", {"sql": "SELECT NULL WHERE 0"})]

    def _open(self, task: Task) -> ReadOnlyDatabase:
        if task.data.get("generated"):
            return ReadOnlyDatabase(_people_database(cache_folder("sql")))
        if not self.database:
            raise InputError("These tasks need their SQLite file. Give it in env.database.", "tasks")
        if not self.database.is_dir():
            return ReadOnlyDatabase(self.database)
        name = Path(str(task.data.get("db_id"))).name  # only its last part, so that it is no path
        return ReadOnlyDatabase(self.database / name / f"{name}.sqlite")


def _bare(sql: str) -> str:
    """Return the first code block, or else the whole text."""
    blocks = code_blocks(sql, header=r"(?i:sql\w*)?")
    return blocks[0] if blocks else sql


def _generated(task_id: str, question: str, query: str) -> Task:
    return Task(task_id, {"question": question, "query": query, "generated": True})


def _questions(values_by_column: Mapping[str, Sequence[str]]) -> Iterator[tuple[str, str]]:
    for column, values in values_by_column.items():
        for value in values:
            where = f"FROM people WHERE {column} = '{value}'"
            for wanted in [other for other in ("name", "city", "job", "age") if other != column]:
                yield f"What is the {wanted} of the people with {column} {value}?", f"SELECT {wanted} {where}"
            yield f"What is the total age of the people with {column} {value}?", f"SELECT sum(age) {where}"
            yield f"What is the average age of the people with {column} {value}?", f"SELECT avg(age) {where}"


@functools.cache
def _people_database(folder: Path) -> Path:
    """Return the file that the generated tasks ask about, and write it if the folder lacks it."""
    rng = random.Random(0)
    rows = [
        (number, rng.choice(NAMES), rng.choice(CITIES), rng.choice(JOBS), rng.randint(20, 69))
        for number in range(GENERATED_ROWS)
    ]
    path = folder / f"people-{digest(rows)}.sqlite"
    if not path.exists():
        # It gets its name only when it is whole, since another process may open it at any time.
        draft = folder / f"{os.urandom(8).hex()}.partial"
        with contextlib.closing(sqlite3.connect(draft)) as connection, connection:
            connection.execute(
                "CREATE TABLE people (id INTEGER, name TEXT, city TEXT, job TEXT, age INTEGER)"
            )
            connection.executemany("INSERT INTO people VALUES (?, ?, ?, ?, ?)", rows)
        draft.replace(path)
    return path
