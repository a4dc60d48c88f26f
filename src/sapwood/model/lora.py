"""Which weights get LoRA adapters."""

import re
from collections.abc import Iterable
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from sapwood.config.models import LoraTargets, ModelSettings
from sapwood.core.errors import InputError

# The parts of a mixture of experts. They are found by name, so that a checkpoint's tensors can be told
# apart before any model loads.
_ROUTER = re.compile(r"\.router\.|\.(\w*mlp|\w*moe\w*|feed_forward|ffn|mixer)\.(\w+_)?gate\.")
_EXPERT = re.compile(r"\.experts\.")


def add_lora(model: Any, language_model: Any, settings: ModelSettings, seed: int) -> Any:
    """Put the adapters into `model`, and return `peft`'s handle on them."""
    import peft  # slow to import, and most runs do without

    targets = _targets(model, language_model, settings.lora_targets)
    config = peft.LoraConfig(r=settings.lora_rank, lora_alpha=settings.lora_alpha, **targets)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        try:
            return peft.get_peft_model(model, config)
        except ValueError as error:
            raise InputError(
                f"LoRA does not fit this model: {error} Set model.lora_rank=0.", "model"
            ) from error


def targets_to_resume(stored: Iterable[str], asked: LoraTargets) -> LoraTargets:
    """Widen the targets if a checkpoint, whose tensors `stored` names, has learnt in routers or experts."""
    for name in stored:
        if _ROUTER.search(name) or (asked == "dense" and _EXPERT.search(name)):
            return "all"
    return asked


def _targets(model: Any, language_model: Any, kind: LoraTargets) -> dict[str, Any]:
    """Return the arguments of `LoraConfig` that name the targets."""
    inside = set(language_model.modules())
    if kind == "all":
        outside = [name for name, module in model.named_modules() if name and module not in inside]
        return {"target_modules": "all-linear", "exclude_modules": outside or None}

    linears: list[str] = []
    fused_experts: list[str] = []
    for name, module in model.named_modules():
        path = f".{name}."
        if module not in inside or module is model.get_output_embeddings() or _ROUTER.search(path):
            continue
        is_expert = bool(_EXPERT.search(path))
        if is_expert and kind == "dense":
            continue
        if isinstance(module, torch.nn.Linear | Conv1D):
            linears.append(name)
        elif is_expert:  # all the experts of a layer may be one [experts, in, out] parameter
            stacks = [key for key, weight in module.named_parameters(recurse=False) if weight.dim() == 3]
            fused_experts += [f"{name}.{key}" for key in stacks]
    return {"target_modules": linears, "target_parameters": fused_experts or None}
