"""Turns a network that runs on our kernels over to int16, if its outputs bear that."""

from dataclasses import replace

from torch import nn

from sapwood.model.cpu.head import Int16Head, KernelHead
from sapwood.model.cpu.linear import Int16Linear, KernelLinear
from sapwood.model.cpu.llama import is_known, last_product
from sapwood.model.network import Network
from sapwood.model.probe import computes_the_same, probe_logits

MIN_SIDE = 128  # of a weight. A thinner one, such as LoRA's, would gain nothing.


def in_int16(network: Network, layers: list[nn.Module]) -> Network | None:
    """Have the large linear layers and the output layer multiply in int16.

    Returns None, and leaves the model as it was, if it has no such layers or would give other logits.
    """
    linears = [module for module in network.model.modules() if isinstance(module, KernelLinear)]
    large: list[nn.Module] = [module for module in linears if min(module.weight.shape) >= MIN_SIDE]
    if not large:
        return None
    expected = probe_logits(network)

    rounded = replace(network, hardware=replace(network.hardware, is_int16=True))
    if isinstance(network.head, KernelHead) and type(network.head.layer) is nn.Linear:
        large.append(network.head.layer)
        rounded = replace(rounded, head=Int16Head(**vars(network.head)))
    old_classes = {module: type(module) for module in large}
    for module in large:
        module.__class__ = Int16Linear
    for layer in filter(is_known, layers):
        for module in layer.modules():
            # The last product can have outputs that are too large for float16, and is never kept.
            if isinstance(module, Int16Linear) and module is not last_product(layer):
                module.gives_float16 = True

    if computes_the_same(rounded, expected):
        return rounded
    for module, old_class in old_classes.items():
        module.__class__ = old_class
    return None
