"""Reading, shortening and printing text that comes from users, models and environments."""

import codecs
import io
import re
from typing import IO, Literal

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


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
