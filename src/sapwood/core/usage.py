"""Counting model calls and their tokens, whichever model, task or thread makes them."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass


@dataclass
class Usage:
    """A count of model calls and their tokens."""

    calls: int = 0
    prompt_tokens: int = 0  # as a server bills them: each call's whole context, cached or not
    reply_tokens: int = 0

    @property
    def tokens(self) -> int:
        return self.prompt_tokens + self.reply_tokens

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.calls + other.calls,
            self.prompt_tokens + other.prompt_tokens,
            self.reply_tokens + other.reply_tokens,
        )


_meters: ContextVar[tuple[Usage, ...]] = ContextVar("meters", default=())


@contextlib.contextmanager
def metered(usage: Usage) -> Iterator[Usage]:
    """Add each model call that is made within the block to `usage`. Enclosing blocks count it too."""
    token = _meters.set((*_meters.get(), usage))
    try:
        yield usage
    finally:
        _meters.reset(token)


def count_call(prompt_tokens: int, reply_tokens: int) -> None:
    """Record one model call in every enclosing `metered` block."""
    for usage in _meters.get():
        usage.calls += 1
        usage.prompt_tokens += prompt_tokens
        usage.reply_tokens += reply_tokens
