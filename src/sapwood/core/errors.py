"""Every failure has an owner: each error names the part of the run at fault."""

import difflib
from collections.abc import Collection, Iterable
from typing import Literal

from sapwood.core.redaction import redact_error

Part = Literal["tasks", "harness", "verifier", "state", "configuration", "algorithm", "model"]


class SapwoodError(Exception):
    """A failure whose message names the cause and the mend."""

    def __init__(self, message: str, part: Part = "configuration") -> None:
        super().__init__(redact_error(message))
        self.part = part


class InputError(SapwoodError):
    """The request cannot be run as given."""


class RunError(SapwoodError):
    """A run started and could not go on."""


def refuse_near_misses(prefix: str, given: Iterable[str], known: Collection[str]) -> None:
    """For keys that may be new, but are more likely misspelt if they are nearly a known one."""
    for name in given:
        if name not in known and (nearest := difflib.get_close_matches(name, known, n=1, cutoff=0.75)):
            raise InputError(f"Unknown key {prefix}.{name}. Did you mean {prefix}.{nearest[0]}?")


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence offering the nearest known word, or all of them if none is near."""
    choices = sorted(known)
    if nearest := difflib.get_close_matches(word, choices, n=1):
        return f"Did you mean {nearest[0]}?"
    return f"Choose from: {', '.join(choices)}."
