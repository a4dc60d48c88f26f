"""Building, changing and querying a world's states.

A state is the bytes of a SQLite database, called an image. Bytes never change, so episodes and snapshots
can share them.
"""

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
SECONDS = 10.0  # for one script or query
_ALLOWED_PRAGMAS = {"foreign_keys", "foreign_key_check", "defer_foreign_keys", "table_info"}
_INSTRUCTIONS_PER_DEADLINE_CHECK = 100_000
_NONDETERMINISTIC = re.compile(
    r"'now'|\bcurrent_(time|date)\w*|\brandomblob\b|\b(date|time|datetime|unixepoch)\(\s*\)", re.I
)

DbImage = bytes
Row = dict[str, Any]
Values = Mapping[str, Any]


class BadSql(Exception):
    """SQL in a world's own definition has failed, which is no fault of an agent's."""


def connect(image: DbImage = b"") -> sqlite3.Connection:
    """Open a copy of the image in memory."""
    db = sqlite3.connect(":memory:", check_same_thread=False)
    if image:
        db.deserialize(image)
    db.execute("PRAGMA foreign_keys = ON")
    db.row_factory = sqlite3.Row
    return db


def build(schema: str, populate: Callable[[sqlite3.Connection], None]) -> DbImage:
    """Make an image from a schema and a function that adds rows."""
    with _connect_with_deadline(b"") as db:
        db.executescript(schema)
        populate(db)
        db.commit()
        return _image_of(db)


def read(path: Path) -> DbImage:
    """Make an image from a SQLite file, which is opened read-only."""
    try:
        source = sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True)
        with closing(source), closing(connect()) as db:
            size_query = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
            (size,) = source.execute(size_query).fetchone()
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
    # Bytes 18 and 19 of the header may ask for a write-ahead log, which a database in memory cannot have.
    return image[:18] + b"\1\1" + image[20:]


def run_script(
    image: DbImage, script: str, values: Values | None = None, draw: Callable[[], int] | None = None
) -> DbImage:
    """Return the image after a script. `values` fill its parameters, and `draw` replaces SQL's `random()`."""
    if not script:
        return image
    with _connect_with_deadline(image) as db:
        if draw:
            db.create_function("random", 0, draw)
        with _confined(db):
            for statement in _statements(script):
                db.execute(statement, dict(values or {}))
            db.commit()
        return _image_of(db)


def run_patch(image: DbImage, script: str) -> DbImage:
    """Return the image after a patch's SQL. It is the same in every process, as the tasks come from it."""
    nondeterministic = _NONDETERMINISTIC.search(script)
    if nondeterministic:
        raise BadSql(f"{nondeterministic[0]} differs each time. Write a fixed value")
    # SQLite's own random() cannot be seeded, so ours takes its place.
    rng = random.Random(script)
    return run_script(image, script, draw=lambda: rng.getrandbits(63) - 2**62)


def query(image: DbImage, sql: str, values: Values | None = None) -> list[Row]:
    with _connect_with_deadline(image) as db, _confined(db):
        cursor = db.execute(sql, dict(values or {}))
        if cursor.description is None:
            raise BadSql("it is no query")
        rows = cursor.fetchmany(MAX_ROWS + 1)  # one more shows that there are too many
        if len(rows) > MAX_ROWS:
            raise BadSql(f"it gives over {MAX_ROWS:,} rows")
        return [dict(row) for row in rows]


def _image_of(db: sqlite3.Connection) -> DbImage:
    if not db.execute("SELECT 1 FROM sqlite_master").fetchone():
        raise BadSql("it leaves no table")
    return db.serialize()


@contextmanager
def _connect_with_deadline(image: DbImage) -> Iterator[sqlite3.Connection]:
    """Open a copy of the image for at most `SECONDS`, and turn SQLite's errors into `BadSql`."""
    deadline = time.monotonic() + SECONDS

    def is_overdue() -> bool:
        return time.monotonic() > deadline

    try:
        with closing(connect(image)) as db:
            db.set_progress_handler(is_overdue, _INSTRUCTIONS_PER_DEADLINE_CHECK)
            yield db
    except (sqlite3.Error, UnicodeEncodeError) as error:
        problem = f"it takes over {SECONDS:g} s" if is_overdue() else str(error)
        if "key mismatch" in problem:
            problem += ", which must point at a unique column"
        raise BadSql(problem) from None


@contextmanager
def _confined(db: sqlite3.Connection) -> Iterator[None]:
    """Keep SQL away from files and from the settings of the process, as a model may have written it."""

    def authorise(action: int, name: str | None, *_: str | None) -> int:
        is_setting = action == sqlite3.SQLITE_PRAGMA and str(name).lower() not in _ALLOWED_PRAGMAS
        if is_setting or action == sqlite3.SQLITE_ATTACH:
            return sqlite3.SQLITE_DENY
        return sqlite3.SQLITE_OK

    (page_bytes,) = db.execute("PRAGMA page_size").fetchone()
    db.execute(f"PRAGMA max_page_count = {2 * MAX_BYTES // page_bytes}")
    db.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_BYTES)
    db.set_authorizer(authorise)
    yield
    db.set_authorizer(None)


def _statements(script: str) -> Iterator[str]:
    """Split a script into its statements, since `executescript` takes no parameters."""
    statement = ""
    for piece in script.split(";"):
        statement += f"{piece};"
        # A semicolon may also stand within a string or a trigger.
        if sqlite3.complete_statement(statement):
            yield statement
            statement = ""
    yield statement
