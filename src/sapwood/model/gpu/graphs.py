"""CUDA graphs, which launch the hundreds of small kernels of a pass in one call."""

import contextlib
import gc
import itertools
import threading
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

Work = Callable[[Tensor], Tensor]

_one_at_a_time = threading.Lock()  # for the whole process, in which roles sample on threads of their own


@dataclass(frozen=True)
class _Graph:
    graph: torch.cuda.CUDAGraph
    inputs: Tensor
    output: Tensor


class Graphs:
    """Replays a model's work on a vector of inputs, from one graph for each length of it."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._graphs: dict[int, _Graph] = {}
        self._addresses: list[int] = []  # of the weights, as the graphs know them
        self._stream = torch.cuda.Stream()

    def follow_weights(self) -> None:
        """Drop the graphs if any weight has moved. One that changes in place needs nothing."""
        tensors = itertools.chain(self._model.parameters(), self._model.buffers())
        addresses = [tensor.data_ptr() for tensor in tensors]
        if addresses != self._addresses:
            self._addresses = addresses
            self._graphs.clear()

    def run(self, work: Work, inputs: Tensor) -> Tensor:
        """`inputs` are on the host. The result lasts until the next call, as the graphs share memory."""
        known = self._graphs.get(len(inputs))
        if known:
            known.inputs.copy_(inputs, non_blocking=True)
            known.graph.replay()
            return known.output
        # The first run also compiles kernels and allocates the cache, which a capture must not.
        inputs = inputs.cuda()
        output = work(inputs)
        self._graphs[len(inputs)] = self._capture(work, inputs)
        return output

    def _capture(self, work: Work, inputs: Tensor) -> _Graph:
        graph = torch.cuda.CUDAGraph()
        pool = next((known.graph.pool() for known in self._graphs.values()), None)
        with _one_at_a_time, _without_collection(), torch.cuda.stream(self._stream):
            torch.cuda.empty_cache()  # a capture cannot take over the blocks that the learner has freed
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                output = work(inputs)
            finally:
                graph.capture_end()
        return _Graph(graph, inputs, output)


def waits_for_the_device(work: Callable[[], object]) -> bool:
    """Say whether the host waits for a result within `work`, as some models do to route their experts.

    No graph can hold such work, and a capture that fails leaves torch's allocator in disorder.
    """
    with _one_at_a_time, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        mode = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("warn")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    return any("called a synchronizing" in str(warning.message) for warning in caught)


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """Freeing an old graph would break the capture of a new one."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
