"""Activations that are cheaper to compute again than to keep until the backward pass.

This is gradient checkpointing for single operations. `recomputable` marks a result with the recipe for it,
and within `recomputing_in_backward`, an operation that would save that result saves the recipe instead.
"""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

Thunk = Callable[[], Any]

_ATTRIBUTE = "sapwood_recompute"


def recomputable(function: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """Return `function(*arguments)`, marked so that autograd may keep the arguments in its place."""
    result = function(*arguments)
    if not torch.is_grad_enabled():
        return result
    # A view, or an argument that is passed through, has no memory of its own to free.
    if result._base is None and all(result is not argument for argument in arguments):
        thunks = [_as_thunk(argument) for argument in arguments]
        mark_recomputable(result, lambda: function(*(thunk() for thunk in thunks)))
    return result


def mark_recomputable(result: Tensor, recompute: Thunk) -> None:
    # The cache dies with the last part of the graph that needs it.
    setattr(result, _ATTRIBUTE, (functools.cache(recompute), result._version))


def recomputing_in_backward() -> AbstractContextManager[None]:
    """Have autograd save, of each `recomputable` tensor, only the way to compute it."""
    return torch.autograd.graph.saved_tensors_hooks(_as_thunk, lambda thunk: thunk())


def _as_thunk(value: Any) -> Thunk:
    """Return a function that gives the value back, and that does not hold it if it can be recomputed."""
    if not isinstance(value, Tensor):
        return lambda: value
    base = value if value._base is None else value._base
    recompute: Any
    recompute, version = getattr(base, _ATTRIBUTE, (None, None))
    if version != base._version:  # it is not marked, or was changed in place since
        detached = value.detach()  # or a saved output would hold the graph that holds it
        return detached.detach
    view = (value.shape, value.stride(), value.storage_offset())
    return lambda: recompute().as_strided(*view)
