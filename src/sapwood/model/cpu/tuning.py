"""Gives a network the CPU's own layers, and finds out whether its learner may reuse the sampler's work."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from sapwood.core.allocator import keep_freed_memory
from sapwood.model.activations import Compute, OutputRows, Outputs, hooked
from sapwood.model.cpu import kernels
from sapwood.model.cpu.attention import KernelAttention
from sapwood.model.cpu.head import KernelHead
from sapwood.model.cpu.linear import Int16Linear, KernelLinear, use_fast_linears
from sapwood.model.cpu.llama import is_own, last_product, restore_layers, use_own_layers
from sapwood.model.cpu.rows import ROW_KERNELS, TORCH_KERNELS
from sapwood.model.head import Head
from sapwood.model.lean import is_lean, use_lean_layers
from sapwood.model.network import Network
from sapwood.model.passes import TreePasses, hidden_states
from sapwood.model.probe import computes_the_same, probe_logits

_OUR_LINEARS = (KernelLinear, Int16Linear)
_TOKENS = list(range(5, 24))  # more than fill a vector, and no multiple of its width


def tune_for_cpu(network: Network, *, with_kernels: bool) -> Network:
    """Swap in the faster allocator, norms, MLPs, linear layers, attention and output layer."""
    model = network.model
    with_kernels = with_kernels and kernels.are_available()
    keep_freed_memory()
    # Else each pass would fill a gradient as large as the vocabulary, for the few tokens that it saw.
    model.get_input_embeddings().sparse = True
    use_lean_layers(model, ROW_KERNELS if with_kernels else TORCH_KERNELS)
    use_fast_linears(model, with_kernels=with_kernels)
    if not with_kernels:
        return network

    tuned = network
    if isinstance(network.head, Head):
        tuned = replace(tuned, head=KernelHead(**vars(network.head)))
    if network.on_tree:
        tuned = replace(tuned, dense_attention=KernelAttention)
    # The attention kernel lacks some shapes, such as values that are narrower than the keys.
    return tuned if computes_the_same(tuned, probe_logits(network)) else network


def is_batch_invariant(network: Network, layers: list[nn.Module]) -> bool:
    """Say whether our kernels do all of a tuned network's sums."""
    return network.dense_attention is KernelAttention and all(map(_is_all_ours, layers))


def tune_layers(network: Network, layers: list[nn.Module]) -> OutputRows:
    """Replace whole layers that we know, if that gives the very bits of their own code.

    Returns the modules whose outputs are worth keeping, best first, or none if a pass could change them.
    """
    if not is_batch_invariant(network, layers):
        return {}
    expected = _hidden_states_both_ways(network)
    use_own_layers(layers)
    if not torch.equal(_hidden_states_both_ways(network), expected):
        restore_layers(layers)
    learners, samplers = expected
    return _outputs_worth_keeping(network, layers) if torch.equal(learners, samplers) else {}


def _outputs_worth_keeping(network: Network, layers: list[nn.Module]) -> OutputRows:
    survey = _Survey()
    with hooked(survey), torch.no_grad():
        network.forward([_TOKENS])
    if not survey.is_tokenwise:
        return {}
    for layer in filter(is_own, layers):
        del survey.rows[last_product(layer)]  # the layer's own output serves in its place

    # With a whole layer's output, the learner holds none of its activations. Attention's cost grows with the
    # context. A number that a linear layer gives has cost a product with each input.
    def worth(module: nn.Module) -> tuple[bool, float]:
        if isinstance(module, nn.Linear):
            return False, module.in_features / survey.rows[module][0].itemsize
        return is_own(module), torch.inf

    return {module: survey.rows[module] for module in sorted(survey.rows, key=worth, reverse=True)}


@torch.no_grad()
def _hidden_states_both_ways(network: Network) -> Tensor:
    """Return those of `_TOKENS` as the learner computes them, and as the sampler does in two passes."""
    in_one_pass, _ = network.forward([_TOKENS])
    in_two = hidden_states(TreePasses(network, len(_TOKENS)), _TOKENS, [len(_TOKENS) - 1, 1])
    return torch.stack([in_one_pass, in_two])


def _is_all_ours(layer: nn.Module) -> bool:
    """Say whether our kernels do all of a layer's sums and activations. Torch's may round by the batch."""
    modules = list(layer.modules())
    with_weights = [module for module in modules if list(module.parameters(recurse=False))]
    mlps = [module for module in modules if type(module).__name__.endswith("MLP")]
    are_ours = [isinstance(module, _OUR_LINEARS) or is_lean(module) for module in (*with_weights, *mlps)]
    return bool(mlps) and all(are_ours)


@dataclass
class _Survey:
    """A `PassHook` that notes what each module gives for a token."""

    rows: dict[nn.Module, list[NDArray[Any]]] = field(default_factory=dict)
    is_tokenwise: bool = True  # whether each is called once, with a row for each token

    def outputs(self, module: nn.Module, compute: Compute) -> Outputs:
        outputs = compute(slice(None))
        if module in self.rows or len(outputs[0]) != len(_TOKENS):
            self.is_tokenwise = False
        self.rows[module] = [output[0].numpy().copy() for output in outputs]
        return outputs
