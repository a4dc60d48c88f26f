"""A state is the bytes of a database. They never change, so episodes and snapshots can share them."""

import random
import re
import sqlite3
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from sapwood.core.errors import InputError

MAX_BYTES = 50_000_000
MAX_ROWS = 200_000  # of one query
SECONDS = 10.0
_PRAGMAS = {"foreign_keys", "foreign_key_check", "defer_foreign_keys", "table_info"}

DbImage = bytes
Row = dict[str, Any]
Values = Mapping[str, Any]


class BadSql(Exception):
    """In a world's own definition, and so no fault of an agent's."""


def connect(image: DbImage = b"") -> sqlite3.Connection:
    """To a copy in memory."""
    db = sqlite3.connect(":memory:", check_same_thread=False)
    if image:
        db.deserialize(image)
    db.execute("PRAGMA foreign_keys = ON")
    db.row_factory = sqlite3.Row
    return db


def built(schema: str, populate: Callable[[sqlite3.Connection], None]) -> DbImage:
    with _briefly(b"") as db:
        db.executescript(schema)
        populate(db)
        db.commit()
        return _image_of(db)


def read(path: Path) -> DbImage:
    try:
        source = sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True)
        with closing(source), closing(connect()) as db:
            (size,) = source.execute(
                "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
            ).fetchone()
            if not 0 < size <= MAX_BYTES:
                raise InputError(
                    f"{path} holds {size:,} bytes. Each episode copies a world's database, "
                    f"so give one with tables, of at most {MAX_BYTES:,}.",
                    "state",
                )
            source.backup(db)
            image = db.serialize()
    except sqlite3.Error as error:
        raise InputError(
            f"{path} cannot be opened as SQLite ({error}). Check env.database.", "state"
        ) from None
    return image[:18] + b"\1\1" + image[20:]  # these bytes may ask for a write-ahead log, which memory lacks


def after(
    image: DbImage, script: str, values: Values | None = None, dice: Callable[[], int] | None = None
) -> DbImage:
    if not script:
        return image
    with _briefly(image) as db:
        if dice:
            db.create_function("random", 0, dice)
        with _confined(db):
            for statement in _statements(script):
                db.execute(statement, dict(values or {}))
            db.commit()
        return _image_of(db)


def patched(image: DbImage, script: str) -> DbImage:
    """The same in every process, as the tasks are drawn from it."""
    if clock := re.search(
        r"'now'|\bcurrent_(time|date)\w*|\brandomblob\b|\b(date|time|datetime|unixepoch)\(\s*\)", script, re.I
    ):
        raise BadSql(f"{clock[0]} differs each time. Write a fixed value")
    rng = random.Random(script)
    return after(image, script, dice=lambda: rng.getrandbits(63) - 2**62)


def query(image: DbImage, sql: str, values: Values | None = None) -> list[Row]:
    with _briefly(image) as db, _confined(db):
        cursor = db.execute(sql, dict(values or {}))
        if cursor.description is None:
            raise BadSql("it is no query")
        if len(rows := cursor.fetchmany(MAX_ROWS + 1)) > MAX_ROWS:
            raise BadSql(f"it gives over {MAX_ROWS:,} rows")
        return [dict(row) for row in rows]


def _image_of(db: sqlite3.Connection) -> DbImage:
    if not db.execute("SELECT 1 FROM sqlite_master").fetchone():
        raise BadSql("it leaves no table")
    return db.serialize()


@contextmanager
def _briefly(image: DbImage) -> Iterator[sqlite3.Connection]:
    deadline = time.monotonic() + SECONDS
    try:
        with closing(connect(image)) as db:
            db.set_progress_handler(lambda: time.monotonic() > deadline, 100_000)
            yield db
    except (sqlite3.Error, UnicodeEncodeError) as error:
        problem = f"it takes over {SECONDS:g} s" if time.monotonic() > deadline else str(error)
        raise BadSql(
            problem + ", which must point at a unique column" * ("key mismatch" in problem)
        ) from None


@contextmanager
def _confined(db: sqlite3.Connection) -> Iterator[None]:
    """A model may have written the SQL, so it reaches no file and no setting of the process."""

    def authorise(action: int, first: str | None, *_: str | None) -> int:
        is_setting = action == sqlite3.SQLITE_PRAGMA and str(first).lower() not in _PRAGMAS
        return sqlite3.SQLITE_DENY if is_setting or action == sqlite3.SQLITE_ATTACH else sqlite3.SQLITE_OK

    (page,) = db.execute("PRAGMA page_size").fetchone()
    db.execute(f"PRAGMA max_page_count = {2 * MAX_BYTES // page}")
    db.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_BYTES)
    db.set_authorizer(authorise)
    yield
    db.set_authorizer(None)


def _statements(script: str) -> Iterator[str]:
    """`executescript` takes no parameters."""
    statement = ""
    for piece in script.split(";"):
        statement += f"{piece};"
        if sqlite3.complete_statement(statement):
            yield statement
            statement = ""
    yield statement
