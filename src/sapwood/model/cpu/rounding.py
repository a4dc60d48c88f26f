"""Turns a network that runs on our kernels over to int16, if its outputs bear that."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from sapwood.model.cpu.head import Int16Head, KernelHead
from sapwood.model.cpu.linear import Int16Linear, KernelLinear
from sapwood.model.cpu.llama import is_known
from sapwood.model.network import Network
from sapwood.model.probe import computes_the_same, probe_logits

MIN_SIDE = 128  # of a weight. A thinner one, such as LoRA's, would gain nothing.
_FLOAT16_LIMIT = torch.finfo(torch.float16).max / 2  # with room for the weights to grow


class UnfitForInt16(Exception):
    """The message says why."""


def in_int16(network: Network, layers: list[nn.Module]) -> Network:
    """Have the large linear layers and the output layer multiply in int16. On an error, nothing changes."""
    linears = [module for module in network.model.modules() if isinstance(module, KernelLinear)]
    if not linears:
        raise UnfitForInt16("it does not run on Sapwood's kernels, which need a C compiler")
    large: list[nn.Module] = [module for module in linears if min(module.weight.shape) >= MIN_SIDE]
    if not large:
        raise UnfitForInt16(f"none of its linear layers is {MIN_SIDE} wide")
    expected = probe_logits(network)

    rounded = replace(network, hardware=replace(network.hardware, is_int16=True))
    if isinstance(network.head, KernelHead) and type(network.head.layer) is nn.Linear:
        large.append(network.head.layer)
        rounded = replace(rounded, head=Int16Head(**vars(network.head)))
    old_classes = {module: type(module) for module in large}
    for module in large:
        module.__class__ = Int16Linear
    for layer in filter(is_known, layers):
        for module, bound in _largest_outputs(layer).items():
            if isinstance(module, Int16Linear):
                module.gives_float16 = bound < _FLOAT16_LIMIT

    if not computes_the_same(rounded, expected):
        for module, old_class in old_classes.items():
            module.__class__ = old_class
        raise UnfitForInt16("rounding changes its logits too much")
    return rounded


@torch.no_grad()
def _largest_outputs(layer: Any) -> dict[nn.Module, float]:
    """Bound what the linear layers of a layer like Llama's can give, on any input, apart from the last."""
    attention = layer.self_attn
    after_norms = {
        layer.input_layernorm: (attention.q_proj, attention.k_proj, attention.v_proj),
        layer.post_attention_layernorm: (layer.mlp.gate_proj, layer.mlp.up_proj),
    }
    bounds = {}
    for norm, linears in after_norms.items():
        length = math.sqrt(len(norm.weight))  # of a normalised state
        for linear in linears:
            bounds[linear] = length * (linear.weight * norm.weight).norm(dim=1).max().item()

    # Attention gives a mean of values.
    values = attention.v_proj
    largest_value = bounds[values] + (0 if values.bias is None else values.bias.abs().max().item())
    bounds[attention.o_proj] = largest_value * attention.o_proj.weight.abs().sum(1).max().item()
    return {getattr(linear, "base_layer", linear): bound for linear, bound in bounds.items()}
