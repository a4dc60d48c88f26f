"""A log's bytes as lines and as JSON, with damage noted and passed over."""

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

MAX_LINE = 64_000_000
MAX_DOCUMENT = 256_000_000


def lines_of(path: Path, notes: Counter[str]) -> Iterator[str]:
    """A carriage return ends a line too, which parts a progress bar from what was printed over it."""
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


def opening(path: Path, size: int) -> str:
    try:
        with _open(path) as file:
            return file.read(size)
    except (OSError, EOFError, zlib.error):
        return ""


def parsed(text: str, *, cut: bool = False) -> Any:
    """None if it is no JSON. Of a text that is `cut` short, as much as is there."""
    try:
        return from_json(text, allow_partial=cut)
    except (ValueError, TypeError):
        try:
            return json.loads(text)  # slower, but it takes stray surrogates
        except (ValueError, RecursionError):
            return None


def document(path: Path, notes: Counter[str]) -> Any:
    if len(text := opening(path, MAX_DOCUMENT + 1)) > MAX_DOCUMENT:
        raise InputError(f"{path} is one JSON value of over {MAX_DOCUMENT:,} characters. Use JSON Lines.")
    if (value := parsed(text)) is None:
        notes[f"{path.name} is cut short or damaged, and was read as far as it could be"] += 1
        return parsed(text, cut=True)
    return value


def records(path: Path, notes: Counter[str]) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """The objects of JSON Lines, or of one JSON list, each with its place."""
    name = path.name
    if opening(path, 1000).lstrip().startswith("["):
        items = document(path, notes)
        numbered = enumerate(items if isinstance(items, list) else (), 1)
        yield from ((f"{name}:item {number}", item) for number, item in numbered if isinstance(item, dict))
        return
    for number, line in enumerate(lines_of(path, notes), 1):
        if isinstance(value := parsed(line.lstrip("\ufeff").rstrip(", \n")), dict):
            yield f"{name}:{number}", value
        elif line.strip(" \t\n\x1a\ufeff"):
            notes[f"Lines of {name} that are cut short or no JSON object, and were left out"] += 1


@contextlib.contextmanager
def _open(path: Path) -> Iterator[IO[str]]:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    with opener(path, "rb") as file, open_text(file, errors="replace") as text:
        yield text
