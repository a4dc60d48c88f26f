"""A stored recipe lacks its secrets. They must be given again to run it, and may have changed."""

from collections.abc import Iterator, Mapping
from typing import Any

from sapwood.config.algorithm_table import BARE_KEYS
from sapwood.config.secrets import HIDDEN_IN_TEXT, TABLES_OF_OPTIONS, option_without_secrets
from sapwood.config.settings import Recipe
from sapwood.core.errors import InputError
from sapwood.core.redaction import HIDDEN


def refuse_hidden(recipe: Recipe) -> None:
    """Refuse a stored recipe that still has hidden values, and name every key to give again."""
    values = recipe.model_dump(mode="json")
    keys = [key for name, value in values.items() for key in _hidden_keys(name, value)]
    if keys:
        flags = " ".join(f"--set {key}=..." for key in keys)
        verb = "was" if len(keys) == 1 else "were"
        raise InputError(f"{', '.join(keys)} {verb} hidden when this recipe was stored. Pass {flags}")


def refuse_secrets(options: Mapping[str, object]) -> None:
    """Refuse secrets among the options of a `variant` layer, which are stored as they are."""
    for name, value in options.items():
        if option_without_secrets(name, value) != value:
            raise InputError(f"{name} looks like a secret, which a variant cannot change. Set it in [env].")


def equal_except_secrets(stored: Any, given: Any) -> bool:
    """Compare two values whose secrets are hidden. One may hide more, if the rules or variables differ."""
    if isinstance(stored, dict) and isinstance(given, dict):
        if stored.keys() != given.keys():
            return False
        return all(equal_except_secrets(stored[key], given[key]) for key in stored)
    if isinstance(stored, list) and isinstance(given, list):
        return len(stored) == len(given) and all(map(equal_except_secrets, stored, given))
    return stored == given or _fits(stored, given) or _fits(given, stored)


def _fits(hidden: Any, value: Any) -> bool:
    """Return whether `value` matches `hidden`, in which each mark stands for any text."""
    if hidden == HIDDEN:
        return True
    if not (isinstance(hidden, str) and isinstance(value, str)):
        return False
    first, *parts = hidden.replace(HIDDEN_IN_TEXT, HIDDEN).split(HIDDEN)
    if not (parts and value.startswith(first) and value.endswith(parts[-1])):
        return False
    rest = value[len(first) : len(value) - len(parts[-1])]
    for part in parts[:-1]:
        if part not in rest:
            return False
        rest = rest[rest.index(part) + len(part) :]
    return True


def _hidden_keys(key: str, value: Any) -> Iterator[str]:
    """Yield the innermost keys that hold a hidden value and that `--set` can name."""
    if isinstance(value, dict) and not any("." in name or "=" in name for name in value):
        for name, inner in value.items():
            yield from _hidden_keys(f"{key}.{name}", inner)
    elif key in ("layers", "stages"):
        for index, inner in enumerate(value):
            yield from _hidden_keys(f"{key}.{index}", inner)
    elif HIDDEN_IN_TEXT in str(value) or (HIDDEN in str(value) and _is_an_option(key)):
        yield key


def _is_an_option(key: str) -> bool:
    parts = key.split(".")
    is_of_an_env = key.startswith(("env.", "eval.ood.")) and "patches" not in parts
    is_of_a_method = "algorithm" in parts[:-1] and parts[-1] not in BARE_KEYS
    return is_of_an_env or is_of_a_method or any(part in TABLES_OF_OPTIONS for part in parts)
