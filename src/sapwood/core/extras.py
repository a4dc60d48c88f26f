"""Importing optional packages, with the install command if one is missing."""

import importlib
from importlib.util import find_spec
from typing import Any

from sapwood.core.errors import InputError


def require(module: str, extra: str) -> None:
    """Raise `InputError` unless the module's package is installed. It imports nothing."""
    package = module.partition(".")[0]
    if find_spec(package) is None:
        raise InputError(
            f"This needs the package {package}, from Sapwood's extra `{extra}`. "
            f"In Sapwood's folder, run: pip install '.[{extra}]'"
        )


def optional(module: str, extra: str) -> Any:
    """Import a module that comes with one of Sapwood's extras."""
    require(module, extra)
    return importlib.import_module(module)
