"""Sapwood's errors, each of which names the part of the run at fault, and hints for misspelt names."""

import difflib
from collections.abc import Collection, Iterable
from typing import Literal

from sapwood.core.redaction import redact_error

Part = Literal["tasks", "harness", "verifier", "state", "configuration", "algorithm", "model"]

_NEAR_MISS = 0.75  # the similarity from which a new name is taken for a misspelt one


class SapwoodError(Exception):
    """The base of Sapwood's errors: its message names the cause and the fix, and `part` what is at fault."""

    def __init__(self, message: str, part: Part = "configuration") -> None:
        super().__init__(redact_error(message))
        self.part = part


class InputError(SapwoodError):
    """The request cannot be run as given."""


class RunError(SapwoodError):
    """A run started and could not go on."""


def first_line(error: BaseException | str) -> str:
    """Return the start of a library's message, to be quoted within one of ours."""
    return str(error).strip().partition("\n")[0].rstrip(".")


def refuse_near_misses(prefix: str, given: Iterable[str], known: Collection[str]) -> None:
    """In a table that takes new keys, refuse one that is so near a known key that it is likely a typo."""
    for name in given:
        if name in known:
            continue
        nearest = difflib.get_close_matches(name, known, n=1, cutoff=_NEAR_MISS)
        if nearest:
            raise InputError(f"Unknown key {prefix}.{name}. Did you mean {prefix}.{nearest[0]}?")


def suggest(word: str, known: Iterable[str]) -> str:
    """Return a sentence that offers the nearest known word, or all of them if none is near."""
    choices = sorted(known)
    nearest = difflib.get_close_matches(word, choices, n=1)
    if nearest:
        return f"Did you mean {nearest[0]}?"
    return f"Choose from: {', '.join(choices)}."
