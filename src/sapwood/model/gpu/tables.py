"""The held paths' tables of nodes, on the device. As on the host, they are only ever appended to."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from sapwood.model.cache import HeldPath
from sapwood.model.hardware import to_device

_MIN_ENTRIES = 1 << 20


@dataclass
class _PathTable:
    start: int  # in the pool
    length: int = 0  # of the path, as far as the device has it


class PathTables:
    """The tables lie end to end in one pool. When that is full, those still in use start a new one."""

    def __init__(self, device: torch.device) -> None:
        self._pool = torch.empty(0, dtype=torch.int32, device=device)
        self._used = 0
        self._tables: dict[HeldPath, _PathTable] = {}

    def addresses(self, paths: Sequence[HeldPath]) -> list[int]:
        """Return where each path's table lies, after entering the nodes that the path has gained."""
        self._make_tables(paths)
        tables = [self._tables[path] for path in paths]
        gained = [path.table[table.length : len(path.ids)] for path, table in zip(paths, tables, strict=True)]
        for path, table in zip(paths, tables, strict=True):
            table.length = len(path.ids)

        starts = np.array([table.start for table in tables])
        ends = starts + [table.length for table in tables]
        counts = [len(nodes) for nodes in gained]
        entries = np.arange(sum(counts)) + (ends - np.cumsum(counts)).repeat(counts)
        changes = np.stack([entries, np.concatenate(gained)], dtype=np.int32)
        entry, node = to_device(torch.from_numpy(changes), self._pool.device)
        self._pool[entry] = node
        return (self._pool.data_ptr() + starts * self._pool.element_size()).tolist()

    def forget(self, path: HeldPath) -> None:
        self._tables.pop(path, None)

    def _make_tables(self, paths: Sequence[HeldPath]) -> None:
        new = [path for path in paths if path not in self._tables]
        if self._used + sum(len(path.table) for path in new) > len(self._pool):
            new = [*self._tables, *new]
            self._pool = self._pool.new_empty(max(_MIN_ENTRIES, 2 * sum(len(path.table) for path in new)))
            self._used = 0
        for path in new:
            self._tables[path] = _PathTable(self._used)
            self._used += len(path.table)
