"""Finds out, by experiment on the loaded weights, whether the tree is exact for a model.

A wrong tree raises no error, so nothing is assumed: whatever fails a check runs on flat rows.
"""

import contextlib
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
from sapwood.model.passes import TreePasses, hidden_states
from sapwood.model.recurrent.layers import LAYER_TYPES, put_on_the_tree
from sapwood.model.vision import Vision

# The smallest tree that can go wrong: a shared prefix and two branches, of these lengths.
_PREFIX = 4
_BRANCH = 3
# A vocabulary starts with special tokens, on which a model can magnify rounding a hundredfold.
_ORDINARY_TOKENS = range(1100, 2000)

_TREE_LAYERS = {"full_attention", "sliding_attention"}
# In bfloat16, a pretrained model's hidden states are off by up to 4%.
_TOLERANCES = {"float32": 1e-4, "int16": 1e-2, "bfloat16": 0.1}


def build_network(
    model: Any, hardware: Hardware, layout: str = "auto", vision: Vision | None = None
) -> Network:
    """Put `model` on the tree if that is exact for it, and otherwise on flat rows, with the reason.

    Each faster way must give the logits of the model's own forward pass. In turn these are our output
    layer and tree attention.
    """
    if hardware.device.type == "cuda":
        # cuDNN builds a graph for each new shape, and ours change with every pass. The switch is global and
        # samplers have threads of their own, so it is set once and left.
        torch.backends.cuda.enable_cudnn_sdp(False)
    model.eval()  # for good: dropout would make the learner's distribution differ from the sampler's
    if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")  # the default leaves the cap out
    plain = Network(model, OwnLogits(), hardware, why_flat="model.layout is flat", vision=vision)
    if vision:
        _check_vision(plain, vision)
    expected = probe_logits(plain)

    flat = replace(plain, head=Head.of(model))
    if not computes_the_same(flat, expected):
        return replace(plain, why_flat="its output layer is more than a linear map")
    if layout == "flat":
        return flat

    recurrent_layers = put_on_the_tree(model)
    tree = replace(flat, why_flat=None, is_recurrent=bool(recurrent_layers))
    own_attention = model.config._attn_implementation
    try:
        _check_configuration(model, is_known_hybrid=bool(recurrent_layers))
        model.set_attn_implementation({"text_config": IMPLEMENTATION} if vision else IMPLEMENTATION)
        _check_tree(tree, expected)
    except Exception as error:  # foreign code on inputs it was not written for can raise anything
        model.set_attn_implementation(own_attention)
        for layer in recurrent_layers:
            del layer.forward
        reason = str(error) if isinstance(error, NotATree) else f"it cannot run on a tree ({error!r:.120})"
        return replace(flat, why_flat=reason)
    return tree


def probe_sequences(network: Network, prefix: int = _PREFIX, branch: int = _BRANCH) -> list[list[int]]:
    """Return two sequences of arbitrary tokens, which share a prefix and then part."""
    vocabulary = network.model.config.get_text_config().vocab_size
    tokens = [token % vocabulary for token in _ORDINARY_TOKENS[:vocabulary]]
    ids = np.resize(np.random.default_rng(0).permutation(tokens), prefix + 2 * branch).tolist()
    return [ids[: prefix + branch], ids[:prefix] + ids[prefix + branch :]]


def is_close(ours: Tensor, expected: Tensor, hardware: Hardware, slack: float = 1) -> bool:
    """Say whether two results differ by no more than `slack` times the rounding of the number type."""
    tolerance = slack * _TOLERANCES[hardware.dtype_name]
    return ours.shape == expected.shape and bool((ours - expected).norm() <= tolerance * expected.norm())


@contextlib.contextmanager
def tracking_embeddings(network: Network) -> Iterator[list[Tensor]]:
    """Make the embeddings of each pass a leaf of autograd, and list them."""
    embedded: list[Tensor] = []

    def track(module: Any, inputs: Any, output: Tensor) -> Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    with network.model.get_input_embeddings().register_forward_hook(track), torch.enable_grad():
        yield embedded


@torch.no_grad()
def probe_logits(network: Network) -> Tensor:
    """Return the logits at every token of the `probe_sequences`, end to end."""
    hidden, paths = network.forward(probe_sequences(network))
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


def _check_configuration(model: Any, *, is_known_hybrid: bool) -> None:
    known_layers = _TREE_LAYERS | LAYER_TYPES if is_known_hybrid else _TREE_LAYERS
    config = model.config.get_text_config()
    other_layers = set(getattr(config, "layer_types", None) or ()) - known_layers
    if other_layers:
        raise NotATree(f"it has {' and '.join(sorted(other_layers))} layers")
    if getattr(config, "attention_chunk_size", None):  # a short test would never reach a second chunk
        raise NotATree("it has chunked attention")
    if not model._supports_attention_backend and not is_known_hybrid:
        raise NotATree("its attention cannot be replaced")


def _check_tree(network: Network, expected: Tensor) -> None:
    # In the tree's one sequence the right branch follows the left, and must not depend on it. A leak can
    # hide within any tolerance on values, but the gradient across branches has to be exactly zero.
    left, right = probe_sequences(network)
    with tracking_embeddings(network) as embedded:
        hidden, _ = network.forward([left, right])
        right_branch = hidden[-_BRANCH:].float().sin().sum()
        (gradient,) = torch.autograd.grad(right_branch, embedded[0])  # [1, nodes, width]
    if gradient[0, _PREFIX : len(left)].any():
        raise NotATree("it mixes neighbouring tokens outside attention")
    if not is_close(probe_logits(network), expected, network.hardware):
        raise NotATree("its outputs on a tree differ from those on rows")
    # The cache keeps keys by layer, which would go wrong for a layer that runs twice in a pass.
    in_two_passes = hidden_states(TreePasses(network, len(left)), left, [_PREFIX, _BRANCH])
    if not is_close(in_two_passes, hidden[: len(in_two_passes)].detach(), network.hardware):
        raise NotATree("its outputs change when it reads keys from a cache")
