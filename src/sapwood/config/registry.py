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
from sapwood.core.user_code import FILE_MODULE_PREFIX, import_named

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
    for kind in PIECE_KINDS:
        if callable(keys.get(kind)):
            keys[kind] = _name_of(keys[kind], kind, name)
    return keys


def _name_of(function: Function, kind: PieceKind, preset_name: str) -> str:
    """Return the name or the path by which a stored recipe finds a preset's piece again."""
    declaration = declaration_of(function)
    if declaration and builtin().pieces[kind].get(declaration.name) is function:
        return declaration.name
    # A module that was loaded from a file has no name that another process could import.
    file = preset_name.rpartition(":")[0]
    is_beside_preset = function.__module__.startswith(FILE_MODULE_PREFIX)
    return f"{file if is_beside_preset else function.__module__}:{function.__name__}"
