"""One pass's convolutions and delta rules, from wherever the states before it can be had."""

import abc
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.utils.checkpoint import checkpoint

from sapwood.model.hardware import tensor_on
from sapwood.model.recurrent.delta_rule import delta_rule
from sapwood.model.recurrent.segments import Segments


class Scan(abc.ABC):
    """A layer widens its inputs by `scanned`, runs its recurrences on those rows, and ends with `own`."""

    def __init__(self, segments: Segments, device: torch.device) -> None:
        self._segments = segments
        self._device = device
        self._rows = self._tensor(segments.rows)
        cells = np.flatnonzero(segments.rows >= 0)
        self._cells = self._tensor(cells[segments.rows.ravel()[cells].argsort()])  # of each row
        self._level_parents = [self._tensor(parents) for parents in segments.level_parents]
        self._kept_rows = self._tensor(segments.kept_rows)
        self._kept_segments = self._tensor(segments.kept_segments)
        self._windows: dict[int, Tensor] = {}  # by their size

    def scanned(self, name: object, x: Tensor) -> Tensor:
        """Return the rows that the scan covers, given those of the pass."""
        return x

    def own(self, y: Tensor) -> Tensor:
        """Return the rows of the pass, given those that the scan covers."""
        return y

    def convolve(self, convolution: nn.Conv1d, x: Tensor) -> Tensor:
        """Apply a causal, depthwise convolution to [rows, channels]. Its state is its last few inputs."""
        taps = convolution.weight.squeeze(1).T  # [size, channels], the oldest first
        size = len(taps)
        earlier = self._starts(convolution, x.new_empty(0, size - 1, x.shape[1]))
        inputs = torch.cat([x, earlier.flatten(0, 1)])
        windows = self._windows_of(size)
        if len(self._kept_rows):
            self._keep(convolution, inputs[windows[1:, self._kept_rows].T])
        total = _without_intermediates(_weighted_sum, inputs, windows, taps)
        return total if convolution.bias is None else total + convolution.bias

    def delta_rule(self, name: object, query: Tensor, key: Tensor, value: Tensor, gates: Tensor) -> Tensor:
        """All are [rows, heads, width]. `gates` has `log_alpha` and `beta`. The result is like `value`."""
        like = value.new_empty((0, *key.shape[1:], value.shape[2]), dtype=torch.float32)
        return _without_intermediates(
            self._delta_rule, name, self._starts(name, like), query, key, value, gates
        )

    def _delta_rule(self, name: object, states: Tensor, *inputs: Tensor) -> Tensor:
        with torch.autocast(self._device.type, enabled=False):  # a state sums up thousands of tokens
            # Padding is row -1, which is one of zeros.
            query, key, value, gates = (
                pad(x.float(), (0, 0, 0, 0, 0, 1))[self._rows].transpose(1, 2) for x in inputs
            )
            log_alpha, beta = gates.split(1, 3)
            outputs, ends = delta_rule(query, key, value, log_alpha, beta, states, self._level_parents)
        if len(self._kept_segments):
            self._keep(name, (torch.cat(ends) if len(ends) > 1 else ends[0])[self._kept_segments])
        return outputs.transpose(1, 2).flatten(0, 1)[self._cells].to(inputs[2].dtype)

    def _windows_of(self, size: int) -> Tensor:
        """Return each row's ancestors and itself, [size, rows]. After the rows come the starts' inputs."""
        if size not in self._windows:
            parents = self._segments.row_parents
            rows = len(parents)
            last_of_start = rows + (~parents + 1) * (size - 1) - 1
            within_starts = rows + np.arange(len(self._segments.starts) * (size - 1)) - 1
            before = np.concatenate([np.where(parents >= 0, parents, last_of_start), within_starts])
            windows = [np.arange(rows)]
            while len(windows) < size:
                windows.insert(0, before[windows[0]])
            self._windows[size] = self._tensor(np.stack(windows))
        return self._windows[size]

    def _tensor(self, values: Any) -> Tensor:
        return tensor_on(self._device, values, torch.int64)

    @abc.abstractmethod
    def _starts(self, name: object, like: Tensor) -> Tensor:
        """Return the state at each start. `like` is an empty tensor of such states."""

    @abc.abstractmethod
    def _keep(self, name: object, states: Tensor) -> None:
        """Take the states at the kept nodes."""


def _weighted_sum(inputs: Tensor, windows: Tensor, taps: Tensor) -> Tensor:
    terms = (inputs.index_select(0, rows) * tap.float() for rows, tap in zip(windows, taps, strict=True))
    return sum(terms, start=next(terms)).to(inputs.dtype)


def _without_intermediates(function: Any, *arguments: Any) -> Tensor:
    """Have the backward pass run the function again, as its intermediates are many times its inputs."""
    if not torch.is_grad_enabled():
        return function(*arguments)
    return checkpoint(function, *arguments, use_reentrant=False, preserve_rng_state=False)
