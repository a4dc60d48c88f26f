"""`harness.notes`: which of them an episode is shown."""

import functools
import re
from collections.abc import Sequence

from sapwood.core.message import Message


def relevant_notes(notes: Sequence[str], opening: Sequence[Message], count: int) -> str:
    """The `count` notes that overlap most with the opening, as one text with the nearest last."""
    if not notes:
        return ""
    query = " ".join(message.text for message in opening if message.speaker == "user")
    nearest_first = sorted(notes, key=lambda note: -word_overlap(note, query))
    return "\n\n".join(reversed(nearest_first[:count]))


def word_overlap(first: str, second: str) -> float:
    """The Jaccard similarity of two texts' words."""
    shared = _words(first) & _words(second)
    union = _words(first) | _words(second)
    return len(shared) / len(union) if union else 0.0


@functools.lru_cache(maxsize=4096)
def _words(text: str) -> frozenset[str]:
    return frozenset(re.findall(r"\w+", text.lower()))
