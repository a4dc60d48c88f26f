"""The same arithmetic in float32, arranged for a CPU. Only our own instance of a model is changed."""

from typing import Any

from sapwood.model.cpu.heap import keep_freed_memory
from sapwood.model.cpu.layers import use_lean_layers
from sapwood.model.cpu.linear import use_fast_linears


def tune_for_cpu(model: Any) -> None:
    """Swap in the faster allocator, norms, MLPs and linear layers."""
    keep_freed_memory()
    use_lean_layers(model)
    use_fast_linears(model)
    # Else each pass would fill a gradient as large as the vocabulary, for the few tokens that it saw.
    model.get_input_embeddings().sparse = True
