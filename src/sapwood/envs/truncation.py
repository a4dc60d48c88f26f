"""Bounds on what an environment hands back, applied before anything copies it."""

import array
import dataclasses
import traceback
from collections import UserList, deque
from collections.abc import ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from types import SimpleNamespace
from typing import Any

from pydantic import BaseModel

from sapwood.core.env import Step
from sapwood.core.image import Image
from sapwood.core.redaction import redact_error, redact_result
from sapwood.core.text import cut

MAX_RESULT = 1_000_000  # characters; the harness cuts further, to `harness.max_observation_tokens`
MAX_ERROR = 2_000  # characters of an exception's message
MAX_TRACE = 20_000  # characters of its traceback
MAX_TEXTS = 1_000  # in one observation; more are joined into one

_SPARE = 4  # so that a secret at the last cut is still whole when it is looked for
_ITEM = 3  # the least characters that an item takes, with its separator
_MAX_DEPTH = 50
_COLLECTIONS = (list, tuple, set, frozenset, deque, UserList, array.array)
_BITS_PER_DIGIT = 3


def bounded(step: Any) -> Any:
    """What `step` returned, with no observation above `MAX_RESULT`. Its type is checked later."""
    if not isinstance(step, Step):
        return pruned(step, MAX_RESULT)
    observation: Any = step.observation
    if not isinstance(observation, list | tuple):
        observation = pruned(observation, MAX_RESULT)
    elif len(observation) > MAX_TEXTS and all(isinstance(text, str) for text in observation):
        observation = cut("\n".join(pruned(observation, MAX_RESULT)), MAX_RESULT)
    elif len(observation) > MAX_TEXTS:
        observation = pruned(observation, MAX_RESULT)
    else:
        observation = [pruned(text, MAX_RESULT) for text in observation]
    return dataclasses.replace(step, observation=observation)


def shorten_messages(error: BaseException) -> None:
    """Cut the message of `error`, and of those behind it, so that printing them copies little."""
    pending, seen = [error], set[int]()
    while pending:
        if id(one := pending.pop()) in seen:
            continue
        seen.add(id(one))
        one.args = tuple(pruned(argument, _SPARE * MAX_ERROR) for argument in one.args)
        pending += filter(None, [one.__cause__, one.__context__])
        if isinstance(one, BaseExceptionGroup):
            pending += one.exceptions


def error_text(text: str, most: int = MAX_ERROR) -> str:
    """Without secrets, and within `most` characters."""
    return cut(redact_error(cut(text, _SPARE * most)), most)


def refusal_text(error: BaseException) -> str:
    """For the model. `LiveEnv` takes secrets out of it, but could not find one that was cut in two."""
    text = cut(str(error), _SPARE * MAX_ERROR)
    return text if len(text) <= MAX_ERROR else cut(redact_result(text, "invalid"), MAX_ERROR)


def trace_of(error: BaseException) -> str:
    return error_text("".join(traceback.format_exception(error)), MAX_TRACE)


def pruned(value: Any, most: int) -> Any:
    """`value` itself if it would print within about `most` characters, and else a copy of its two ends."""
    return _pruned(value, most, 0)


def _pruned(value: Any, most: int, depth: int) -> Any:
    if _size(value, most) <= most:
        return value
    if isinstance(value, str):
        return cut(value, most)
    if isinstance(value, bytes | bytearray):
        half = most // 2
        return value[:half] + b"[... %d bytes cut ...]" % (len(value) - 2 * half) + value[len(value) - half :]
    if _parts(value) is None:
        return cut(_printed(value), most)
    if depth == _MAX_DEPTH:
        return "[... cut ...]"
    if (fields := _fields(value)) is None:
        head, missing, tail = _ends(value, most, depth)
        return [*head, *[f"[... {missing} items cut ...]"] * bool(missing), *tail]
    head, missing, tail = _ends(fields.items(), most, depth)
    entries = [*head, *[("...", f"[{missing} items cut]")] * bool(missing), *tail]
    return dict(entries)


def _ends(items: Any, most: int, depth: int) -> tuple[list[Any], int, list[Any]]:
    """The first items, how many are left out, and the last items."""
    head = _first(iter(items), len(items), most // 2, depth)
    backwards: Iterator[Any] = reversed(items) if hasattr(items, "__reversed__") else iter(())
    tail = _first(backwards, len(items) - len(head), most // 2, depth)
    return head, len(items) - len(head) - len(tail), tail[::-1]


def _first(items: Iterator[Any], count: int, room: int, depth: int) -> list[Any]:
    taken: list[Any] = []
    for item in items:
        if room <= 0 or len(taken) == count:
            break
        size = _size(item, room)
        if size > room and isinstance(item, tuple) and len(item) == 2:  # a key stays with its value
            item = tuple(_pruned(part, max(room, MAX_ERROR), depth + 1) for part in item)
        elif size > room:
            item = _pruned(item, max(room, MAX_ERROR), depth + 1)
        taken.append(item)
        room -= size
    return taken


def _size(value: Any, most: int) -> int:
    """Roughly its characters in print. Counting stops once they pass `most`."""
    size = 0
    pending: list[Iterator[Any]] = [iter([value])]
    while pending and size <= most:
        for item in pending[-1]:
            parts = _parts(item)
            size += _length(item) if parts is None else 0
            size += _ITEM * (len(pending) > 1)
            if size > most:
                break
            if parts is not None:
                pending.append(iter(parts))
                break
        else:
            pending.pop()
    return size


def _length(value: Any) -> int:
    if isinstance(value, str | bytes | bytearray):
        return len(value)
    if isinstance(value, int):
        return value.bit_length() // _BITS_PER_DIGIT
    if value is None or isinstance(value, float | Image):
        return 0
    return len(_printed(value))  # only its own `__str__` knows what it shows


def _printed(value: Any) -> str:
    try:
        return str(value)
    except Exception:  # whatever prints it for the model will say so
        return ""


def _parts(value: Any) -> Iterable[Any] | None:
    if isinstance(value, str | int | float | Image):
        return None
    if isinstance(value, _COLLECTIONS):
        return value
    if isinstance(value, KeysView | ValuesView | ItemsView):
        return value
    fields = _fields(value)
    return None if fields is None else fields.items()


def _fields(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if type(value) is SimpleNamespace:
        return vars(value)
    if isinstance(value, BaseModel):
        shown = type(value).model_fields.items()
        return {name: getattr(value, name) for name, field in shown if not field.exclude}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.repr}
    return None
