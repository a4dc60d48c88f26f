"""A model's tensors in files: those to write beside its weights, and reading without a second copy."""

from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from sapwood.core.errors import InputError, first_line


def stored_buffers(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Return what a model's files hold beside its parameters, such as the bias of a router."""
    stored = model.state_dict().keys()
    named = model.named_buffers()
    return {name.replace(".base_layer", ""): buffer.cpu() for name, buffer in named if name in stored}


def fill(tensors: Mapping[str, torch.Tensor], file: Path) -> None:
    try:
        with safe_open(file, "pt") as stored, torch.no_grad():
            for key, tensor in tensors.items():
                tensor.copy_(stored.get_tensor(key))
    except (OSError, ValueError, SafetensorError) as error:
        fix = "Move that checkpoint away to resume from the one before."
        raise InputError(f"{file.parent} is damaged ({first_line(error)}). {fix}") from error
