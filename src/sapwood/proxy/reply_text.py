"""Where a reply's text is divided: at a stop string or a tag, and for a stream."""

import bisect
from collections.abc import Callable, Sequence


def first_stop(text: str, stops: Sequence[str]) -> str | None:
    """The stop string that was completed first, if the text has one."""
    found = [stop for stop in stops if stop in text]
    return min(found, key=lambda stop: (text.index(stop) + len(stop), -len(stop)), default=None)


def tokens_through(ids: Sequence[int], decode: Callable[[Sequence[int]], str], end: str) -> int:
    """How many of the tokens it takes to complete the text `end`, or all of them if it never comes."""
    return bisect.bisect_left(range(len(ids)), True, key=lambda count: end in decode(ids[:count]))


def safe_to_stream(text: str, stops: Sequence[str], open_tag: str) -> str:
    """The text without an end that may yet turn out to be half of a character, a stop string or a tag."""
    if open_tag.startswith(text.lstrip()):
        return ""
    text = text.rstrip("\ufffd")
    held_back = 0
    for stop in stops:
        for size in range(1, min(len(stop), len(text) + 1)):
            if text.endswith(stop[:size]):
                held_back = max(held_back, size)
    return text[: len(text) - held_back]
