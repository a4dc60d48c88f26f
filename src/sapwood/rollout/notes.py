"""`harness.notes`: which of them an episode is shown."""

import functools
import re
from collections.abc import Sequence

from sapwood.core.message import Message


def recalled(notes: Sequence[str], opening: Sequence[Message], count: int) -> str:
    """Those that have the largest share of words in common with the opening, the nearest last."""
    if not notes:
        return ""
    asked = _words(" ".join(message.text for message in opening if message.speaker == "user"))
    nearest = sorted(notes, key=lambda note: -len(_words(note) & asked) / (len(_words(note) | asked) or 1))
    return "\n\n".join(reversed(nearest[:count]))


@functools.lru_cache(maxsize=4096)
def _words(text: str) -> frozenset[str]:
    return frozenset(re.findall(r"\w+", text.lower()))
