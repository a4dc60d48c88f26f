"""Hashes and seeds that are the same in every process and on every machine."""

import hashlib
import json

_DIGEST_BITS = 64
_SEED_BITS = 31  # which every common generator accepts


def digest(*values: object) -> str:
    """Return a short hash of JSON-like values."""
    text = json.dumps(values, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[: _DIGEST_BITS // 4]


def derive_seed(*coordinates: object) -> int:
    """Return a seed that depends on its coordinates alone, so that no draw depends on what ran before.

    That is what lets concurrent episodes, and a resumed run, repeat exactly.
    """
    return int(digest(*coordinates), 16) >> (_DIGEST_BITS - _SEED_BITS)
