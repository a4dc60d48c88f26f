"""Truncates what an environment hands back, before anything copies it."""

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

# Text is first cut to so many times its limit, so that a secret at the last cut is whole when looked for.
_REDACTION_MARGIN = 4
_MIN_ITEM_SIZE = 3  # the characters that an item takes, with its separator
_MAX_DEPTH = 50
_COLLECTIONS = (list, tuple, set, frozenset, deque, UserList, array.array)
_BITS_PER_DIGIT = 3  # an estimate, as `str` refuses a very large integer


def truncate_step(step: Any) -> Any:
    """What `step` returned, with no observation above `MAX_RESULT`. Its type is checked later."""
    if not isinstance(step, Step):
        return truncate(step, MAX_RESULT)
    observation: Any = step.observation
    if not isinstance(observation, list | tuple):
        observation = truncate(observation, MAX_RESULT)
    elif len(observation) <= MAX_TEXTS:
        observation = [truncate(text, MAX_RESULT) for text in observation]
    elif all(isinstance(text, str) for text in observation):
        observation = cut("\n".join(truncate(observation, MAX_RESULT)), MAX_RESULT)
    else:
        observation = truncate(observation, MAX_RESULT)
    return dataclasses.replace(step, observation=observation)


def shorten_messages(error: BaseException) -> None:
    """Cut the message of `error`, and of those behind it, so that printing them copies little."""
    pending = [error]
    seen = set[int]()
    while pending:
        error = pending.pop()
        if id(error) in seen:
            continue
        seen.add(id(error))
        error.args = tuple(truncate(argument, _REDACTION_MARGIN * MAX_ERROR) for argument in error.args)
        pending += filter(None, [error.__cause__, error.__context__])
        if isinstance(error, BaseExceptionGroup):
            pending += error.exceptions


def error_text(text: str, limit: int = MAX_ERROR) -> str:
    """The text without secrets, and within `limit` characters."""
    redacted = redact_error(cut(text, _REDACTION_MARGIN * limit))
    return cut(redacted, limit)


def refusal_text(error: BaseException) -> str:
    """The error's message, for the model to read."""
    text = cut(str(error), _REDACTION_MARGIN * MAX_ERROR)
    if len(text) <= MAX_ERROR:
        return text
    # `LiveEnv` takes secrets out of every result, but could not find one that was cut in two.
    return cut(redact_result(text, "invalid"), MAX_ERROR)


def error_trace(error: BaseException) -> str:
    """The error's traceback without secrets, and within `MAX_TRACE` characters."""
    return error_text("".join(traceback.format_exception(error)), MAX_TRACE)


def truncate(value: Any, limit: int, depth: int = 0) -> Any:
    """`value` itself if it would print within about `limit` characters, and else a copy of its two ends."""
    if _printed_size(value, limit) <= limit:
        return value
    if isinstance(value, str):
        return cut(value, limit)
    if isinstance(value, bytes | bytearray):
        half = limit // 2
        return value[:half] + b"[... %d bytes cut ...]" % (len(value) - 2 * half) + value[len(value) - half :]
    if _children(value) is None:
        return cut(_printed(value), limit)
    if depth == _MAX_DEPTH:
        return "[... cut ...]"
    fields = _fields(value)
    if fields is None:
        head, missing, tail = _ends(value, limit, depth)
        marker = [f"[... {missing} items cut ...]"] if missing else []
        return [*head, *marker, *tail]
    head, missing, tail = _ends(fields.items(), limit, depth)
    marker_entry = [("...", f"[{missing} items cut]")] if missing else []
    return dict([*head, *marker_entry, *tail])


def _ends(items: Any, limit: int, depth: int) -> tuple[list[Any], int, list[Any]]:
    """The first items, how many are left out, and the last items."""
    head = _take(iter(items), len(items), limit // 2, depth)
    backwards: Iterator[Any] = reversed(items) if hasattr(items, "__reversed__") else iter(())
    tail = _take(backwards, len(items) - len(head), limit // 2, depth)
    return head, len(items) - len(head) - len(tail), tail[::-1]


def _take(items: Iterator[Any], count: int, room: int, depth: int) -> list[Any]:
    """Up to `count` items, until they fill `room` characters. The one that overflows is truncated."""
    taken: list[Any] = []
    for item in items:
        if room <= 0 or len(taken) == count:
            break
        size = _printed_size(item, room)
        if size > room and isinstance(item, tuple) and len(item) == 2:  # a key stays with its value
            item = tuple(truncate(part, max(room, MAX_ERROR), depth + 1) for part in item)
        elif size > room:
            item = truncate(item, max(room, MAX_ERROR), depth + 1)
        taken.append(item)
        room -= size
    return taken


def _printed_size(value: Any, limit: int) -> int:
    """Roughly its characters in print. Counting stops once they pass `limit`."""
    size = 0
    # A stack of iterators, and no recursion, as a value may be nested deeply or hold itself.
    stack: list[Iterator[Any]] = [iter([value])]
    while stack and size <= limit:
        for item in stack[-1]:
            children = _children(item)
            if children is None:
                size += _leaf_size(item)
            if len(stack) > 1:
                size += _MIN_ITEM_SIZE
            if size > limit:
                break
            if children is not None:
                stack.append(iter(children))
                break
        else:
            stack.pop()
    return size


def _leaf_size(value: Any) -> int:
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


def _children(value: Any) -> Iterable[Any] | None:
    """The items of a container, or None if the value is no container."""
    if isinstance(value, str | int | float | Image):
        return None
    if isinstance(value, _COLLECTIONS):
        return value
    if isinstance(value, KeysView | ValuesView | ItemsView):
        return value
    fields = _fields(value)
    return None if fields is None else fields.items()


def _fields(value: Any) -> Mapping[Any, Any] | None:
    """The fields that a mapping or a record shows in print, or None if the value is neither."""
    if isinstance(value, Mapping):
        return value
    if type(value) is SimpleNamespace:
        return vars(value)
    if isinstance(value, BaseModel):
        declared = type(value).model_fields.items()
        return {name: getattr(value, name) for name, field in declared if not field.exclude}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.repr}
    return None
