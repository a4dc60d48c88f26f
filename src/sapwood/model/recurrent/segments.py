"""Cuts the chains of a pass into segments: short runs of nodes that no branch leaves but at their end."""

import bisect
import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sapwood.model.chain import Chain, nodes_of

MAX_LENGTH = 64  # a segment costs the square of its length, and each costs a step of a loop

Indices = NDArray[np.int64]


class _Run(NamedTuple):
    first_row: int
    length: int
    parent: int  # among the segments of the level before, or in the first level among the starts


@dataclass(frozen=True)
class Segments:
    """Segments are in the order of their *levels*. A level's parents are all in the level before it."""

    starts: list[int]  # the nodes outside the pass, or the root, from whose states it goes on
    row_parents: Indices  # [rows]: a row, or `~n` for start `n`
    rows: Indices  # [segments, length], padded with -1
    level_parents: list[Indices]
    kept_rows: Indices  # of the nodes whose states are wanted
    kept_segments: Indices  # which end in those


def cut(chains: Sequence[Chain], kept: Collection[int] = ()) -> Segments:
    nodes = nodes_of(chains).tolist()
    row_of = dict(zip(nodes, range(len(nodes)), strict=True))
    first_rows = [0, *itertools.accumulate(chain.count for chain in chains)]
    parents = [chain.parent for chain in chains]
    starts = list(dict.fromkeys(parent for parent in parents if parent not in row_of))
    start_of = {node: index for index, node in enumerate(starts)}
    row_parents = np.arange(len(nodes)) - 1
    row_parents[first_rows[:-1]] = [row_of[node] if node in row_of else ~start_of[node] for node in parents]

    # A segment ends wherever its state is needed: at a fork, at the end of a chain, and at a kept node.
    needed = [row_of[node] + 1 for node in (*parents, *kept) if node in row_of]
    ends = sorted({*needed, *first_rows})
    levels: list[list[_Run]] = []
    place_after: dict[int, tuple[int, int]] = {}  # the level and the index of a segment, by its last row
    for index in sorted(range(len(chains)), key=lambda index: len(chains[index].path) - chains[index].count):
        row = first_rows[index]
        while row < first_rows[index + 1]:
            end = min(row + MAX_LENGTH, ends[bisect.bisect_right(ends, row)])
            before = int(row_parents[row])
            parent_level, parent = place_after[before] if before >= 0 else (-1, ~before)
            level = parent_level + 1
            if level == len(levels):
                levels.append([])
            place_after[end - 1] = (level, len(levels[level]))
            levels[level].append(_Run(row, end - row, parent))
            row = end

    firsts, lengths, segment_parents = np.array([segment for level in levels for segment in level]).T
    places = np.arange(lengths.max())
    level_starts = np.cumsum([0, *map(len, levels)])
    kept_rows = [row_of[node] for node in kept]
    kept_segments = [level_starts[level] + index for level, index in map(place_after.__getitem__, kept_rows)]
    return Segments(
        starts,
        row_parents,
        np.where(places < lengths[:, None], firsts[:, None] + places, -1),
        np.split(segment_parents, level_starts[1:-1]),
        np.array(kept_rows, np.int64),
        np.array(kept_segments, np.int64),
    )


def back_to_the_root(chains: Sequence[Chain]) -> list[Chain]:
    """Return chains that cover these chains' whole paths, each node once."""
    is_covered = np.zeros(1 + max(int(chain.path.max()) for chain in chains), bool)
    whole = []
    for chain in chains:
        whole.append(Chain(chain.path, int(np.count_nonzero(~is_covered[chain.path]))))
        is_covered[chain.path] = True
    return [chain for chain in whole if chain.count]
