"""Converting the values of a log, where any field may be missing or of another type. Nothing here raises."""

import json
import math
import re
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

LARGEST = 1e30  # so that squares and sums stay finite
_LARGEST_COUNT = 1e15  # which a float still holds exactly
_TASK_NAME_CHARACTERS = 60
_BOOLEANS = {"true": 1.0, "false": 0.0}
_THOUSANDS_SEPARATOR = re.compile(r"(?<=\d)[,.\s'](?=\d{3}\b)")


def to_float(value: Any) -> float | None:
    """Return any number, NaN and infinity too. A comma is a decimal mark, as a spreadsheet writes it."""
    if isinstance(value, str):
        word = value.strip().lower()
        if word in _BOOLEANS:
            return _BOOLEANS[word]
        value = word.replace(",", ".").replace("\u2212", "-")
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return None


def to_finite(value: Any) -> float | None:
    """Return a finite number, clipped to the size `LARGEST`."""
    number = value if type(value) is float else to_float(value)
    if number is None or not math.isfinite(number):
        return None
    return max(-LARGEST, min(LARGEST, number))


def to_count(value: Any) -> int | None:
    """Return a whole number that is not negative, such as a step."""
    if isinstance(value, str):
        value = _THOUSANDS_SEPARATOR.sub("", value)
    number = to_finite(value)
    if number is None or not 0 <= number < _LARGEST_COUNT:
        return None
    return int(number)


def to_dict(value: Any) -> Mapping[str, Any]:
    return value if isinstance(value, dict) else {}


def to_list(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list) else ()


def to_text(value: Any) -> str:
    """Return any value as text. A list is taken for the parts of a message's content."""
    if value is None:
        return ""
    if isinstance(value, str):
        return value
    if isinstance(value, list):
        return "".join(map(_content_part, value))
    return json.dumps(value, default=str, ensure_ascii=False)


def _content_part(part: Any) -> str:
    if isinstance(part, dict):
        return str(part.get("text") or f"[{part.get('type')}]")
    return str(part)


def lookup(value: Any, dotted: str) -> Any:
    """Return what nested objects hold at a dotted key, or None. A key with dots in it comes first."""
    if dotted in to_dict(value):
        return value[dotted]
    for key in dotted.split("."):
        value = to_dict(value).get(key)
    return value


def single_answer(value: Any) -> str | None:
    """Return the expected answer if there is just one. Of several, any would make the others look wrong."""
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if not isinstance(value, str | int | float):
        return None
    return str(value) or None


def numbers_in(values: Mapping[str, Any]) -> dict[str, float]:
    """Return the entries that are finite numbers, and not text that spells one."""
    numbers = {key: to_finite(value) for key, value in values.items() if isinstance(value, int | float)}
    return {key: number for key, number in numbers.items() if number is not None}


def task_name(prompt: str, answer: str | None = None) -> str:
    """Name a task in a log without ids: by its prompt's last words, and a checksum to tell it from others."""
    checksum = zlib.crc32(f"{prompt}{answer}".encode(errors="replace"))
    words = prompt[-_TASK_NAME_CHARACTERS:].split()
    if len(prompt) > _TASK_NAME_CHARACTERS:
        words = ["...", *words[1:]]  # the first may be only the end of a word
    return f"{' '.join(words)} #{checksum:08x}"
