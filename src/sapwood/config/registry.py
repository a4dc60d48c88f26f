"""Finding pieces and presets: the built-in ones by name, and a user's by path."""

import functools
import importlib
import pkgutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any, TypeVar

from sapwood.config.base import is_user_code
from sapwood.config.pieces import PIECE_KINDS, Function, Options, PieceKind, declaration_of
from sapwood.config.presets import Preset
from sapwood.core.errors import InputError, suggest
from sapwood.core.plugins import installed, load_installed
from sapwood.core.user_code import FILE_MODULE_PREFIX, import_location, import_named

T = TypeVar("T")

# Searched by name on first use, so that a new module there needs no entry anywhere. None imports torch.
_PACKAGES = ("sapwood.algorithms", "sapwood.methods")


@dataclass(frozen=True)
class Registry:
    """Everything that the built-in modules declare."""

    pieces: dict[PieceKind, dict[str, Function]]
    presets: dict[str, Preset]
    options: dict[str, type[Options]]  # the class that declares each key


@functools.cache
def builtin() -> Registry:
    registry = Registry(pieces={kind: {} for kind in PIECE_KINDS}, presets={}, options={})
    for module in _builtin_modules():
        for value in vars(module).values():
            declaration = declaration_of(value)
            if declaration:
                _add(registry.pieces[declaration.kind], declaration.name, value)
            elif isinstance(value, Preset):
                _add(registry.presets, value.name, value)
            elif isinstance(value, type) and issubclass(value, Options):
                for key in value.model_fields:
                    _add(registry.options, key, value)
    return registry


def _add(entries: dict[str, T], name: str, value: T) -> None:
    # A module also holds what it imports, so the same object may come twice.
    if entries.setdefault(name, value) is not value:
        raise RuntimeError(f"Two built-in modules declare {name}: {entries[name]!r} and {value!r}.")


def _builtin_modules() -> Iterator[ModuleType]:
    for name in _PACKAGES:
        package = importlib.import_module(name)
        for module in pkgutil.iter_modules(package.__path__):
            yield importlib.import_module(f"{name}.{module.name}")


def find_function(key: str, name: str, known: Mapping[str, Function]) -> Function:
    """Return what the recipe's `key` names: one of the `known` functions, or a user's as `file.py:name`."""
    if name in known:
        return known[name]
    if not is_user_code(name):
        raise InputError(
            f"{key}: there is no {name}. {suggest(name, known)} Name your own as file.py:name.", "algorithm"
        )
    found = import_named(name)
    if not callable(found):
        raise InputError(f"{key}: {name} is {found!r:.60}. Name a function.", "algorithm")
    return found


def find_piece(kind: PieceKind, name: str) -> Function:
    function = find_function(f"algorithm.{kind}", name, builtin().pieces[kind])
    declaration = declaration_of(function)
    if declaration and declaration.kind != kind:
        raise InputError(
            f"algorithm.{kind}: {name} is declared as a {declaration.kind}. "
            f"Give it in algorithm.{declaration.kind}.",
            "algorithm",
        )
    return function


def preset_names() -> list[str]:
    return [*sorted(builtin().presets), *sorted(installed("algorithms").keys() - builtin().presets.keys())]


def find_preset(name: str) -> Preset:
    """Return a built-in preset, one that an installed package adds, or a user's as `file.py:NAME`."""
    if name in builtin().presets:
        return builtin().presets[name]
    if name in installed("algorithms"):
        found = load_installed("algorithms", name)
    elif is_user_code(name):
        found = import_named(name)
    elif name.endswith(".py"):
        raise InputError(f"algorithm.name={name} is only a file. Name the Preset in it, as {name}:NAME.")
    else:
        raise InputError(f"there is no algorithm {name}. {suggest(name.lower(), preset_names())}")
    if isinstance(found, Preset):
        return found
    if isinstance(found, Mapping):
        preset = Preset(name)
        preset.keys.update(found)
        return preset
    raise InputError(f"The algorithm {name} is no Preset, and no dict of keys of [algorithm]. Make it one.")


def preset_keys(name: str, table: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Return the keys that a preset sets in the recipe's `table`, with every piece as a recipe names it."""
    preset = find_preset(name)
    keys = dict(preset.keys)
    for option, further_keys in preset.if_given.items():
        if table and table.get(option):
            keys |= further_keys
    return _with_piece_names(keys, name)


def preset_stages(name: str) -> list[dict[str, Any]]:
    """Return a preset's stages as a recipe would list them."""
    stages = [dict(stage) for stage in find_preset(name).stages]
    for stage in stages:
        if isinstance(stage.get("algorithm"), Mapping):
            stage["algorithm"] = _with_piece_names(stage["algorithm"], name)
    return stages


def _with_piece_names(keys: Mapping[str, Any], preset_name: str) -> dict[str, Any]:
    named = dict(keys)
    for kind in PIECE_KINDS:
        if callable(keys.get(kind)):
            named[kind] = _name_of(keys[kind], kind, preset_name)
    return named


def _name_of(function: Function, kind: PieceKind, preset_name: str) -> str:
    """Return the name or the path by which a stored recipe finds this very function again.

    It is looked up by identity, because a wrapper may have the `__name__` of the function inside it.
    """
    for name, known in builtin().pieces[kind].items():
        if known is function:
            return name
    locations = [preset_name.rpartition(":")[0]]
    if preset_name in installed("algorithms"):
        locations = [installed("algorithms")[preset_name].module]
    # A module that was loaded from a file has no name that another process could import.
    own_module = getattr(function, "__module__", None) or ""
    if not own_module.startswith(FILE_MODULE_PREFIX):
        locations.append(own_module)
    for location in filter(None, locations):
        for name, value in vars(import_location(location)).items():
            if value is function:
                return f"{location}:{name}"
    raise InputError(
        f"The {kind} of the preset {preset_name} has no name that a recipe could store. "
        "Assign it to a name at the top level of that file.",
        "algorithm",
    )
