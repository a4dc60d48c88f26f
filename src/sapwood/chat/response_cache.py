"""calls.jsonl: each answer of an endpoint, so that none is paid for twice, and a limit on what is paid."""

import asyncio
import contextlib
import json
from collections.abc import Awaitable, Callable, Iterator
from contextvars import ContextVar
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from pydantic import TypeAdapter, ValidationError

from sapwood.core.errors import InputError, RunError, SapwoodError
from sapwood.core.redaction import redact_values
from sapwood.core.sampling import FinishReason
from sapwood.core.versioned import refuse_later_format

FORMAT = 1
CALLS_FILE = "calls.jsonl"


class FailedRequest(RunError):
    """A request that was turned down, reached nobody, or gave no reply worth keeping."""

    cost = 0.0  # the most that it can have cost


class SpendLimitReached(SapwoodError):
    """The next request could pass `evolve.spend`. It is no `RunError`, which callers take for an outage."""


@dataclass(frozen=True)
class Completion:
    """An endpoint's reply. The counts of tokens are None if the server gave none."""

    text: str
    finish_reason: FinishReason
    prompt_tokens: int | None
    tokens: int | None
    refused: bool = False
    reasoning: str = ""  # if the server has split it off the text
    reasoning_tokens: int = 0  # among `tokens`, if the server tells
    to_return: dict[str, Any] = field(default_factory=dict)  # what the server wants back with its calls


@dataclass(frozen=True)
class _CacheLine:
    """A line of the file. A call has two: the most that it can cost, and afterwards the correction.

    So a call that is under way when the program is killed still counts against the limit.
    """

    request: str  # its hash
    cost: float
    answer: Completion | None = None
    format: int = FORMAT


_CACHE_LINE = TypeAdapter(_CacheLine)
_active: ContextVar["ResponseCache | None"] = ContextVar("response_cache", default=None)


class ResponseCache:
    """The stored answers of one file, and what they have cost."""

    def __init__(self, path: Path, limit: float | None) -> None:
        self.spent = 0.0
        self.error: SapwoodError | None = None  # why the run must stop, if it must
        self._path = path
        self._limit = limit
        self._answers: dict[str, Completion] = {}
        self._in_flight: dict[str, asyncio.Future[None]] = {}
        if path.exists():
            self._load()

    @contextlib.contextmanager
    def activated(self) -> Iterator["ResponseCache"]:
        """Make every endpoint that is called within the block use this cache."""
        token = _active.set(self)
        try:
            yield self
        finally:
            _active.reset(token)

    def require_prices(self, prices: object, model: str) -> None:
        """Refuse a model without prices, if there is a limit to keep."""
        if self._limit is not None and prices is None:
            problem = (
                f"evolve.spend needs the prices of {model}, for a million tokens of prompt and of reply. "
                "Set them beside its url, as in model.prices=[0.15,0.6]."
            )
            self._stop(InputError(problem))

    async def get_or_send(
        self, request: str, max_cost: float, send: Callable[[], Awaitable[tuple[Completion, float]]]
    ) -> Completion:
        """The stored answer to a request's hash, or else that of `send`, once `max_cost` is affordable."""
        while request not in self._answers:
            if request not in self._in_flight and self._can_afford(max_cost):
                await self._send(request, max_cost, send)
            elif self._in_flight:
                # One of these is the same request, or may turn out cheaper than what was set aside for it.
                await asyncio.wait(list(self._in_flight.values()), return_when=asyncio.FIRST_COMPLETED)
            else:
                problem = (
                    f"Stopped at evolve.spend, with {self.spent:.4g} of {self._limit:g} spent. "
                    "To go on, raise it and pass --resume."
                )
                self._stop(SpendLimitReached(problem))
        return self._answers[request]

    async def _send(
        self, request: str, max_cost: float, send: Callable[[], Awaitable[tuple[Completion, float]]]
    ) -> None:
        # Its highest cost is booked first, so that concurrent requests cannot pass the limit together.
        self._append(_CacheLine(request, max_cost))
        self._in_flight[request] = asyncio.get_running_loop().create_future()
        try:
            completion, cost = await send()
            self._append(_CacheLine(request, cost - max_cost, completion))
        except FailedRequest as failure:
            self._append(_CacheLine(request, min(0, failure.cost - max_cost)))
            raise
        finally:
            self._in_flight.pop(request).set_result(None)

    def _can_afford(self, cost: float) -> bool:
        return self._limit is None or self.spent + cost <= self._limit

    def _load(self) -> None:
        path = self._path
        for line in path.read_bytes().splitlines():
            try:
                values = json.loads(line)
                refuse_later_format(path, values["format"], FORMAT)
                self._apply(_CACHE_LINE.validate_python(values))
            except (json.JSONDecodeError, UnicodeDecodeError):
                continue  # a kill cut it short
            except (ValidationError, LookupError, TypeError):
                raise InputError(f"{path} is damaged, so what was spent is not known. Restore it.") from None

    def _append(self, line: _CacheLine) -> None:
        text = json.dumps(redact_values(asdict(line)))  # a reply may echo a secret
        try:
            with self._path.open("a", encoding="utf-8") as file:
                file.write("\n" + text)  # on a new line, whatever a kill left
        except OSError as error:
            problem = f"Could not write {self._path}: {error.strerror}. Make room, then pass --resume."
            self._stop(SapwoodError(problem))
        self._apply(line)

    def _apply(self, line: _CacheLine) -> None:
        self.spent += line.cost
        if line.answer:
            self._answers[line.request] = line.answer

    def _stop(self, error: SapwoodError) -> NoReturn:
        self.error = error
        raise error from None


def active_cache() -> ResponseCache | None:
    return _active.get()


def raise_if_cache_stopped() -> None:
    """Raise the error with which the active cache stopped, if it has.

    An environment that calls a model may have caught that error, and its episode must not count.
    """
    cache = active_cache()
    if cache and cache.error:
        raise cache.error
