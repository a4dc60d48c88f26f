"""Finds near-duplicate tasks, in time that grows with their number and not with its square."""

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

SIMILARITY = 0.6  # the share of their word trigrams that near-duplicates have in common
MIN_SHARED_TRIGRAMS = 3
FILE_TEMPLATE_SHARE = 0.02  # of a file's tasks: words that more of them share are a template
BANDS = 10
HASHES_PER_BAND = 3
# A trigram is a part of a template if it occurs more often than once in 20 tasks, within these bounds.
_TASKS_PER_REPEAT = 20
_MIN_REPEATS = 5
_MAX_REPEATS = 50
_MIN_REPEATS_IN_FILE = 9
_WORD = re.compile(r"\w+|[^\w\s.,;:!?'\"`\u2018-\u201f]")

_Hashes = NDArray[np.uint64]
_Indices = NDArray[np.int64]


def duplicate_clusters(
    tasks: Sequence[Task], columns: Sequence[Column], *, by_kind: bool = True
) -> list[list[int]]:
    """The tasks' indices, with those together that are nearly the same in any identifying column.

    With `by_kind`, the template of a rare kind of task makes no near-duplicates either.
    """
    labels = list(labels_of(tasks).values()) if by_kind else []
    template_share = FILE_TEMPLATE_SHARE if by_kind and are_from_a_file(tasks) else 1.0
    parents = list(range(len(tasks)))  # a union-find forest, in which a cluster's root is its first task

    def root(index: int) -> int:
        while parents[index] != index:
            parents[index] = parents[parents[index]]
            index = parents[index]
        return index

    for name in identifying_columns(columns):
        texts = [column_text(task, name) for task in tasks]
        for first, second in _similar_pairs(texts, labels, template_share):
            low, high = sorted((root(first), root(second)))
            parents[high] = low
    clusters = defaultdict(list)
    for index in range(len(tasks)):
        clusters[root(index)].append(index)
    return list(clusters.values())


def variety(clusters: Sequence[Sized]) -> float:
    """How many equally common kinds of task would be as varied as these clusters: e to their entropy."""
    total = sum(map(len, clusters))
    shares = [len(cluster) / total for cluster in clusters]
    return math.exp(-sum(share * math.log(share) for share in shares))


def identifying_columns(columns: Sequence[Column]) -> list[str]:
    """The names of the columns that tell tasks apart. An empty name stands for all of a task's data."""
    return [column.name for column in columns if column.identifies] or [""]


def column_text(task: Task, column: str) -> str:
    """The task's value in a column as a text, or all its data for an empty name."""
    value = comparable_data(task).get(column, task.id) if column else comparable_data(task)
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True, default=str)


def _similar_pairs(
    texts: Sequence[str], labels: Sequence[Sequence[str]], template_share: float
) -> Iterator[tuple[int, int]]:
    # Texts with the very same words pair up at once, and only the first of them goes on.
    vocabulary: defaultdict[str, int] = defaultdict(itertools.count(1).__next__)
    first_with: dict[tuple[int, ...], int] = {}
    for index, text in enumerate(texts):
        words = tuple(map(vocabulary.__getitem__, _WORD.findall(text.casefold())))
        first = first_with.setdefault(words, index)
        if first != index:
            yield first, index
    distinct = list(first_with.values())

    # Tasks that only share a template are no duplicates, so its trigrams are left out.
    owners, trigrams = _trigrams(list(first_with))
    is_rare = _occurrences(trigrams) <= _max_repeats(len(distinct), template_share)
    for values in labels:
        is_rare &= _is_rare_in_its_kind(owners, trigrams, [values[index] for index in distinct])
    for first, second in _minhash_pairs(owners[is_rare], trigrams[is_rare]):
        yield distinct[first], distinct[second]


def _max_repeats(text_count: int, template_share: float) -> float:
    """How often a trigram may occur without being a part of a template."""
    by_count = max(_MIN_REPEATS, min(_MAX_REPEATS, text_count // _TASKS_PER_REPEAT))
    by_share = max(_MIN_REPEATS_IN_FILE, template_share * text_count)
    return min(by_count, by_share)


def _is_rare_in_its_kind(owners: _Indices, trigrams: _Hashes, labels: Sequence[str]) -> NDArray[np.bool_]:
    """For each trigram, whether at most half of the texts with its text's label have it."""
    _, kind_of_text, kind_sizes = np.unique(labels, return_inverse=True, return_counts=True)
    kinds = kind_of_text[owners]
    occurrences = _occurrences(_mix(trigrams) ^ kinds.astype(np.uint64))
    return occurrences <= np.maximum(_MIN_REPEATS, kind_sizes[kinds] / 2)


def _minhash_pairs(owners: _Indices, trigrams: _Hashes) -> Iterator[tuple[int, int]]:
    """Pairs of texts that share most of their trigrams. `owners` has each trigram's text, in order."""
    if not len(trigrams):
        return
    texts, starts = np.unique(owners, return_index=True)
    bounds = [*starts.tolist(), len(trigrams)]

    def trigrams_of(position: int) -> set[int]:
        return set(trigrams[bounds[position] : bounds[position + 1]].tolist())

    # Two texts agree on a band of MinHashes by chance only if they have much in common. Each text is then
    # compared in full with the first of its bucket.
    for band in range(BANDS):
        keys = np.zeros(len(texts), np.uint64)
        for salt in range(band * HASHES_PER_BAND, (band + 1) * HASHES_PER_BAND):
            min_hashes = np.minimum.reduceat(trigrams * _odd_number(salt), starts)
            keys = _mix(keys ^ min_hashes)
        _, bucket_firsts, buckets = np.unique(keys, return_index=True, return_inverse=True)
        firsts = bucket_firsts[buckets]
        for later in np.flatnonzero(firsts != np.arange(len(keys))).tolist():
            if _are_similar(trigrams_of(firsts[later]), trigrams_of(later)):
                yield texts[firsts[later]], texts[later]


def _are_similar(first: set[int], second: set[int]) -> bool:
    return len(first & second) >= max(MIN_SHARED_TRIGRAMS, SIMILARITY * len(first | second))


def _trigrams(texts: Sequence[Sequence[int]]) -> tuple[_Indices, _Hashes]:
    """For every three words in a row, the index of their text and their hash."""
    owners = np.repeat(np.arange(len(texts)), [len(text) for text in texts])
    words = np.fromiter(itertools.chain.from_iterable(texts), np.uint64, len(owners))
    hashes = _mix(_mix(_mix(words[:-2]) ^ words[1:-1]) ^ words[2:])
    # The words of all texts were hashed in one row, so drop the trigrams that span two texts.
    is_within_text = owners[:-2] == owners[2:]
    return owners[2:][is_within_text], hashes[is_within_text]


def _occurrences(values: _Hashes) -> _Indices:
    """For each value, how often it occurs among them all."""
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return counts[inverse]


def _mix(values: _Hashes) -> _Hashes:
    """A multiplicative hash. Its constants decide the splits of stored runs, so they never change."""
    values = values * np.uint64(0x9E3779B97F4A7C15)
    return values ^ (values >> np.uint64(32))


def _odd_number(salt: int) -> np.uint64:
    """A multiplier for each salt. An odd one permutes the 64-bit integers."""
    return np.uint64(pow(0xBF58476D1CE4E5B9, salt + 1, 1 << 64))
