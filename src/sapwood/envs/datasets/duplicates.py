"""Finding near-duplicate tasks, in time that grows with their number and not with its square."""

import itertools
import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence, Sized

import numpy as np
from numpy.typing import NDArray

from sapwood.core.task import Column, Task, comparable_data
from sapwood.envs.datasets.kinds import are_from_a_file, labels_of

SIMILARITY = 0.6  # the share of their word triples that near-duplicates have in common
FILE_TEMPLATE_SHARE = 0.02  # of a file's tasks: words that more of them share are a template
BANDS, HASHES_PER_BAND = 10, 3
_WORD = re.compile(r"\w+|[^\w\s.,;:!?'\"`\u2018-\u201f]")


def duplicate_clusters(
    tasks: Sequence[Task], columns: Sequence[Column], *, by_kind: bool = True
) -> list[list[int]]:
    """The tasks' indices, with those together that are nearly the same in any identifying column.

    With `by_kind`, the template of a rare kind of task makes no near-duplicates either.
    """
    labels = list(labels_of(tasks).values()) if by_kind else []
    template_share = FILE_TEMPLATE_SHARE if by_kind and are_from_a_file(tasks) else 1.0
    leaders = list(range(len(tasks)))

    def leader(index: int) -> int:
        while leaders[index] != index:
            leaders[index] = leaders[leaders[index]]
            index = leaders[index]
        return index

    for name in identifying(columns):
        for first, second in _similar_pairs([identity(task, name) for task in tasks], labels, template_share):
            low, high = sorted((leader(first), leader(second)))
            leaders[high] = low
    members = defaultdict(list)
    for index in range(len(tasks)):
        members[leader(index)].append(index)
    return list(members.values())


def variety(alike: Sequence[Sized]) -> float:
    """How many equally common kinds of task would be as varied as these clusters: e to their entropy."""
    total = sum(map(len, alike))
    return math.exp(-sum(len(members) / total * math.log(len(members) / total) for members in alike))


def identifying(columns: Sequence[Column]) -> list[str]:
    """The names of those columns; an empty one stands for all of a task's data."""
    return [column.name for column in columns if column.identifies] or [""]


def identity(task: Task, column: str) -> str:
    value = comparable_data(task).get(column, task.id) if column else comparable_data(task)
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True, default=str)


def _similar_pairs(
    texts: Sequence[str], labels: Sequence[Sequence[str]], template_share: float
) -> Iterator[tuple[int, int]]:
    vocabulary: defaultdict[str, int] = defaultdict(itertools.count(1).__next__)
    first_with: dict[tuple[int, ...], int] = {}
    for index, text in enumerate(texts):
        words = tuple(map(vocabulary.__getitem__, _WORD.findall(text.casefold())))
        if (first := first_with.setdefault(words, index)) != index:
            yield first, index
    indices = list(first_with.values())
    owners, triples = _triples(list(first_with))
    most = min(max(5, min(50, len(indices) // 20)), max(9, template_share * len(indices)))
    telling = _counts(triples) <= most  # a template's are left out
    for values in labels:
        _, kind, sizes = np.unique(
            [values[index] for index in indices], return_inverse=True, return_counts=True
        )
        within = _counts(_mix(triples) ^ kind[owners].astype(np.uint64))
        telling &= within <= np.maximum(5, sizes[kind[owners]] / 2)
    owners, triples = owners[telling], triples[telling]
    if not len(triples):
        return
    having, starts = np.unique(owners, return_index=True)
    bounds = [*starts.tolist(), len(triples)]

    def is_similar(a: int, b: int) -> bool:
        ours, theirs = (set(triples[bounds[i] : bounds[i + 1]].tolist()) for i in (a, b))
        return len(ours & theirs) >= max(3, SIMILARITY * len(ours | theirs))

    # MinHash: two texts agree on a band by chance only if they have much in common.
    for band in range(BANDS):
        keys = np.zeros(len(having), np.uint64)
        for salt in range(band * HASHES_PER_BAND, (band + 1) * HASHES_PER_BAND):
            keys = _mix(keys ^ np.minimum.reduceat(triples * _odd_number(salt), starts))
        _, firsts, buckets = np.unique(keys, return_index=True, return_inverse=True)
        for later in np.flatnonzero(firsts[buckets] != np.arange(len(keys))).tolist():
            if is_similar(first := firsts[buckets[later]], later):
                yield indices[having[first]], indices[having[later]]


def _triples(texts: Sequence[Sequence[int]]) -> tuple[NDArray[np.int64], NDArray[np.uint64]]:
    """Hashes of word triples, and whose they are."""
    owners = np.repeat(np.arange(len(texts)), [len(text) for text in texts])
    words = np.fromiter(itertools.chain.from_iterable(texts), np.uint64, len(owners))
    whole = owners[:-2] == owners[2:]
    owners = owners[2:][whole]
    triples = _mix(_mix(_mix(words[:-2]) ^ words[1:-1]) ^ words[2:])[whole]
    return owners, triples


def _counts(values: NDArray[np.uint64]) -> NDArray[np.int64]:
    """How often each one occurs."""
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return counts[inverse]


def _mix(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    values = values * np.uint64(0x9E3779B97F4A7C15)
    return values ^ (values >> np.uint64(32))


def _odd_number(salt: int) -> np.uint64:
    return np.uint64(pow(0xBF58476D1CE4E5B9, salt + 1, 1 << 64))
