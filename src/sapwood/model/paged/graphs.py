"""CUDA graphs, which launch the thousands of small kernels of a pass in one call."""

import logging
import threading
import weakref
from collections.abc import Callable

import torch
from torch import Tensor, nn

from sapwood.core.errors import first_line

log = logging.getLogger(__name__)

Work = Callable[[Tensor], None]

_capturing = (
    threading.Lock()
)  # a process can make one capture at a time, and roles sample on their own threads
# Those that read a value on the host, as some do to route their experts.
_models_that_failed: weakref.WeakSet[nn.Module] = weakref.WeakSet()


class Graph:
    """A model's work on one tensor of inputs. A GPU captures it at its first run, and then replays it."""

    def __init__(self, model: nn.Module, inputs: Tensor) -> None:
        self._model = model
        self._inputs = inputs
        self._graph: torch.cuda.CUDAGraph | None = None

    def run(self, work: Work, inputs: Tensor) -> None:
        """`work` is the same at every call. Storing it would tie its owner's memory up in a cycle."""
        self._inputs.copy_(inputs, non_blocking=True)
        if self._graph is not None:
            self._graph.replay()
            return
        # The first run also compiles the kernels and allocates the cache, which a capture must not.
        work(self._inputs)
        if self._inputs.is_cuda and self._model not in _models_that_failed:
            self._capture(work)

    def _capture(self, work: Work) -> None:
        graph = torch.cuda.CUDAGraph()
        capture = torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local")
        try:
            # A capture that fails would leave this thread on the capture's stream.
            with _capturing, torch.cuda.stream(torch.cuda.current_stream()), capture:
                work(self._inputs)
        except RuntimeError as error:
            log.info("Decoding runs without CUDA graphs: %s.", first_line(error))
            _models_that_failed.add(self._model)
        else:
            self._graph = graph
