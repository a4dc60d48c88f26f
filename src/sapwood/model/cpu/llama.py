"""Our own code for the layers of Llama and its close kin, with the same arithmetic as theirs.

The sampler runs such a layer in one call. Where it has left the layer's output, the learner puts the layer
off until the backward pass, and so holds the activations of one layer at a time. Only the layers named here
are replaced, as one with a rule for long contexts could pass any short test.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from sapwood.model.activations import ReplayHook, hooked, replay_with, reusable
from sapwood.model.attention import Scoring, SlidingWindow, TreePass
from sapwood.model.cache import TreeCache
from sapwood.model.cpu.attention import KernelAttention
from sapwood.model.cpu.fused import run_fused
from sapwood.model.cpu.rows import ROW_KERNELS
from sapwood.model.lean import Angles, rotated_heads
from sapwood.model.recompute import mark_recomputable

_LAYERS = {"LlamaDecoderLayer", "MistralDecoderLayer", "Qwen2DecoderLayer", "Qwen3DecoderLayer"}


def use_own_layers(layers: Sequence[nn.Module]) -> None:
    for layer in filter(is_known, layers):
        has_adapters = any(hasattr(module, "base_layer") for module in layer.modules())
        layer.forward = functools.partial(_forward, layer, not has_adapters)


def restore_layers(layers: Sequence[nn.Module]) -> None:
    for layer in filter(is_own, layers):
        del layer.forward


def is_known(layer: nn.Module) -> bool:
    return type(layer).__name__ in _LAYERS


def is_own(layer: nn.Module) -> bool:
    return getattr(layer.forward, "func", None) is _forward


def last_product(layer: Any) -> nn.Module:
    """Return the linear layer whose output is only added to the layer's, so that no gradient needs it."""
    down = layer.mlp.down_proj
    return getattr(down, "base_layer", down)


def _forward(
    layer: Any,
    can_fuse: bool,
    hidden: Tensor,
    *,
    attention_mask: SlidingWindow,
    position_embeddings: Angles,
    tree: TreePass,
    **_: Any,
) -> Tensor:
    planned = tree.attention(attention_mask.size)
    assert isinstance(planned, KernelAttention)
    if can_fuse and isinstance(tree.store, TreeCache):
        return run_fused(layer, hidden, tree.store, planned, position_embeddings)

    # Later passes may need the keys and values, so these are never put off.
    attention = layer.self_attn
    x = hidden.squeeze(0)
    normed = layer.input_layernorm(x)
    key = rotated_heads(ROW_KERNELS, attention, attention.k_proj(normed), "k_norm", position_embeddings)
    value = attention.v_proj(normed).unflatten(1, (-1, attention.head_dim))
    keys, values = tree.store.exchange(attention, key, value)

    rest = functools.partial(_rest_of_layer, layer, planned, position_embeddings)
    replay = replay_with(layer)
    # With adapters on a few modules, nothing before them may need a gradient, and autograd would not come.
    if replay and any(tensor.requires_grad for tensor in (x, normed, keys, values)):
        output = _PutOff.apply(layer, rest, replay, x, normed, keys, values)
        mark_recomputable(output, lambda: replay.look_up(layer)[0])  # so that the next layer holds no copy
        return output[None]
    output = rest(x, normed, keys, values)
    if not torch.is_grad_enabled():  # so that a sampler keeps it
        (output,) = reusable(layer, lambda rows: (output[rows],))
    return output[None]


def _rest_of_layer(
    layer: Any,
    planned: KernelAttention,
    angles: Angles,
    x: Tensor,
    normed: Tensor,
    keys: Tensor,
    values: Tensor,
) -> Tensor:
    attention = layer.self_attn
    query = rotated_heads(ROW_KERNELS, attention, attention.q_proj(normed), "q_norm", angles)
    attended = planned(attention, query, keys, values, Scoring(attention.scaling))
    x = x + attention.o_proj(attended.flatten(1))
    return x + layer.mlp(layer.post_attention_layernorm(x))


class _PutOff(torch.autograd.Function):
    """Looks a layer's output up, and builds its graph only to go back through it at once."""

    @staticmethod
    def forward(
        ctx: Any, layer: nn.Module, rest: Callable[..., Tensor], replay: ReplayHook, *inputs: Tensor
    ) -> Tensor:
        ctx.rest = rest
        ctx.replay = replace(replay, unneeded=last_product(layer))
        ctx.save_for_backward(*inputs)
        (output,) = replay.look_up(layer)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        saved = zip(ctx.saved_tensors, ctx.needs_input_grad[3:], strict=True)
        inputs = [tensor.detach().requires_grad_(is_needed) for tensor, is_needed in saved]
        with torch.enable_grad(), hooked(ctx.replay):
            output = ctx.rest(*inputs)
        output.backward(gradient)
        return None, None, None, *(tensor.grad for tensor in inputs)
