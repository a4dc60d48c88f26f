"""Plain values to a checked `Recipe`, or one error that names the key and the mend."""

import copy
import difflib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from sapwood.core.errors import InputError, suggest
from sapwood.recipes.files import builtin_names, read_recipe
from sapwood.recipes.paths import anchor_paths
from sapwood.recipes.settings import FORMAT, ModelSettings, Recipe, Settings

_TRUNCATED_SAMPLING = ("top_p", "top_k", "min_p")
_NEW_ENV = ("env.name", "env.mix")


def load_recipe(
    source: str | Path, overrides: Mapping[str, Any] | None = None, *, default_model: str | None = None
) -> Recipe:
    """Load a built-in recipe or a file, and set `overrides` by dotted key."""
    written = read_recipe(source)
    values: dict[str, Any] = {"model": {"name": default_model} if default_model else {}, "env": {}}
    for key, value in written.items():
        if value is not None or key not in _sections():  # YAML reads an empty section as null
            _assign(values, str(key), value)
    anchor_paths(values, Path(source).expanduser().parent)
    if source in builtin_names() and any(key.startswith(_NEW_ENV) for key in overrides or ()):
        values["env"] = {}  # its options were for another environment
    for key, value in (overrides or {}).items():
        _assign(values, key, value)
    anchor_paths(values, Path.cwd())
    if isinstance(version := values.get("format"), int) and version > FORMAT:
        raise InputError(f"{source} has format {version}, and this Sapwood reads {FORMAT}. Upgrade Sapwood.")
    try:
        return Recipe.model_validate(values).resolved()
    except ValidationError as error:
        # A misspelt key also makes the right one missing; the misspelling is the cause.
        first = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        raise InputError(f"{source}: {_explain(first, values)}") from None


def recipe_keys() -> list[str]:
    sections = _sections()
    inner = [f"{name}.{key}" for name, section in sections.items() for key in section.model_fields]
    return [name for name in Recipe.model_fields if name not in sections] + inner


def _sections() -> dict[str, type[Settings]]:
    kinds = {name: field.annotation for name, field in Recipe.model_fields.items()}
    return {
        name: kind for name, kind in kinds.items() if isinstance(kind, type) and issubclass(kind, Settings)
    }


def _assign(values: dict[str, Any], key: str, value: Any) -> None:
    *parents, last = key.split(".")
    table = values
    for name in parents:
        if table.get(name) is None:
            table[name] = {}
        table = table[name]
        if not isinstance(table, dict):
            raise InputError(f"Cannot set {key}: {name} is a value, not a section. Set {name} itself.")
    if isinstance(value, dict) and isinstance(table.get(last), dict):
        table[last] |= copy.deepcopy(value)
    else:
        table[last] = copy.deepcopy(value)


def _explain(problem: Mapping[str, Any], values: Mapping[str, Any]) -> str:
    key = ".".join(map(str, problem["loc"]))
    match problem["type"]:
        case "extra_forbidden":
            inner = problem["input"]
            if key.startswith("eval.against."):
                return f"unknown key {key}. {suggest(key.rpartition('.')[2], ModelSettings.model_fields)}"
            if key in values and isinstance(inner, dict) and inner:
                key += f".{next(iter(inner))}"
            return f"unknown key {key}. {_nearest_key(key)}"
        case "missing":
            return f"{key} is missing. Add it to the recipe, or pass --set {key}=..."
        case "value_error":
            return f"{problem['ctx']['error']}."
        case "model_type":
            keys = [known for known in recipe_keys() if known.startswith(f"{key}.")]
            return f"{key} is a section, not a value. Set one of its keys, such as {keys[0]}."
    return f"{key} cannot be {problem['input']!r:.80}. {problem['msg']}."


def _nearest_key(key: str) -> str:
    section, _, name = key.rpartition(".")
    if name in _TRUNCATED_SAMPLING:
        return (
            f"{name} would make the sampler's distribution differ from the learner's. "
            "Remove it, and lower rollout.temperature instead."
        )
    keys = recipe_keys()
    by_name = {
        known.rpartition(".")[2]: known for known in keys if known.count(".") < 1 or "name" not in known
    }
    by_name |= {
        "learning_rate": "learner.lr",
        "num_generations": "algorithm.group_size",
        "beta": "algorithm.kl",
    }
    by_name |= {known.rpartition(".")[2]: known for known in keys if known.startswith(f"{section}.")}
    if near := difflib.get_close_matches(name.lower(), by_name, n=1, cutoff=0.75):
        return f"Did you mean {by_name[near[0]]}?"
    return suggest(key, [known for known in keys if known.startswith(f"{section}.")] or keys)
