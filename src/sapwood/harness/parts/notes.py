"""`harness.notes`: which of them an episode is shown."""

import functools
import re
from collections.abc import Sequence

from sapwood.core.message import Message


def recalled(notes: Sequence[str], opening: Sequence[Message], count: int) -> str:
    """Those that have the largest share of words in common with the opening, the nearest last."""
    if not notes:
        return ""
    asked = " ".join(message.text for message in opening if message.speaker == "user")
    nearest = sorted(notes, key=lambda note: -likeness(note, asked))
    return "\n\n".join(reversed(nearest[:count]))


def likeness(first: str, second: str) -> float:
    """The share of their words that two texts have in common."""
    return len(_words(first) & _words(second)) / (len(_words(first) | _words(second)) or 1)


@functools.lru_cache(maxsize=4096)
def _words(text: str) -> frozenset[str]:
    return frozenset(re.findall(r"\w+", text.lower()))
