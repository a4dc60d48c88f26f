"""Frozen weights in 4 bits, through `bitsandbytes`, and models that are stored quantized.

Only `model.quantization` says how weights are held. Without it, a quantized model is expanded as it loads.
"""

import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file

from sapwood.config.models import ModelSettings
from sapwood.core.errors import InputError
from sapwood.core.extras import require
from sapwood.model.hardware import choose_hardware
from sapwood.model.tensor_files import stored_buffers

log = logging.getLogger(__name__)

_SHARD_BYTES = 500_000_000
_FOUR_BITS = ("nf4", "fp4")
_OF_BITSANDBYTES = (*_FOUR_BITS, "int8")  # these are expanded once they are loaded
_EXPANDED_AS_READ = {"mxfp4": "Mxfp4Config", "fp8": "FineGrainedFP8Config"}  # with the class that asks for it
_NAME_THE_ORIGINAL = "name the unquantized model that it was made from, which its page gives as its base"


def stored_quantization(config: Any) -> str | None:
    """The format of the weights that go with a model's configuration, if they are quantized."""
    stored = getattr(config, "quantization_config", None)
    stored = stored or getattr(config.get_text_config(), "quantization_config", None)
    if not stored:
        return None
    if stored.get("load_in_4bit"):
        return stored.get("bnb_4bit_quant_type", "fp4")
    return "int8" if stored.get("load_in_8bit") else stored.get("quant_method", "an unnamed format")


def loading_options(settings: ModelSettings, dtype: torch.dtype, stored: str | None) -> dict[str, Any]:
    """Return the arguments of `from_pretrained` that quantize or expand the weights as they are read."""
    if stored:
        _check_stored(settings, stored)
    if stored in _EXPANDED_AS_READ:
        return {"quantization_config": getattr(transformers, _EXPANDED_AS_READ[stored])(dequantize=True)}
    if not stored and not settings.quantization:
        return {}
    require("bitsandbytes", "quantization")
    device = choose_hardware(settings).device if settings.quantization else "cpu"
    if stored:
        return {"device_map": {"": device}}
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=settings.quantization,
        bnb_4bit_use_double_quant=settings.double_quantization,
        bnb_4bit_compute_dtype=dtype,
    )
    return {"quantization_config": config, "device_map": {"": device}}


def finish_loading(model: Any, settings: ModelSettings, dtype: torch.dtype, stored: str | None) -> None:
    """Do what the arguments of `loading_options` could not ask for."""
    if settings.quantization:
        _compute_alike(model, dtype)
    elif stored:
        _expand(model, dtype, stored)
        keep = f" To keep it in 4 bits, set model.quantization={stored}." if stored in _FOUR_BITS else ""
        gigabytes = sum(weight.nbytes for weight in model.parameters()) / 1e9
        log.info("%s is stored in %s, and is expanded to %.1f GB.%s", settings.name, stored, gigabytes, keep)


def is_quantized(module: torch.nn.Module) -> bool:
    return hasattr(getattr(module, "weight", None), "quant_state")


def _check_stored(settings: ModelSettings, stored: str) -> None:
    problem = f"model.name: {settings.name} is quantized with {stored!s:.40}"
    if stored not in (*_OF_BITSANDBYTES, *_EXPANDED_AS_READ):
        raise InputError(
            f"{problem}, which Sapwood cannot load. Instead, {_NAME_THE_ORIGINAL}. To hold that in 4 bits, "
            "set model.quantization=nf4 and model.lora_rank=16.",
            "model",
        )
    if settings.quantization and settings.quantization != stored:
        fix = f"Set it to {stored}" if stored in _FOUR_BITS else "Leave it out"
        raise InputError(
            f"{problem}, and model.quantization is {settings.quantization}. {fix}, or {_NAME_THE_ORIGINAL}.",
            "model",
        )


def _expand(model: Any, dtype: torch.dtype, stored: str) -> None:
    if stored in _OF_BITSANDBYTES:
        model.dequantize(dtype)
    for weight in model.parameters():
        if weight.dtype != torch.float32:  # an expanded weight may be in bfloat16, whatever was asked for
            weight.data = weight.data.to(dtype)
    model.requires_grad_(True)


def _compute_alike(model: Any, dtype: torch.dtype) -> None:
    """Have each 4-bit layer compute in the same way for the sampler as for the learner."""
    for module in filter(is_quantized, model.modules()):
        module.compute_dtype = dtype
        module.compute_type_is_set = True
        # Or it would repack its weights for a kernel that has other rounding and no backward pass.
        module.support_avx512bf16_for_cpu = False


def save_merged(model: Any, folder: Path) -> None:
    """Save the weights that the model computes with, unquantized and with any adapters added.

    Rounding the sum to 4 bits again would lose what the adapters have learnt. It is written a shard at a
    time, as the whole may not fit in memory.
    """
    folder.mkdir(parents=True, exist_ok=True)
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(_shards(model), 1):
        file = f"model-{number:05d}.safetensors"
        save_file(shard, folder / file, {"format": "pt"})
        weight_map |= dict.fromkeys(shard, file)
    (folder / "model.safetensors.index.json").write_text(
        json.dumps({"metadata": {}, "weight_map": weight_map})
    )

    config = model.config.to_dict()
    del config["quantization_config"]
    type(model.config).from_dict(config | {"dtype": "float32"}).save_pretrained(folder)
    model.generation_config.save_pretrained(folder)


def _shards(model: Any) -> Iterator[dict[str, torch.Tensor]]:
    shard = stored_buffers(model)
    for name, weight in _merged_weights(model):
        shard[name] = weight.detach().to("cpu", torch.float32).contiguous()
        if sum(tensor.nbytes for tensor in shard.values()) > _SHARD_BYTES:
            yield shard
            shard = {}
    if shard:
        yield shard


def _merged_weights(model: Any) -> Iterator[tuple[str, torch.Tensor]]:
    from bitsandbytes.functional import dequantize_4bit

    # Experts that are stacked in one tensor have an adapter on that, and not on a layer.
    adapted_stacks = {
        module.get_param(): module for module in model.modules() if hasattr(module, "get_param")
    }
    for name, weight in model.named_parameters():
        if ".lora_" in name:
            continue
        adapted = adapted_stacks.get(weight)
        if hasattr(weight, "quant_state"):
            weight = dequantize_4bit(weight.data, weight.quant_state)
        if name.endswith(".base_layer.weight"):
            adapted = model.get_submodule(name.removesuffix(".base_layer.weight"))
        if adapted is not None:
            weight = weight.float() + adapted.get_delta_weight(adapted.active_adapters[0])
        yield name.replace(".base_layer", ""), weight
