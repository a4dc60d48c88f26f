"""Hashes and seeds that are the same in every process and on every machine."""

import hashlib
import json


def digest(*values: object) -> str:
    """A short hash of JSON-like values."""
    text = json.dumps(values, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def derive_seed(*coordinates: object) -> int:
    """A seed that depends on its coordinates alone, so that no draw depends on what ran before.

    It fits 31 bits, which every common generator accepts.
    """
    return int(digest(*coordinates), 16) >> 33
