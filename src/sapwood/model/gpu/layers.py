"""Llama's attention and LoRA's linear layers in fewer kernels, and an output layer with float32 logits."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from sapwood.model.attention import ForwardPass, Scoring, SlidingWindow
from sapwood.model.head import Head
from sapwood.model.lean import Angles, RotaryKernels, rotated_heads

# They are named, as one with a rule for long contexts could pass any short test.
_ATTENTIONS = {"LlamaAttention", "MistralAttention", "Qwen2Attention", "Qwen3Attention", "Qwen3MoeAttention"}


@dataclass(frozen=True)
class UnroundedHead(Head):
    """A `Head` that keeps its sums in float32. In bfloat16, logits near 20 would lie 0.125 apart."""

    def logits(self, hidden: Tensor) -> Tensor:
        return self.tile_logits(hidden.to(torch.bfloat16), slice(None))

    def tile_logits(self, hidden: Tensor, span: slice) -> Tensor:
        weight = self.layer.weight[span].to(hidden.dtype)
        with torch.autocast("cuda", enabled=False):
            return self.from_products(torch.mm(hidden, weight.T, out_dtype=torch.float32), span)


def use_own_attention(model: nn.Module, kernels: RotaryKernels) -> None:
    for module in model.modules():
        if type(module).__name__ in _ATTENTIONS:
            module.forward = functools.partial(_attention, kernels, module)


def use_lean_adapters(model: nn.Module) -> None:
    for module in model.modules():
        if _is_plain_lora(module):
            module.forward = functools.partial(_lora_linear, module)


def _attention(
    kernels: RotaryKernels,
    attention: Any,
    hidden_states: Tensor,
    *,
    position_embeddings: Angles,
    attention_mask: SlidingWindow,
    tree: ForwardPass,
    **_: Any,
) -> tuple[Tensor, None]:
    x = hidden_states.squeeze(0)
    query = rotated_heads(kernels, attention, attention.q_proj(x), "q_norm", position_embeddings)
    key = rotated_heads(kernels, attention, attention.k_proj(x), "k_norm", position_embeddings)
    value = attention.v_proj(x).unflatten(1, (-1, attention.head_dim))
    attended = tree.attend(attention, query, key, value, attention_mask.size, Scoring(attention.scaling))
    return attention.o_proj(attended.flatten(1))[None], None  # and no attention weights


def _is_plain_lora(module: Any) -> bool:
    if not isinstance(getattr(module, "base_layer", None), nn.Linear) or not hasattr(module, "lora_A"):
        return False
    (name,) = module.active_adapters
    return not module.lora_variant and module.lora_B[name].bias is None


def _lora_linear(layer: Any, x: Tensor) -> Tensor:
    """`peft` would cast the input to float32 and back, and scale and add in kernels of their own."""
    (name,) = layer.active_adapters
    rows = x.flatten(0, -2)
    low_rank = layer.lora_A[name](rows)
    up = layer.lora_B[name].weight.to(low_rank.dtype)
    output = layer.base_layer(rows)
    # A quantised layer may return a view, which autograd does not let us change.
    add = torch.addmm if output._base is not None else Tensor.addmm_
    return add(output, low_rank, up.T, alpha=layer.scaling[name]).unflatten(0, x.shape[:-1])
