"""Reads JSON and JSON Lines. People give either the other's suffix, so one reader takes both."""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from sapwood.envs.datasets.splits import SPLIT_NAMES
from sapwood.envs.files.rows import Record, bad_file, read_text

_GAP = re.compile(r"[\s\ufeff,]*")  # between two values; files that were joined have a BOM there
# The keys under which a file may hold its list of tasks. The vaguer ones count only for a list of objects.
_WRAPPERS = {"data", "tasks", "rows", "examples", "items", "records"}
_WRAPPERS_OF_OBJECTS = {*_WRAPPERS, "instances", "problems", "results", "samples", "questions", "dataset"}
_FIELDS_OF_A_TASK = {"question", "prompt", "context", "passage", "article", "story"}


def read_json(path: Path) -> list[Record]:
    """A record for each value in the file, or for each task within its only value."""
    values = list(_top_level_values(path, read_text(path)))
    if len(values) == 1:
        values = _unwrapped(*values[0])
    for place, value in values:
        if not isinstance(value, dict):
            raise bad_file(path, f"{place} is {value!r:.60}. Make each task a JSON object.")
    return [Record(place, value) for place, value in values if value]


def _top_level_values(path: Path, text: str) -> Iterator[tuple[str, Any]]:
    decoder = json.JSONDecoder()
    line = 1
    start = 0
    end = 0
    while (gap := _GAP.match(text, end)) and gap.end() < len(text):
        line += text.count("\n", start, gap.end())
        start = gap.end()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise bad_file(path, f"line {error.lineno} is not valid JSON ({error.msg}). Fix it.") from None
        except (RecursionError, ValueError):
            raise bad_file(path, f"line {line} is nested too deeply, or has a huge number. Fix it.") from None
        yield f"line {line}", value


def _unwrapped(place: str, value: Any) -> list[tuple[str, Any]]:
    """The tasks in a list, in {"data": [...]}, or in {"train": [...], "test": [...]}, or under their ids."""
    if isinstance(value, list):
        return [(f"item {number}", item) for number, item in enumerate(value, 1)]
    if not isinstance(value, dict):
        return [(place, value)]
    lists = {key: items for key, items in value.items() if isinstance(items, list)}
    if lists and lists.keys() == value.keys() <= SPLIT_NAMES.keys():
        return [
            (f"{split} {item_place}", item | {"split": split} if isinstance(item, dict) else item)
            for split, items in lists.items()
            for item_place, item in _unwrapped(place, items)
        ]
    if any(map(_is_a_chat, lists.values())):  # one task, whose list holds its messages
        return [(place, value)]
    if len(lists) == 1 and (lists.keys() <= _WRAPPERS or len(value) == 1):
        return _unwrapped(place, *lists.values())
    wrapped = [
        items for key, items in lists.items() if key.lower() in _WRAPPERS_OF_OBJECTS and _are_objects(items)
    ]
    if len(wrapped) == 1 and _FIELDS_OF_A_TASK.isdisjoint(value):
        return _unwrapped(place, wrapped[0])
    if _are_under_ids(value):
        return [(f"item {key}", {"id": key} | item) for key, item in value.items()]
    return [(place, value)]


def _is_a_chat(items: list[Any]) -> bool:
    if not items or not isinstance(items[0], dict):
        return False
    return "role" in items[0] or items[0].keys() >= {"from", "value"}


def _are_objects(items: Collection[Any]) -> bool:
    return bool(items) and all(isinstance(item, dict) for item in items)


def _are_under_ids(value: Mapping[str, Any]) -> bool:
    """Whether each key is the id of a task, as in PubMedQA."""
    if len(value) < 2 or not _are_objects(value.values()):
        return False
    # Unlike the fields of one task, tasks have names in common.
    shared_names = set.intersection(*map(set, value.values()))
    return len(shared_names) > 1 and any(map(str.isdigit, "".join(value)))
