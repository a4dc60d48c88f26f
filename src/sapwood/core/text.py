"""Reading, shortening and printing text that comes from users, models and environments."""

import codecs
import io
import re
from typing import IO, Literal

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_CUT_MARKER = "\n[... {} characters cut ...]\n"
_EARLIER_CUT = re.compile(r"\n\[\.\.\. (\d{1,15}) characters cut \.\.\.\]\n")


def open_text(file: IO[bytes], errors: Literal["strict", "replace"] = "strict") -> IO[str]:
    """Wrap a seekable binary file as text, with universal newlines.

    It is UTF-8, unless it starts with the byte order mark of UTF-16, which PowerShell's `>` writes.
    """
    is_utf_16 = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    file.seek(0)
    return io.TextIOWrapper(file, "utf-16" if is_utf_16 else "utf-8-sig", errors)


def printable(text: str) -> str:
    """Escape terminal codes, and the marks that reverse the reading order."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def shorten(text: str, most: int, *, keep: Literal["start", "end"] = "start", one_line: bool = False) -> str:
    """Keep at most `most` characters from one end of `text`, and put "..." in the place of the rest."""
    kept = text[:most] if keep == "start" else text[-most:]
    if one_line:
        kept = " ".join(kept.split())
    if len(text) <= most:
        return kept
    return f"{kept}..." if keep == "start" else f"...{kept}"


def cut(text: str, most: int, marker: str = _CUT_MARKER) -> str:
    """Keep at most `most` characters of `text`, half from each end."""
    if len(text) <= most:
        return text
    return without_middle(text, most // 2, most // 2, marker)


def without_middle(text: str, head: int, tail: int, marker: str = _CUT_MARKER) -> str:
    """Keep `head` and `tail` characters, and put `marker`, formatted with the count of the rest, between."""
    end = len(text) - tail
    removed = end - head
    # A tool's result may be cut twice. The count includes what the first cut took from the same middle.
    earlier_cut = _EARLIER_CUT.search(text, head, end)
    if earlier_cut:
        removed += int(earlier_cut[1]) - len(earlier_cut[0])
    return text[:head] + marker.format(removed) + text[end:]
