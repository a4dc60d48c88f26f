"""Gives a network the GPU's own kernels, each only if it gives what the plain way gives on these weights.

The kernels need Triton and a C compiler. So they are imported late, and any failure leaves the plain way.
"""

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from sapwood.core.errors import first_line
from sapwood.model.gpu.layers import UnroundedHead, use_lean_adapters, use_own_attention
from sapwood.model.hardware import is_out_of_memory
from sapwood.model.head import Head
from sapwood.model.lean import use_lean_layers
from sapwood.model.network import Network
from sapwood.model.passes import TreePasses, hidden_states
from sapwood.model.probe import (
    computes_the_same,
    is_close,
    probe_logits,
    probe_sequences,
    tracking_embeddings,
)

if TYPE_CHECKING:
    from sapwood.model.gpu.passes import PassRunner

log = logging.getLogger(__name__)

_PREFIX = 150  # tokens, which fill several tiles
_BRANCH = 50
_GRADIENT_SLACK = 4  # a gradient has passed through the model twice
_DECODED = 3


def tune_for_gpu(network: Network, *, with_layers: bool) -> Network:
    """Swap in our attention and, `with_layers`, the lean norms, MLPs, adapters and output layer."""
    if not network.on_tree:
        return network
    with _or_else("Attention runs in dense blocks"):
        from sapwood.model.gpu.attention import SparseAttention

        sparse = replace(network, sparse_attention=SparseAttention)
        _check_both_passes(sparse, _outputs_and_gradient(network))
        network = sparse
    if not with_layers or not network.sparse_attention:
        return network

    with _or_else("The model keeps its own layers"):
        _use_our_layers(network)
    if isinstance(network.head, Head) and network.hardware.dtype == torch.bfloat16:
        unrounded = replace(network, head=UnroundedHead(**vars(network.head)))
        if computes_the_same(unrounded, probe_logits(network)):  # it needs torch 2.8
            return unrounded
    return network


def pass_runner(network: Network) -> "PassRunner | None":
    """Return what runs the sampler's passes through our kernels, from graphs if the model allows that."""
    ids, _ = probe_sequences(network, _PREFIX, _BRANCH)
    with _or_else("The sampler's attention runs in dense blocks"):
        from sapwood.model.gpu.passes import PassRunner

        runner = PassRunner(network)
        if not network.hardware.is_cpu:  # where tests run the kernels in Triton's interpreter
            runner.use_graphs_if_possible()
        expected = hidden_states(TreePasses(network, len(ids)), ids, [len(ids)])
        ours = hidden_states(runner.passes(len(ids)), ids, [len(ids) - _DECODED] + [1] * _DECODED)
        # The last rows are compared apart, or the many others would hide a fault in decoding.
        for rows in (slice(-_DECODED), slice(-_DECODED, None)):
            _check_same(ours[rows], expected[rows], network)
        return runner
    return None


def _use_our_layers(network: Network) -> None:
    from sapwood.model.gpu.kernels.rows import row_kernels

    model = network.model
    expected = _outputs_and_gradient(network)
    untouched = [module for module in model.modules() if "forward" not in vars(module)]
    try:
        kernels = row_kernels(network.hardware.dtype)
        use_lean_adapters(model)
        use_lean_layers(model, kernels, network.hardware.dtype)
        use_own_attention(model, kernels)
        _check_both_passes(network, expected)
    except Exception:
        for module in untouched:
            vars(module).pop("forward", None)
        raise


def _outputs_and_gradient(network: Network) -> tuple[Tensor, Tensor]:
    """Return the hidden states of a small tree, and the gradient of a function of them at the embeddings."""
    with tracking_embeddings(network) as embedded:
        hidden, _ = network.forward(probe_sequences(network, _PREFIX, _BRANCH))
        weights = torch.randn(hidden.shape, generator=torch.Generator().manual_seed(0)).to(hidden.device)
        (gradient,) = torch.autograd.grad((hidden.float() * weights).sum(), embedded[0])
    return hidden.detach(), gradient


def _check_both_passes(network: Network, expected: tuple[Tensor, Tensor]) -> None:
    hidden, gradient = _outputs_and_gradient(network)
    _check_same(hidden, expected[0], network)
    _check_same(gradient, expected[1], network, _GRADIENT_SLACK)


def _check_same(ours: Tensor, expected: Tensor, network: Network, slack: float = 1) -> None:
    ours = ours.float()
    expected = expected.float()
    if not is_close(ours, expected, network.hardware, slack):
        raise ArithmeticError(f"their results are off by {(ours - expected).norm() / expected.norm():.2%}")


@contextlib.contextmanager
def _or_else(consequence: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Triton's compiler has errors of its own
        if is_out_of_memory(error):
            raise
        log.warning("%s, which is slower, as the GPU's kernels failed: %s", consequence, first_line(error))
