"""Where things that are slow to make are kept between runs."""

import os
from pathlib import Path

from sapwood.core.errors import InputError


def cache_folder(name: str) -> Path:
    """Return a folder under `SAPWOOD_CACHE`, or else under ~/.cache/sapwood, and make it if need be."""
    cache = Path(os.environ.get("SAPWOOD_CACHE") or Path.home() / ".cache" / "sapwood").expanduser()
    try:
        (cache / name).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"Cannot write in {cache}: {error.strerror}. Set SAPWOOD_CACHE to another folder."
        ) from None
    return cache / name
