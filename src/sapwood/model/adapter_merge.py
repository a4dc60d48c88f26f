"""Merges a stored adapter into its base, after which it is a model like any other."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from sapwood.core.digest import digest
from sapwood.core.errors import InputError
from sapwood.model.adapter_folder import BASE_KEY, Adapter

# With a resized embedding among `modules_to_save`, peft stores it under these names too.
_SPARE_COPIES = (".modules_to_save.weight", ".original_module.weight")


def merge_adapter(model: Any, adapter: Adapter) -> tuple[Any, str]:
    """Return the merged model, and a digest of the adapter."""
    import peft  # slow to import, and most runs do without

    config = peft.PeftConfig.from_pretrained(adapter.name, revision=adapter.revision)
    if config.is_prompt_learning or config.is_adaption_prompt:
        raise InputError(
            f"model.name: {adapter.name} is a learnt prompt, which cannot be merged into weights. "
            f"Give a LoRA adapter, or its base {adapter.base}.",
            "model",
        )
    if Path(adapter.name).is_dir() and not any(Path(adapter.name).glob("adapter_model.*")):
        raise InputError(f"model.name: {adapter.name} has no adapter_model.safetensors. Restore it.", "model")
    stored = peft.load_peft_weights(adapter.name, device="cpu", revision=adapter.revision)
    # peft freezes the whole base, so note which weights were frozen before, to restore that at the end.
    frozen = {name for name, weight in model.named_parameters() if not weight.requires_grad}
    with torch.random.fork_rng(devices=[]):  # new layers draw initial weights
        _fit_vocabulary(model, stored)
        adapted = peft.PeftModel(model, config)
    loaded = adapted.load_adapter(
        adapter.name, adapted.active_adapter, torch_device="cpu", revision=adapter.revision
    )
    unexpected = [key for key in loaded.unexpected_keys if not key.endswith(_SPARE_COPIES)]
    mismatched = [*unexpected, *loaded.missing_keys]
    if mismatched:
        raise InputError(
            f"model.name: the adapter {adapter.name} does not fit {adapter.base}: only one of them has "
            f"{mismatched[0]}. {adapter.fix}",
            "model",
        )
    _untie_adapted_embeddings(model)
    merged = adapted.merge_and_unload(safe_merge=True)
    for name, weight in merged.named_parameters():
        weight.requires_grad_(name not in frozen)
    return merged, _digest(adapter, stored)


def _fit_vocabulary(model: Any, stored: Mapping[str, torch.Tensor]) -> None:
    """Resize the embedding for an adapter that was trained with added tokens, and so holds a larger one."""
    embedding = model.get_input_embeddings()
    path = next(name for name, module in model.named_modules() if module is embedding)
    name = path.rpartition(".")[2]
    for key, tensor in stored.items():
        is_embedding = key.replace(".base_layer", "").endswith(f".{name}.weight")
        if is_embedding and len(tensor) != embedding.num_embeddings:
            model.resize_token_embeddings(len(tensor), mean_resizing=False)
            return


def _untie_adapted_embeddings(model: Any) -> None:
    """Untie the embedding from the head, or an adapter on either would be merged into both."""
    ends = [model.get_input_embeddings(), model.get_output_embeddings()]
    embedding, head = (getattr(end, "base_layer", end) for end in ends)
    is_adapted = [embedding, head] != ends
    if is_adapted and embedding.weight is head.weight:
        head.weight = torch.nn.Parameter(head.weight.detach().clone())
    if embedding.weight is not head.weight:
        model.config.tie_word_embeddings = False
        model.config.get_text_config().tie_word_embeddings = False


def _digest(adapter: Adapter, stored: Mapping[str, torch.Tensor]) -> str:
    values = hashlib.sha256()
    for key in sorted(stored):
        values.update(stored[key].float().numpy().tobytes())
    settings = {key: value for key, value in adapter.config.items() if key != BASE_KEY}  # the base may move
    return digest(settings, values.hexdigest())
