"""Reading a log's file as lines or as JSON. Damage is skipped, and counted in `notes`."""

import contextlib
import gzip
import json
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from pydantic_core import from_json

from sapwood.core.errors import InputError
from sapwood.core.text import open_text
from sapwood.logs.values import to_list

MAX_LINE = 64_000_000
MAX_DOCUMENT = 256_000_000
_START = 1000  # characters, which are enough to tell a file's form


def read_lines(path: Path, notes: Counter[str]) -> Iterator[str]:
    """Yield a file's lines. A carriage return ends one too, which parts a progress bar from what follows."""
    try:
        with _open(path) as file:
            while line := file.readline(MAX_LINE):
                if len(line) == MAX_LINE:
                    raise InputError(f"{path} has a line of over {MAX_LINE:,} characters. Leave it out.")
                yield line
    except (EOFError, zlib.error, gzip.BadGzipFile):
        notes[f"{path.name} is cut short or damaged, and was read up to there"] += 1
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check the file.") from None


def read_start(path: Path, size: int = _START) -> str:
    """Return a file's first `size` characters, or none if it cannot be read."""
    try:
        with _open(path) as file:
            return file.read(size)
    except (OSError, EOFError, zlib.error):
        return ""


def parse_json(text: str, *, cut: bool = False) -> Any:
    """Return the value, or None if it is no JSON. Of a text that is `cut` short, return what is there."""
    try:
        return from_json(text, allow_partial=cut)
    except (ValueError, TypeError):
        try:
            return json.loads(text)  # slower, but it takes stray surrogates
        except (ValueError, RecursionError):
            return None


def read_document(path: Path, notes: Counter[str]) -> Any:
    """Read a file that is one JSON value, as far as it goes."""
    text = read_start(path, MAX_DOCUMENT + 1)
    if len(text) > MAX_DOCUMENT:
        raise InputError(f"{path} is one JSON value of over {MAX_DOCUMENT:,} characters. Use JSON Lines.")
    value = parse_json(text)
    if value is None:
        notes[f"{path.name} is cut short or damaged, and was read as far as it could be"] += 1
        return parse_json(text, cut=True)
    return value


def read_records(path: Path, notes: Counter[str]) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Yield the objects of JSON Lines, or of one JSON list, each with its place in the file."""
    name = path.name
    if read_start(path).lstrip().startswith("["):
        for number, item in enumerate(to_list(read_document(path, notes)), 1):
            if isinstance(item, dict):
                yield f"{name}:item {number}", item
        return
    for number, line in enumerate(read_lines(path, notes), 1):
        # Files that were joined have a byte order mark within, and a pasted list has its commas.
        value = parse_json(line.lstrip("\ufeff").rstrip(", \n"))
        if isinstance(value, dict):
            yield f"{name}:{number}", value
        elif line.strip(" \t\n\x1a\ufeff"):
            notes[f"Lines of {name} that are cut short or no JSON object, and were left out"] += 1


@contextlib.contextmanager
def _open(path: Path) -> Iterator[IO[str]]:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    with opener(path, "rb") as file, open_text(file, errors="replace") as text:
        yield text
