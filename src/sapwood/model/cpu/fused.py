"""Runs a whole layer like Llama's in one call of our kernels, for the sampler.

A pass that decodes a few tokens would else spend as long in Python as in its arithmetic.
"""

import ctypes
from typing import Any

from torch import Tensor, nn

from sapwood.model.activations import Activations, recorded_in
from sapwood.model.cache import TreeCache
from sapwood.model.cpu import kernels
from sapwood.model.cpu.attention import KernelAttention


def run_fused(
    layer: Any, hidden: Tensor, cache: TreeCache, planned: KernelAttention, angles: tuple[Tensor, Tensor]
) -> Tensor:
    """Return the layer's output, and store its keys and values. `angles` are the rotary cosines and sines."""
    attention = layer.self_attn
    heads = attention.q_proj.out_features // attention.head_dim
    kv_heads = attention.k_proj.out_features // attention.head_dim
    # The kernel makes the query and the keys itself. These only give their shapes.
    query = hidden.new_empty((hidden.shape[1], heads, attention.head_dim))
    key = hidden.new_empty((0, kv_heads, attention.head_dim))
    keys = cache.rows_for(("keys", attention), key)
    values = cache.rows_for(("values", attention), key)
    cached = kernels.AttentionStruct.of(planned.queries(attention.scaling), query, keys, values)

    output = hidden.new_empty(hidden.shape)
    structs = map(ctypes.byref, (_layer(layer, recorded_in()), cached))
    nodes = cache.pass_nodes.data_ptr()
    kernels.call("decoder_layer", output, hidden, *structs, nodes, *angles)
    return output


# The structs of layer.c.
class _NormStruct(ctypes.Structure):
    _fields_ = [("weight", ctypes.c_void_p), ("epsilon", ctypes.c_double)]


class _LinearStruct(ctypes.Structure):
    _fields_ = [
        *((name, ctypes.c_void_p) for name in ("weight", "bias")),
        *((name, ctypes.c_int64) for name in ("inputs", "outputs")),
        ("kept", ctypes.c_void_p),
    ]


class _LayerStruct(ctypes.Structure):
    _fields_ = [
        *((name, _NormStruct) for name in ("attention_norm", "query_norm", "key_norm", "mlp_norm")),
        *((name, _LinearStruct) for name in ("query", "key", "value", "output", "gate", "up", "down")),
        *((name, ctypes.c_void_p) for name in ("kept_attention", "kept_log_sums", "kept_output")),
        ("kept_stride", ctypes.c_int64),
    ]


def _layer(layer: Any, activations: Activations | None) -> _LayerStruct:
    addresses = activations.addresses if activations else {}

    def norm(module: Any) -> _NormStruct:
        return (
            _NormStruct(kernels.address(module.weight), module.variance_epsilon) if module else _NormStruct()
        )

    def linear(module: nn.Linear) -> _LinearStruct:
        bias = None if module.bias is None else kernels.address(module.bias)
        (kept,) = addresses.get(module, [None])
        return _LinearStruct(
            kernels.address(module.weight), bias, module.in_features, module.out_features, kept
        )

    attention = layer.self_attn
    mlp = layer.mlp
    head_norms = [getattr(attention, name, None) for name in ("q_norm", "k_norm")]
    norms = [layer.input_layernorm, *head_norms, layer.post_attention_layernorm]
    projections = [attention.q_proj, attention.k_proj, attention.v_proj, attention.o_proj]
    linears = [*projections, mlp.gate_proj, mlp.up_proj, mlp.down_proj]
    kept = [*addresses.get(attention, [None, None]), *addresses.get(layer, [None])]
    return _LayerStruct(
        *map(norm, norms), *map(linear, linears), *kept, activations.width if activations else 0
    )
