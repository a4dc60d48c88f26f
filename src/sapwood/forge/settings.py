"""What `--set` can change. docs/forge.md explains each key."""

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
    seed: Whole = 0
    tasks: Count | None = None
    dependencies: Annotated[Path, Field(strict=False)] | None = None
    writer: ModelSettings | None = None
    solver: ModelSettings | None = None
    attempts: Annotated[Count, Field(ge=2)] = 4
    max_turns: Count = 30
    sandbox: SandboxSettings = SandboxSettings()


def load_settings(overrides: Mapping[str, Any]) -> ForgeSettings:
    known = [
        *ForgeSettings.model_fields,
        *(f"{n}.{key}" for n, t in _TABLES.items() for key in t.model_fields),
    ]
    values: dict[str, Any] = {}
    for key, value in sorted(overrides.items()):
        if key not in known:
            raise InputError(f"Unknown key {key}. {suggest(key, known)}")
        table, _, inner = key.partition(".")
        if inner:
            before = values.get(table, {})
            value = (before if isinstance(before, dict) else {"name": before}) | {inner: value}
        values[table] = value
    try:
        settings = ForgeSettings.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]  # without the value, which may be a key put in the wrong place
        raise InputError(
            f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}. Mend that --set."
        ) from None
    if settings.sandbox.backend == "unisolated":
        raise InputError(
            "forge calls the repository's functions with made-up arguments, so it needs a real sandbox. "
            "Leave sandbox.backend out, or name docker or podman."
        )
    return settings
