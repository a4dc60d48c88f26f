"""JSON and JSON Lines. People give either the other's suffix, so one reader takes both."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sapwood.envs.files.rows import Record, bad_file, read_text
from sapwood.envs.splits import SPLIT_NAMES

_GAP = re.compile(r"[\s\ufeff,]*")
_WRAPPERS = {"data", "tasks", "rows", "examples", "items", "records"}


def read_json(path: Path) -> list[Record]:
    values = list(_top_level_values(path, read_text(path)))
    if len(values) == 1:
        values = _unwrapped(*values[0])
    for place, value in values:
        if not isinstance(value, dict):
            raise bad_file(path, f"{place} is {value!r:.60}. Make each task a JSON object.")
    return [Record(place, value) for place, value in values if value]


def _top_level_values(path: Path, text: str) -> Iterator[tuple[str, Any]]:
    decoder, line, last, end = json.JSONDecoder(), 1, 0, 0
    while (gap := _GAP.match(text, end)) and (start := gap.end()) < len(text):
        line, last = line + text.count("\n", last, start), start
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise bad_file(path, f"line {error.lineno} is not valid JSON ({error.msg}). Mend it.") from None
        except (RecursionError, ValueError):
            raise bad_file(
                path, f"line {line} is nested too deeply, or has a huge number. Mend it."
            ) from None
        yield f"line {line}", value


def _unwrapped(place: str, value: Any) -> list[tuple[str, Any]]:
    """The tasks in a list, in {"data": [...]}, or in {"train": [...], "test": [...]}."""
    if isinstance(value, list):
        return [(f"item {number}", item) for number, item in enumerate(value, 1)]
    lists = {k: v for k, v in value.items() if isinstance(v, list)} if isinstance(value, dict) else {}
    if lists and lists.keys() == value.keys() <= SPLIT_NAMES.keys():
        return [
            (f"{split} {inner}", item | {"split": split} if isinstance(item, dict) else item)
            for split, items in lists.items()
            for inner, item in _unwrapped(place, items)
        ]
    is_chat = any(isinstance(item, dict) and "role" in item for items in lists.values() for item in items[:1])
    if len(lists) == 1 and (lists.keys() <= _WRAPPERS or len(value) == 1) and not is_chat:
        return _unwrapped(place, *lists.values())
    return [(place, value)]
