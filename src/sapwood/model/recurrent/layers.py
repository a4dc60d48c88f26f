"""The recurrent layers of the families that we know, with their own weights and a `Scan` for their state."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu, softplus

from sapwood.model.attention import ForwardPass

LAYER_TYPES = {"conv", "linear_attention"}  # as a model's configuration calls them
_NORM_EPSILON = 1e-6


def put_on_the_tree(model: nn.Module) -> list[nn.Module]:
    """Give each recurrent layer that we know a `forward` for the tree, and return those layers."""
    layers = [module for module in model.modules() if type(module).__name__ in _FORWARDS]
    for layer in layers:
        layer.forward = functools.partial(_FORWARDS[type(layer).__name__], layer)
    return layers


def _short_convolution(layer: Any, hidden_states: Tensor, *, tree: ForwardPass, **_: Any) -> Tensor:
    scan = tree.scan
    assert scan
    input_gate, output_gate, x = layer.in_proj(hidden_states.squeeze(0)).chunk(3, 1)
    convolved = scan.own(scan.convolve(layer.conv, scan.scanned(layer, input_gate * x)))
    return layer.out_proj(output_gate * convolved)[None]


def _gated_delta_net(layer: Any, hidden_states: Tensor, *, tree: ForwardPass, **_: Any) -> Tensor:
    scan = tree.scan
    assert scan
    mixed, output_gate, beta, step = _projections(layer, hidden_states)
    log_alpha = -layer.A_log.float().exp() * softplus(step.float() + layer.dt_bias)
    gates = scan.scanned((layer, "gates"), torch.stack([log_alpha, beta.float().sigmoid()], 2))
    convolved = silu(scan.convolve(layer.conv1d, scan.scanned(layer, mixed)))
    query, key, value = convolved.split([layer.key_dim, layer.key_dim, layer.value_dim], 1)

    query = _unit_heads(layer, query) * layer.head_k_dim**-0.5
    value = value.unflatten(1, (-1, layer.head_v_dim))
    heads = scan.own(scan.delta_rule(layer, query, _unit_heads(layer, key), value, gates))
    normed = layer.norm(heads.flatten(0, 1), output_gate.reshape(-1, layer.head_v_dim))
    return layer.out_proj(normed.view(1, len(heads), -1))


def _projections(layer: Any, x: Tensor) -> list[Tensor]:
    """Return the convolution's input, the output's gate, and the logits of `beta` and of the decay's step."""
    if hasattr(layer, "in_proj_qkv"):
        linears = (layer.in_proj_qkv, layer.in_proj_z, layer.in_proj_b, layer.in_proj_a)
        return [linear(x).squeeze(0) for linear in linears]
    # Qwen3-Next interleaves them, head by head, in two layers.
    parts = layer.fix_query_key_value_ordering(layer.in_proj_qkvz(x), layer.in_proj_ba(x))
    query, key, value, *rest = (part.squeeze(0).flatten(1) for part in parts)
    return [torch.cat([query, key, value], 1), *rest]


def _unit_heads(layer: Any, x: Tensor) -> Tensor:
    """Split queries or keys into heads of length one, with a copy for each head of values that they serve."""
    heads = x.float().unflatten(1, (-1, layer.head_k_dim))
    unit = heads * (heads.square().sum(2, keepdim=True) + _NORM_EPSILON).rsqrt()
    return unit.repeat_interleave(layer.num_v_heads // layer.num_k_heads, 1)


_FORWARDS = {
    "Lfm2ShortConv": _short_convolution,
    "Lfm2MoeShortConv": _short_convolution,
    "Qwen3_5GatedDeltaNet": _gated_delta_net,
    "Qwen3_5MoeGatedDeltaNet": _gated_delta_net,
    "Qwen3NextGatedDeltaNet": _gated_delta_net,
}
