"""Reading stored records that have a `format` number, and refusing those of a later release."""

import json
from pathlib import Path
from typing import TypeVar

from pydantic import TypeAdapter

from sapwood.core.errors import InputError, Part

Record = TypeVar("Record")


def read_versioned(kind: type[Record], path: Path, known: int, fix: str) -> Record:
    """Read a JSON file as a `kind`. `fix` tells the user what to do if the file is damaged."""
    try:
        return parse_versioned(kind, path.read_text(encoding="utf-8-sig"), path, known)
    except (OSError, ValueError):
        raise InputError(f"{path} is damaged. {fix}") from None


def parse_versioned(
    kind: type[Record], text: str, source: str | Path, known: int, part: Part = "configuration"
) -> Record:
    """Parse JSON text as a `kind`, or raise `ValueError` if it is not one."""
    try:
        values = json.loads(text)
        # The format is checked first, as a later one may have other fields.
        refuse_later_format(source, values["format"], known, part)
    except (KeyError, TypeError, RecursionError):
        raise ValueError("it is no JSON object with a format") from None
    return TypeAdapter(kind).validate_python(values)


def refuse_later_format(source: str | Path, found: int, known: int, part: Part = "configuration") -> None:
    """Raise `InputError` if a later release of Sapwood wrote `source`."""
    if found > known:
        raise InputError(
            f"{source} has format {found}, and this Sapwood reads {known}. Upgrade Sapwood.", part
        )
