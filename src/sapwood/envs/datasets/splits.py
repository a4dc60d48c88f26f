"""Splitting tasks that came without splits."""

import random
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any, Literal

from sapwood.core.errors import InputError
from sapwood.core.task import Column, Split, Task
from sapwood.core.versioned import parse_versioned
from sapwood.envs.datasets.duplicates import duplicate_clusters, identifying, identity
from sapwood.envs.datasets.kinds import Group, kinds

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


def split_tasks(
    tasks: Sequence[Task], columns: Sequence[Column], *, with_test: bool = True, version: int = 2
) -> list[Task]:
    """Near-duplicates stay together. The order is by a hash of content, not by the file's."""
    if len(given := {task.split for task in tasks}) > 1:
        stand_in = next(name for name in HELD_OUT if name in given) if with_test else "test"
        return [Task(t.id, t.data, "test") if t.split == stand_in else t for t in tasks]
    texts = [identity(task, identifying(columns)[0]) for task in tasks]
    hashes = [zlib.crc32(text.encode(errors="replace")) for text in texts]
    alike = duplicate_clusters(tasks, columns, by_kind=version > 1)
    ordered = sorted(alike, key=lambda members: min(hashes[i] for i in members))
    owed = quotas(len(tasks), with_test=with_test)
    by_leader = {min(members, key=hashes.__getitem__): members for members in ordered}
    strata = kinds(tasks, texts, list(by_leader)) if version > 1 else []
    if len(strata) > 1:
        held_out = _from_each_kind([[by_leader[leader] for leader in stratum] for stratum in strata], owed)
    else:
        held_out = _from_one_kind(ordered, owed)
    splits = {index: split for members, split in held_out for index in members}
    return [Task(task.id, task.data, splits.get(index, "train")) for index, task in enumerate(tasks)]


def _from_one_kind(ordered: Sequence[Group], quota: Mapping[Split, int]) -> list[tuple[Group, Split]]:
    """The first clusters, until each split has its quota."""
    owed, held_out = dict(quota), []
    largest = max(ordered, key=len)  # always trains, so that something does
    for members in ordered:
        if members is not largest and (split := next((s for s in owed if owed[s] > 0), None)):
            owed[split] -= len(members)
            held_out.append((members, split))
    return held_out


def _from_each_kind(
    strata: Sequence[Sequence[Group]], quota: Mapping[Split, int]
) -> list[tuple[Group, Split]]:
    """The first clusters of each stratum. What rounding leaves over is carried to the next."""
    everything = [members for stratum in strata for members in stratum]
    total = sum(map(len, everything))
    owed = dict.fromkeys(quota, Fraction(0))
    held_out = []
    for stratum in strata:
        sizes = list(map(len, stratum))
        # No more is carried, or one kind would make up for another that could not be parted.
        carried = Fraction(max(sizes))
        for split, count in quota.items():
            owed[split] = max(-carried, min(carried, owed[split])) + Fraction(count * sum(sizes), total)
        for members in stratum:
            if taker := next((split for split in owed if 2 * owed[split] >= len(members)), None):
                owed[taker] -= len(members)
                held_out.append((members, taker))
    has_test = any(split == "test" for _, split in held_out)
    if len(held_out) == len(everything) or (quota["test"] and not has_test):  # there are very few clusters
        return _from_one_kind(everything, quota)
    return held_out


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
class SplitsFile:
    """The file of `env.splits`."""

    format: Literal[1]
    ids: dict[Split, list[str]]


def resplit(tasks: Sequence[Task], path: Path) -> list[Task]:
    """A task that the file does not list is left out."""
    try:
        listed = parse_versioned(SplitsFile, path.read_text("utf-8-sig"), path, known=1, part="tasks").ids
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


def generate_tasks(draw: Callable[[random.Random], Mapping[str, Any]], count: int) -> Iterator[Task]:
    """`count` different tasks, yet to be split."""
    rng, seen = random.Random(0), set[str]()
    while len(seen) < count:
        if str(data := draw(rng)) not in seen:
            seen.add(str(data))
            yield Task(str(len(seen)), data)
