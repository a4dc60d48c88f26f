"""Tensors that are cheaper to compute again than to keep until the backward pass."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

Remake = Callable[[], Any]

_NOTE = "sapwood_remake"


def transient(function: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """`function(*arguments)`. Within `forgetting_transients`, autograd keeps the arguments in its place."""
    result = function(*arguments)
    if torch.is_grad_enabled() and result._base is None and all(result is not given for given in arguments):
        sources = [_remake(argument) for argument in arguments]
        # The cache dies with the last part of the graph that needs it.
        remake = functools.cache(lambda: function(*(source() for source in sources)))
        setattr(result, _NOTE, (remake, result._version))
    return result


def forgetting_transients() -> AbstractContextManager[None]:
    return torch.autograd.graph.saved_tensors_hooks(_remake, lambda remake: remake())


def _remake(value: Any) -> Remake:
    if not isinstance(value, Tensor):
        return lambda: value
    whole = value if value._base is None else value._base
    remake: Any
    remake, version = getattr(whole, _NOTE, (None, None))
    if version != whole._version:  # no transient, or changed in place since
        return value.detach().detach
    view = (value.shape, value.stride(), value.storage_offset())
    return lambda: remake().as_strided(*view)
