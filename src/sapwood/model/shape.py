"""The sizes that decide a model's memory, read from a copy of it that has no weights."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from sapwood.config.models import ModelSettings
from sapwood.core.quiet import quiet_transformers
from sapwood.model.lora import lora_config


@dataclass(frozen=True)
class ModelShape:
    """All sizes count numbers, and not bytes."""

    parameters: int
    adapters: int  # the parameters of LoRA
    quantizable: int  # those of linear layers. Experts that are stacked in one tensor are not among them.
    adapted_experts: int  # those of the stacks that have adapters, which each pass builds anew
    embedding: int
    width: int
    context_limit: int
    layer_outputs: list[int]  # for each layer, what its products give for a token
    keys_and_values: int  # of a token
    recurrent_state: int  # of a sequence


def shape_of(config_file: Path, settings: ModelSettings | None = None) -> ModelShape:
    """With `settings`, count their adapters too."""
    with quiet_transformers(), torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(config_file, trust_remote_code=False)
        is_text = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        kind = transformers.AutoModelForCausalLM if is_text else transformers.AutoModelForImageTextToText
        model = kind.from_config(config, trust_remote_code=False)
    text = config.get_text_config()
    decoder = model.get_decoder()
    layers = [module for module in decoder.modules() if isinstance(module, GradientCheckpointingLayer)]
    modules = [module for layer in layers for module in layer.modules()]
    sizes = {
        "parameters": model.num_parameters(),
        "quantizable": sum(module.weight.numel() for module in modules if isinstance(module, nn.Linear)),
        "embedding": model.get_input_embeddings().weight.numel(),
        "width": text.hidden_size,
        "context_limit": text.max_position_embeddings,
        "layer_outputs": [_outputs_of(layer, getattr(text, "num_experts_per_tok", 1)) for layer in layers],
        "keys_and_values": sum(_keys_and_values(module, text.hidden_size) for module in modules),
        "recurrent_state": sum(map(_recurrent_state, modules)),
    }
    if not settings or not settings.has_lora:
        return ModelShape(**sizes, adapters=0, adapted_experts=0)

    import peft  # slow to import

    with torch.device("meta"):
        peft.get_peft_model(model, lora_config(model, decoder, settings))
    stacks = [module.get_param() for module in model.modules() if hasattr(module, "get_param")]
    adapters = model.num_parameters(only_trainable=True)
    return ModelShape(**sizes, adapters=adapters, adapted_experts=sum(stack.numel() for stack in stacks))


def _outputs_of(layer: nn.Module, experts_per_token: int) -> int:
    outputs = 0
    for name, weight in layer.named_parameters():
        if weight.dim() == 3 and ".experts." in name:  # which of its sides is the output differs by family
            outputs += experts_per_token * sum(weight.shape[1:]) // 2
        elif weight.dim() == 2 and ".experts." not in name:
            outputs += len(weight)
    return outputs


def _keys_and_values(module: Any, width: int) -> int:
    if not type(module).__name__.endswith("Attention"):
        return 0
    if hasattr(module, "qk_head_dim"):  # latent attention, whose keys the cache holds expanded
        return module.num_heads * (module.qk_head_dim + module.v_head_dim)
    heads_width = module.o_proj.in_features if hasattr(module, "o_proj") else width
    return 2 * heads_width // getattr(module, "num_key_value_groups", 1)


def _recurrent_state(module: Any) -> int:
    return module.value_dim * module.head_k_dim if hasattr(module, "head_k_dim") else 0
