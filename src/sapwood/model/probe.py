"""Finds out, by experiment on the loaded weights, whether the tree is exact for a model.

A wrong tree raises no error, so nothing is assumed: whatever fails a check runs on flat rows.
"""

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sapwood.chat.images import ImageMarks
from sapwood.core.errors import InputError, first_line
from sapwood.core.image import Image
from sapwood.model.attention import IMPLEMENTATION, NotATree
from sapwood.model.hardware import Hardware
from sapwood.model.head import Head, OwnLogits
from sapwood.model.network import Network
from sapwood.model.paged.passes import PagedPasses
from sapwood.model.passes import TreePasses, hidden_states
from sapwood.model.vision import Vision

log = logging.getLogger(__name__)

# The smallest tree that can go wrong: a shared prefix and two branches, of arbitrary tokens.
_PREFIX = [5, 9, 6, 11]
_LEFT = [7, 12, 8]
_RIGHT = [10, 13, 14]
_SEQUENCES = [_PREFIX + _LEFT, _PREFIX + _RIGHT]
# One that is long enough for whole tiles, in which a sparse kernel skips the mask.
_TRUNK = np.random.default_rng(0).integers(5, 15, 300).tolist()
_LONG_SEQUENCES = [_TRUNK + _LEFT * 17, _TRUNK + _RIGHT * 17]

_TREE_LAYERS = {"full_attention", "sliding_attention"}
_TOLERANCES = {"float32": 1e-4, "int16": 1e-2, "bfloat16": 5e-2}


def build_network(
    model: Any, hardware: Hardware, layout: str = "auto", vision: Vision | None = None
) -> Network:
    """Put `model` on the tree if that is exact for it, and otherwise on flat rows, with the reason.

    Each faster way must give the logits of the model's own forward pass. In turn these are our output
    layer, tree attention, and on a GPU its sparse kernel.
    """
    if hardware.device.type == "cuda":
        # cuDNN builds a graph for each new shape, and ours change with every pass. The switch is global and
        # samplers have threads of their own, so it is set once and left.
        torch.backends.cuda.enable_cudnn_sdp(False)
    model.eval()  # for good: dropout would make the learner's distribution differ from the sampler's
    plain = Network(model, OwnLogits(), hardware, why_flat="model.layout is flat", vision=vision)
    if vision:
        _check_vision(plain, vision)
    expected = probe_logits(plain)

    flat = replace(plain, head=Head.of(model))
    if not computes_the_same(flat, expected):
        return replace(plain, why_flat="its output layer is more than a linear map")
    if layout == "flat":
        return flat

    tree = replace(flat, why_flat=None)
    own_attention = model.config._attn_implementation
    try:
        _check_configuration(model)
        model.set_attn_implementation({"text_config": IMPLEMENTATION} if vision else IMPLEMENTATION)
        _check_tree(tree, expected)
    except Exception as error:  # foreign code on inputs it was not written for can raise anything
        model.set_attn_implementation(own_attention)
        reason = str(error) if isinstance(error, NotATree) else f"it cannot run on a tree ({error!r:.120})"
        return replace(flat, why_flat=reason)

    if layout == "auto" and hardware.device.type == "cuda":
        return _sparse_if_exact(tree, expected)
    return tree


def is_close(ours: Tensor, expected: Tensor, hardware: Hardware) -> bool:
    """Say whether two results differ by no more than the rounding of the hardware's number type."""
    tolerance = _TOLERANCES[hardware.dtype_name]
    return ours.shape == expected.shape and bool((ours - expected).norm() <= tolerance * expected.norm())


def pages_are_exact(network: Network, capacity: int) -> bool:
    """Say whether a paged cache of this size gives the hidden states of a plain one, from a graph too."""
    ids = _LONG_SEQUENCES[0]
    if PagedPasses.longest_context(capacity) < len(ids):
        return False
    expected = hidden_states(TreePasses(network, len(ids)), ids, [len(ids)])
    try:
        paged = hidden_states(PagedPasses(network, capacity), ids, [len(ids) - 3, 1, 1, 1])
    except Exception as error:  # it is compiled, and older versions of torch lack some of its options
        log.info("The sampler gathers its keys, as paged attention failed: %.200r", error)
        return False
    # The last rows are compared apart, or the many others would hide a fault in decoding.
    return all(
        is_close(paged[rows], expected[rows], network.hardware) for rows in (slice(-3), slice(-3, None))
    )


def _long_gradient(network: Network) -> Tensor:
    """Return the gradient of some function of the hidden states of `_LONG_SEQUENCES`, at their embeddings."""
    with _tracking_embeddings(network) as embedded:
        hidden, _ = network.forward(_LONG_SEQUENCES)
        weights = torch.randn(hidden.shape, generator=torch.Generator().manual_seed(0)).to(hidden.device)
        (gradient,) = torch.autograd.grad((hidden.float() * weights).sum(), embedded[0])
    return gradient


@contextlib.contextmanager
def _tracking_embeddings(network: Network) -> Iterator[list[Tensor]]:
    """Make the embeddings of each pass a leaf of autograd, and list them."""
    embedded: list[Tensor] = []

    def track(module: Any, inputs: Any, output: Tensor) -> Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    with network.model.get_input_embeddings().register_forward_hook(track), torch.enable_grad():
        yield embedded


def _sparse_if_exact(tree: Network, expected: Tensor) -> Network:
    sparse = replace(tree, sparse=True)
    try:
        _check_tree(sparse, expected)
        if not is_close(_long_gradient(sparse), _long_gradient(tree), tree.hardware):
            raise NotATree("its gradient differs from that of dense blocks")
    except Exception as error:  # it is compiled, which takes a compiler and a shape of head that it knows
        log.info("Attention runs in dense blocks, as FlexAttention failed: %.200r", error)
        return tree
    return sparse


@torch.no_grad()
def probe_logits(network: Network) -> Tensor:
    """Return the logits at every token of `_SEQUENCES`, end to end."""
    hidden, paths = network.forward(_SEQUENCES)
    with network.hardware.autocast():
        return network.head.logits(hidden[[index for path in paths for index in path]])


@torch.no_grad()
def _check_vision(flat: Network, vision: Vision) -> None:
    """Refuse a model that does more with an image than to set its vectors among the embeddings, as we do."""
    image = Image.of(np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8))
    try:
        with flat.hardware.autocast():
            expected = flat.model(**vision.inputs(image), use_cache=False).logits[0]
        ids = ImageMarks(vision.processor).ids(image.digest, image.width, image.height)
        ours, _ = flat.forward([ids], [image])
        if is_close(ours, expected, flat.hardware):
            return
        cause = "it gives them positions or attention of their own"
    except Exception as error:  # foreign code can raise anything
        cause = first_line(error)
    raise InputError(
        f"This model cannot be shown images here: {cause}. Check model.processor, or use a model that "
        "reads an image as a run of plain tokens, as SmolVLM and LLaVA do.",
        "model",
    )


def computes_the_same(network: Network, expected: Tensor) -> bool:
    """Say whether a network gives the `probe_logits` of another."""
    try:
        return is_close(probe_logits(network), expected, network.hardware)
    except (AttributeError, RuntimeError, TypeError):
        return False


def _check_configuration(model: Any) -> None:
    config = model.config.get_text_config()
    other_layers = set(getattr(config, "layer_types", None) or ()) - _TREE_LAYERS
    if other_layers:
        raise NotATree(f"it has {' and '.join(sorted(other_layers))} layers")
    if getattr(config, "attention_chunk_size", None):  # a short test would never reach a second chunk
        raise NotATree("it has chunked attention")
    if not model._supports_attention_backend:
        raise NotATree("its attention cannot be replaced")


def _check_tree(network: Network, expected: Tensor) -> None:
    # In the tree's one sequence the right branch follows the left, and must not depend on it. A leak can
    # hide within any tolerance on values, but the gradient across branches has to be exactly zero.
    with _tracking_embeddings(network) as embedded:
        hidden, _ = network.forward(_SEQUENCES)
        right_branch = hidden[-len(_RIGHT) :].float().sin().sum()
        (gradient,) = torch.autograd.grad(right_branch, embedded[0])  # [1, nodes, width]
    if gradient[0, len(_PREFIX) : len(_PREFIX) + len(_LEFT)].any():
        raise NotATree("it mixes neighbouring tokens outside attention")
    if not is_close(probe_logits(network), expected, network.hardware):
        raise NotATree("its outputs on a tree differ from those on rows")
    # The cache keeps keys by layer, which would go wrong for a layer that runs twice in a pass.
    passes = TreePasses(network, len(_SEQUENCES[0]))
    in_two_passes = hidden_states(passes, _SEQUENCES[0], [len(_PREFIX), len(_LEFT)])
    if not is_close(in_two_passes, hidden[: len(in_two_passes)].detach(), network.hardware):
        raise NotATree("its outputs change when it reads keys from a cache")
