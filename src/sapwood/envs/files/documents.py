"""JSON and JSON Lines. People give either the other's suffix, so one reader takes both."""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from sapwood.envs.datasets.splits import SPLIT_NAMES
from sapwood.envs.files.rows import Record, bad_file, read_text

_GAP = re.compile(r"[\s\ufeff,]*")
_WRAPPERS = {"data", "tasks", "rows", "examples", "items", "records"}
_WRAPPERS_OF_OBJECTS = {*_WRAPPERS, "instances", "problems", "results", "samples", "questions", "dataset"}
_PASSAGES = {"context", "passage", "article", "story"}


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
    """The tasks in a list, in {"data": [...]}, or in {"train": [...], "test": [...]}, or under their ids."""
    if isinstance(value, list):
        return [(f"item {number}", item) for number, item in enumerate(value, 1)]
    lists = {k: v for k, v in value.items() if isinstance(v, list)} if isinstance(value, dict) else {}
    if lists and lists.keys() == value.keys() <= SPLIT_NAMES.keys():
        return [
            (f"{split} {inner}", item | {"split": split} if isinstance(item, dict) else item)
            for split, items in lists.items()
            for inner, item in _unwrapped(place, items)
        ]
    firsts = [item for items in lists.values() for item in items[:1] if isinstance(item, dict)]
    is_chat = any("role" in item or item.keys() >= {"from", "value"} for item in firsts)
    if len(lists) == 1 and (lists.keys() <= _WRAPPERS or len(value) == 1) and not is_chat:
        return _unwrapped(place, *lists.values())
    if not isinstance(value, dict) or is_chat:
        return [(place, value)]
    wrapped = [
        items for key, items in lists.items() if key.lower() in _WRAPPERS_OF_OBJECTS and _are_objects(items)
    ]
    if len(wrapped) == 1 and not value.keys() & {"question", "prompt", *_PASSAGES}:
        return _unwrapped(place, wrapped[0])
    if _are_under_ids(value):
        return [(f"item {key}", {"id": key} | item) for key, item in value.items()]
    return [(place, value)]


def _are_objects(items: Collection[Any]) -> bool:
    return bool(items) and all(isinstance(item, dict) for item in items)


def _are_under_ids(value: Mapping[str, Any]) -> bool:
    """As PubMedQA's are. Unlike the fields of one task, they have names in common."""
    if len(value) < 2 or not _are_objects(value.values()):
        return False
    return len(set.intersection(*map(set, value.values()))) > 1 and any(map(str.isdigit, "".join(value)))
