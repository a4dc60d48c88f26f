"""The environments and algorithms that other packages add, through entry points."""

import functools
from collections.abc import Mapping
from importlib.metadata import EntryPoint, entry_points
from typing import Any, Literal

from sapwood.core.errors import InputError

PluginKind = Literal["envs", "algorithms"]


@functools.cache
def installed(kind: PluginKind) -> Mapping[str, EntryPoint]:
    """Return the entry points by name, without importing any."""
    return {point.name: point for point in entry_points(group=f"sapwood.{kind}")}


def load_installed(kind: PluginKind, name: str) -> Any:
    """Import one, and blame its package if that fails."""
    point = installed(kind)[name]
    try:
        return point.load()
    except Exception as error:
        package = point.dist.name if point.dist else point.module
        raise InputError(
            f"{name}, from the package {package}, cannot be loaded ({type(error).__name__}: {error}). "
            "Fix or upgrade that package."
        ) from error
