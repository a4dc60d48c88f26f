"""The settings of `sapwood forge`, which `--set` changes. docs/forge.md explains each key."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError

from sapwood.config.base import Count, Settings, Whole
from sapwood.config.models import ModelSettings
from sapwood.core.errors import InputError, suggest
from sapwood.sandbox import SandboxSettings

_TABLES: dict[str, type[BaseModel]] = {
    "writer": ModelSettings,
    "solver": ModelSettings,
    "sandbox": SandboxSettings,
}


class ForgeSettings(Settings):
    """How tasks are made and filtered."""

    seed: Whole = 0
    tasks: Count | None = None
    dependencies: Annotated[Path, Field(strict=False)] | None = None
    writer: ModelSettings | None = None
    solver: ModelSettings | None = None
    attempts: Annotated[Count, Field(ge=2)] = 4
    max_turns: Count = 30
    sandbox: SandboxSettings = SandboxSettings()


def load_settings(overrides: Mapping[str, Any]) -> ForgeSettings:
    """Build the settings from dotted keys. Raises `InputError` for an unknown key or a bad value."""
    values = _nested(overrides)
    try:
        settings = ForgeSettings.model_validate(values)
    except ValidationError as error:
        # The message leaves out the value, which may be an API key in the wrong place.
        problem = error.errors()[0]
        key = ".".join(map(str, problem["loc"]))
        raise InputError(f"{key}: {problem['msg']}. Fix that --set.") from None
    if settings.sandbox.backend == "unisolated":
        raise InputError(
            "forge calls the repository's functions with made-up arguments, so it needs a real sandbox. "
            "Leave sandbox.backend out, or name docker or podman."
        )
    return settings


def _nested(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Turn dotted keys into tables."""
    known = list(ForgeSettings.model_fields)
    for table, model in _TABLES.items():
        known += [f"{table}.{key}" for key in model.model_fields]

    values: dict[str, Any] = {}
    # Sorting puts `writer` before `writer.url`, so the two combine in either order.
    for key, value in sorted(overrides.items()):
        if key not in known:
            raise InputError(f"Unknown key {key}. {suggest(key, known)}")
        table, _, inner_key = key.partition(".")
        if not inner_key:
            values[key] = value
            continue
        earlier = values.get(table, {})
        if not isinstance(earlier, dict):  # a model that was given by its name alone
            earlier = {"name": earlier}
        values[table] = earlier | {inner_key: value}
    return values
