"""Shortening a text without copying the whole of it."""

import re

_MARKER = "\n[... {} characters cut ...]\n"
_EARLIER_MARKER = re.compile(r"\n\[\.\.\. (\d{1,15}) characters cut \.\.\.\]\n")


def cut(text: str, most: int) -> str:
    """`text` with at most `most` of its characters, taken from both ends."""
    if len(text) <= most:
        return text
    return without_middle(text, most // 2, most // 2)


def without_middle(text: str, head: int, tail: int) -> str:
    """The marker also counts what an earlier cut took from the same middle."""
    end = len(text) - tail
    removed = end - head
    if earlier := _EARLIER_MARKER.search(text, head, end):
        removed += int(earlier[1]) - len(earlier[0])
    return text[:head] + _MARKER.format(removed) + text[end:]
