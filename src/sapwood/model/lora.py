"""Which weights get LoRA adapters."""

import logging
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from transformers.pytorch_utils import Conv1D

from sapwood.config.base import replace_keys
from sapwood.config.models import LoraTargets, ModelSettings
from sapwood.core.errors import InputError, first_line, suggest

log = logging.getLogger(__name__)

# The parts of a mixture of experts. They are found by name, so that a checkpoint's tensors can be told
# apart before any model loads.
_ROUTER = re.compile(r"\.router\.|\.(\w*mlp|\w*moe\w*|feed_forward|ffn|mixer)\.(\w+_)?gate\.")
_EXPERT = re.compile(r"\.experts\.")


def add_lora(model: Any, language_model: Any, settings: ModelSettings, seed: int) -> Any:
    """Put the adapters into `model`, and return `peft`'s handle on them."""
    import peft  # slow to import, and most runs do without

    config = lora_config(model, language_model, settings)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        try:
            adapters = peft.get_peft_model(model, config)
        except ValueError as error:
            raise InputError(
                f"LoRA does not fit this model: {error} Set model.lora_rank=0.", "model"
            ) from error
    if settings.adapter and any(Path(settings.adapter).glob("adapter_model.*")):
        _load_weights(adapters, settings.adapter)
    return adapters


def lora_config(model: Any, language_model: Any, settings: ModelSettings) -> Any:
    import peft

    if settings.adapter:
        return _config_in(settings.adapter)
    targets = _targets(model, language_model, settings.lora_targets)
    return peft.LoraConfig(
        task_type="CAUSAL_LM", r=settings.lora_rank, lora_alpha=settings.lora_alpha, **targets
    )


def _config_in(folder: str) -> Any:
    import peft

    config = peft.LoraConfig.from_pretrained(folder)
    if config.lora_dropout:
        log.warning("lora_dropout is left out, as it would make the learner differ from the sampler.")
    config.inference_mode = False
    config.base_model_name_or_path = None  # `peft` fills it in, and would warn of another
    return config


def _load_weights(adapters: Any, folder: str) -> None:
    try:
        loaded = adapters.load_adapter(folder, adapters.active_adapter, is_trainable=True, torch_device="cpu")
        mismatched = [*loaded.unexpected_keys, *loaded.missing_keys]
        cause = f"only one of them has {mismatched[0]}" if mismatched else None
    except Exception as error:  # torch and safetensors have errors of their own
        cause = first_line(error)
    if cause:
        raise InputError(f"model.adapter does not fit model.name: {cause}. Name the adapter's base.", "model")


def with_targets_of(checkpoint_file: Path, settings: ModelSettings) -> ModelSettings:
    """Put LoRA on every layer for which a checkpoint has an adapter."""
    if not settings.lora_rank:
        return settings
    try:
        with safe_open(checkpoint_file, "pt") as stored:
            targets = targets_to_resume(stored.keys(), settings.lora_targets)
    except (OSError, SafetensorError):  # these weights are not trained, or restoring them names the damage
        return settings
    return replace_keys(settings, {"lora_targets": targets})


def targets_to_resume(stored: Iterable[str], asked: LoraTargets) -> LoraTargets:
    """Widen the targets if a checkpoint, whose tensors `stored` names, has learnt in routers or experts."""
    if not isinstance(asked, str):
        return asked
    for name in stored:
        if _ROUTER.search(name) or (asked == "dense" and _EXPERT.search(name)):
            return "all"
    return asked


def _targets(model: Any, language_model: Any, kind: LoraTargets) -> dict[str, Any]:
    """Return the arguments of `LoraConfig` that name the targets."""
    inside = set(language_model.modules())
    if not isinstance(kind, str):
        return {"target_modules": _named_targets(model, inside, kind)}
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


def _named_targets(model: Any, inside: set[Any], wanted: Iterable[str]) -> list[str]:
    """Return the linear layers whose names end in one of these. `peft` would pass over a misspelt one."""
    linears = [
        name
        for name, module in model.named_modules()
        if module in inside
        and module is not model.get_output_embeddings()
        and isinstance(module, torch.nn.Linear | Conv1D)
    ]
    targets = []
    for ending in wanted:
        matching = [name for name in linears if f".{name}".endswith(f".{ending}")]
        if not matching:
            fix = suggest(ending, {name.rpartition(".")[2] for name in linears})
            raise InputError(f"model.lora_targets: the model's layers have no {ending}. {fix}", "model")
        targets += matching
    return targets
