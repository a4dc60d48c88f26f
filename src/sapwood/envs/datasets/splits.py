"""Splits tasks into training and held-out ones. A stored run resumes only if its splits come out the same."""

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
from sapwood.envs.datasets.duplicates import column_text, duplicate_clusters, identifying_columns
from sapwood.envs.datasets.kinds import Indices, group_by_kind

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
    """Give each task a split, so that near-duplicates stay together and each kind of task is in each split.

    Tasks that already have several splits keep them. `version` is the recipe's `tasks_version`, whose first
    knows nothing of kinds.
    """
    if len({task.split for task in tasks}) > 1:
        return _ensure_test_split(tasks) if with_test else list(tasks)

    # The order is by a hash of content, so that the order of the file does not matter.
    column = identifying_columns(columns)[0]
    texts = [column_text(task, column) for task in tasks]
    hashes = [zlib.crc32(text.encode(errors="replace")) for text in texts]
    clusters = duplicate_clusters(tasks, columns, by_kind=version > 1)
    clusters.sort(key=lambda cluster: min(hashes[index] for index in cluster))

    # A cluster is of the kind of one task that stands for it.
    by_representative = {min(cluster, key=hashes.__getitem__): cluster for cluster in clusters}
    kinds = group_by_kind(tasks, texts, list(by_representative)) if version > 1 else []
    quota = quotas(len(tasks), with_test=with_test)
    if len(kinds) > 1:
        strata = [[by_representative[index] for index in kind] for kind in kinds]
        held_out = _hold_out_stratified(strata, quota)
    else:
        held_out = _hold_out_first(clusters, quota)
    splits = {index: split for cluster, split in held_out for index in cluster}
    return [Task(task.id, task.data, splits.get(index, "train")) for index, task in enumerate(tasks)]


def _ensure_test_split(tasks: Sequence[Task]) -> list[Task]:
    """Without a test split, the validation split becomes it, or else the dev split."""
    splits = {task.split for task in tasks}
    stand_in = next(name for name in HELD_OUT if name in splits)
    return [Task(task.id, task.data, "test") if task.split == stand_in else task for task in tasks]


def _hold_out_first(clusters: Sequence[Indices], quota: Mapping[Split, int]) -> list[tuple[Indices, Split]]:
    """Hold out the first clusters, until each split has its quota."""
    remaining = dict(quota)
    held_out = []
    largest = max(clusters, key=len)  # always trains, so that something does
    for cluster in clusters:
        if cluster is largest:
            continue
        for split in remaining:
            if remaining[split] > 0:
                remaining[split] -= len(cluster)
                held_out.append((cluster, split))
                break
    return held_out


def _hold_out_stratified(
    strata: Sequence[Sequence[Indices]], quota: Mapping[Split, int]
) -> list[tuple[Indices, Split]]:
    """Hold out the first clusters of each stratum. What rounding leaves over is carried to the next."""
    clusters = [cluster for stratum in strata for cluster in stratum]
    total = sum(map(len, clusters))
    remaining = dict.fromkeys(quota, Fraction(0))
    held_out = []
    for stratum in strata:
        sizes = list(map(len, stratum))
        # No more is carried, or one kind would make up for another that could not be parted.
        max_carry = Fraction(max(sizes))
        for split, count in quota.items():
            carry = max(-max_carry, min(max_carry, remaining[split]))
            remaining[split] = carry + Fraction(count * sum(sizes), total)
        for cluster in stratum:
            for split in remaining:
                if 2 * remaining[split] >= len(cluster):  # taking it comes closer to the quota
                    remaining[split] -= len(cluster)
                    held_out.append((cluster, split))
                    break
    has_test = any(split == "test" for _, split in held_out)
    if len(held_out) == len(clusters) or (quota["test"] and not has_test):  # there are very few clusters
        return _hold_out_first(clusters, quota)
    return held_out


def quotas(count: int, *, with_test: bool = True) -> dict[Split, int]:
    """How many of so many tasks each held-out split takes."""
    quota = {name: min(limit, int(share * count)) for name, (share, limit) in HELD_OUT.items()}
    quota["test"] = max(1, quota["test"]) if with_test else 0
    return quota


def split_by_hash(key: str) -> Split:
    """A split that depends on the key alone, for tasks that must keep theirs while others come and go."""
    position = zlib.crc32(key.encode()) / 2**32
    for name, (share, _) in HELD_OUT.items():
        position -= share
        if position < 0:
            return name
    return "train"


@dataclass(frozen=True)
class SplitsFile:
    """The file of `env.splits`."""

    format: Literal[1]
    ids: dict[Split, list[str]]


def resplit(tasks: Sequence[Task], path: Path) -> list[Task]:
    """Give the tasks the splits of a `SplitsFile`. A task that it does not list is left out."""
    try:
        listed = parse_versioned(SplitsFile, path.read_text("utf-8-sig"), path, known=1, part="tasks").ids
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it has another form"
        raise InputError(
            f"Cannot read env.splits, {path}: {cause}. "
            f'Give a file like {{"format": 1, "ids": {{"test": ["7"]}}}}.',
            "tasks",
        ) from None
    unplaced = {task.id: task for task in tasks}
    placed = []
    for split, ids in sorted(listed.items()):
        for task_id in ids:
            if task_id not in unplaced:
                raise InputError(
                    f"{path} lists {task_id!r:.80} twice, or it is no task. Fix the file.", "tasks"
                )
            placed.append(Task(task_id, unplaced.pop(task_id).data, split))
    return placed


def generate_tasks(draw: Callable[[random.Random], Mapping[str, Any]], count: int) -> Iterator[Task]:
    """Draw data until there are `count` different tasks, the same on every call. They have no splits yet."""
    # The seed is fixed, so that the tasks do not depend on a run's seed.
    rng = random.Random(0)
    seen = set[str]()
    while len(seen) < count:
        data = draw(rng)
        if str(data) not in seen:
            seen.add(str(data))
            yield Task(str(len(seen)), data)
