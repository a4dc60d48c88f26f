"""Chooses the number type of a run that trains, where `model.dtype` leaves that open."""

import platform
from dataclasses import replace

from sapwood.config.settings import Recipe
from sapwood.model.hardware import choose_hardware
from sapwood.runs.folder import RunFolder
from sapwood.runtime.context import RunContext


def with_stored_dtype(run: RunContext, folder: RunFolder) -> RunContext:
    """Let a run that resumes on the same kind of device keep the type in which it has computed."""
    model = run.recipe.model
    if model.dtype != "auto" or not folder.holds_run:
        return run
    device, dtype, *_ = folder.manifest().attempts[-1].hardware.split(", ")
    if device != choose_hardware(model).device.type:
        return run
    if dtype == "int16" and not run.recipe.computes_here:
        return run
    return replace(run, stored_dtype=dtype)


def prefers_int16(recipe: Recipe) -> bool:
    """Say whether a model that starts to train on a CPU should multiply in int16, if it is large enough."""
    is_faster = platform.machine().lower() in ("x86_64", "amd64")
    # Under LoRA, the sampler's rounded copy of the weights has no gradient's room to borrow.
    return recipe.model.dtype == "auto" and is_faster and recipe.computes_here and not recipe.model.lora_rank
