"""Splitting tasks that came without splits."""

import random
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import TypeAdapter

from sapwood.core.errors import InputError
from sapwood.core.task import Column, Split, Task
from sapwood.envs.duplicates import clusters, identifying, identity

SPLIT_NAMES: dict[str, Split] = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["dev", "development"], "dev"),
    **dict.fromkeys(["validation", "valid", "val"], "validation"),
    **dict.fromkeys(["test", "testing", "eval"], "test"),
}
# The share of each held-out split, and the most tasks that it takes.
HELD_OUT: dict[Split, tuple[float, int]] = {
    "test": (0.2, 1000),
    "validation": (0.05, 500),
    "dev": (0.05, 500),
}


def split_tasks(tasks: Sequence[Task], columns: Sequence[Column], *, with_test: bool = True) -> list[Task]:
    """Near-duplicates stay together. The order is by a hash of content, not by the file's."""
    if len(given := {task.split for task in tasks}) > 1:
        stand_in = next(name for name in HELD_OUT if name in given) if with_test else "test"
        return [Task(t.id, t.data, "test") if t.split == stand_in else t for t in tasks]
    column = identifying(columns)[0]
    hashes = [zlib.crc32(identity(task, column).encode(errors="replace")) for task in tasks]
    owed = quotas(len(tasks), with_test=with_test)
    splits: list[Split] = ["train"] * len(tasks)
    ordered = sorted(clusters(tasks, columns), key=lambda members: min(hashes[i] for i in members))
    largest = max(ordered, key=len)  # always trains, so that something does
    for members in ordered:
        if members is not largest and (split := next((s for s in owed if owed[s] > 0), None)):
            owed[split] -= len(members)
            for index in members:
                splits[index] = split
    return [Task(task.id, task.data, split) for task, split in zip(tasks, splits, strict=True)]


def quotas(count: int, *, with_test: bool = True) -> dict[Split, int]:
    """How many of so many tasks each held-out split takes."""
    owed = {name: min(most, int(share * count)) for name, (share, most) in HELD_OUT.items()}
    owed["test"] = max(1, owed["test"]) if with_test else 0
    return owed


def split_by_hash(key: str) -> Split:
    """For tasks that must keep their split while others come and go."""
    place = zlib.crc32(key.encode()) / 2**32
    for name, (share, _) in HELD_OUT.items():
        if (place := place - share) < 0:
            return name
    return "train"


@dataclass(frozen=True)
class Splits:
    """The file of `env.splits`."""

    format: Literal[1]
    ids: dict[Split, list[str]]


def resplit(tasks: Sequence[Task], path: Path) -> list[Task]:
    """A task that the file does not list is left out."""
    try:
        listed = TypeAdapter(Splits).validate_json(path.read_text("utf-8-sig")).ids
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it has another form"
        raise InputError(
            f"Cannot read env.splits, {path}: {cause}. "
            f'Give a file like {{"format": 1, "ids": {{"test": ["7"]}}}}.',
            "tasks",
        ) from None
    unplaced, placed = {task.id: task for task in tasks}, []
    for split, ids in sorted(listed.items()):
        for name in ids:
            if not (task := unplaced.pop(name, None)):
                raise InputError(
                    f"{path} lists {name!r:.80} twice, or it is no task. Mend the file.", "tasks"
                )
            placed.append(Task(name, task.data, split))
    return placed


def generated(draw: Callable[[random.Random], Mapping[str, Any]], count: int) -> Iterator[Task]:
    """`count` different tasks, yet to be split."""
    rng, seen = random.Random(0), set[str]()
    while len(seen) < count:
        if str(data := draw(rng)) not in seen:
            seen.add(str(data))
            yield Task(str(len(seen)), data)
