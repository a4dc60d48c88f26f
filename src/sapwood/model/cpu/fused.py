"""Runs a whole layer like Llama's in one call of our kernels, for the sampler.

A pass that decodes a few tokens would else spend as long in Python as in its arithmetic.
"""

import ctypes
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from sapwood.model.activations import Activations, recorded_in
from sapwood.model.cache import TreeCache
from sapwood.model.cpu import kernels
from sapwood.model.cpu.attention import KernelAttention
from sapwood.model.cpu.heap import empty
from sapwood.model.cpu.linear import Int16Linear


def run_fused(
    layer: Any, hidden: Tensor, cache: TreeCache, planned: KernelAttention, angles: tuple[Tensor, Tensor]
) -> Tensor:
    """Return the layer's output, and store its keys and values. `angles` are the rotary cosines and sines."""
    described = _described(layer, cache)
    attention = layer.self_attn
    # The kernel makes the query and the keys itself. These only give their shapes.
    query = torch.empty(hidden.shape[1], described.heads, attention.head_dim)
    keys = cache.rows_for(("keys", attention), described.no_keys)
    values = cache.rows_for(("values", attention), described.no_keys)
    cached = kernels.AttentionStruct.of(planned.queries(attention.scaling), query, keys, values)

    output = empty(*hidden.shape)
    structs = map(ctypes.byref, (described.struct, cached))
    nodes = cache.pass_nodes.data_ptr()
    kernels.call("decoder_layer", output, hidden, *structs, nodes, *angles)
    return output


class _Description:
    """What the kernel needs to know of a layer. It holds until the weights or the places to keep move."""

    def __init__(self, layer: Any, activations: Activations | None) -> None:
        attention = layer.self_attn
        self.heads = attention.q_proj.out_features // attention.head_dim
        kv_heads = attention.k_proj.out_features // attention.head_dim
        self.no_keys = torch.empty(0, kv_heads, attention.head_dim)
        self.addresses = activations.addresses if activations else None
        self.struct = _layer(layer, activations)


# A cache is valid for one version of the weights, so their descriptions can last as long.
_descriptions: WeakKeyDictionary[TreeCache, dict[nn.Module, _Description]] = WeakKeyDictionary()


def _described(layer: nn.Module, cache: TreeCache) -> _Description:
    activations = recorded_in()
    addresses = activations.addresses if activations else None
    known = _descriptions.setdefault(cache, {})
    if layer not in known or known[layer].addresses is not addresses:
        known[layer] = _Description(layer, activations)
    return known[layer]


# The structs of layer.c.
class _NormStruct(ctypes.Structure):
    _fields_ = [("weight", ctypes.c_void_p), ("epsilon", ctypes.c_double)]


class _LinearStruct(ctypes.Structure):
    _fields_ = [
        *((name, ctypes.c_void_p) for name in ("weight", "bias", "rounded")),
        *((name, ctypes.c_int64) for name in ("inputs", "outputs", "gives_float16")),
        ("kept", ctypes.c_void_p),
    ]


class _LayerStruct(ctypes.Structure):
    _fields_ = [
        *((name, _NormStruct) for name in ("attention_norm", "query_norm", "key_norm", "mlp_norm")),
        *((name, _LinearStruct) for name in ("query", "key", "value", "output", "gate", "up", "down")),
        *((name, ctypes.c_void_p) for name in ("kept_attention", "kept_log_sums", "kept_output")),
        ("kept_stride", ctypes.c_int64),
    ]
    keeps_alive: list[Tensor]


def _layer(layer: Any, activations: Activations | None) -> _LayerStruct:
    addresses = activations.addresses if activations else {}
    rounded_weights: list[Tensor] = []

    def norm(module: Any) -> _NormStruct:
        return (
            _NormStruct(kernels.address(module.weight), module.variance_epsilon) if module else _NormStruct()
        )

    def linear(module: nn.Linear) -> _LinearStruct:
        struct = _LinearStruct(inputs=module.in_features, outputs=module.out_features)
        struct.weight = kernels.address(module.weight)
        (struct.kept,) = addresses.get(module, [None])
        if module.bias is not None:
            struct.bias = kernels.address(module.bias)
        if isinstance(module, Int16Linear):
            rounded_weights.append(module.rounded_weight().panels)
            struct.rounded = kernels.address(rounded_weights[-1])
            struct.gives_float16 = module.gives_float16
        return struct

    attention = layer.self_attn
    mlp = layer.mlp
    head_norms = [getattr(attention, name, None) for name in ("q_norm", "k_norm")]
    norms = [layer.input_layernorm, *head_norms, layer.post_attention_layernorm]
    projections = [attention.q_proj, attention.k_proj, attention.v_proj, attention.o_proj]
    linears = [*projections, mlp.gate_proj, mlp.up_proj, mlp.down_proj]
    kept = [*addresses.get(attention, [None, None]), *addresses.get(layer, [None])]
    kept_stride = activations.node_bytes if activations else 0
    struct = _LayerStruct(*map(norm, norms), *map(linear, linears), *kept, kept_stride)
    struct.keeps_alive = rounded_weights  # which it only has the addresses of
    return struct
