"""calls.jsonl: each answer of an endpoint, so that none is paid for twice, and a limit on what is paid."""

import asyncio
import contextlib
import json
from collections.abc import Awaitable, Callable, Iterator
from contextvars import ContextVar
from dataclasses import asdict, dataclass
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from sapwood.core.errors import InputError, RunError, SapwoodError
from sapwood.core.redaction import redact_values
from sapwood.core.sampling import FinishReason
from sapwood.core.versioned import refuse_later_format

FORMAT = 1
CALLS_FILE = "calls.jsonl"


class Unbilled(RunError):
    """The request's last try was turned down, reached nobody, or gave no reply worth keeping."""

    cost = 0.0  # at most, of all its tries


class LimitReached(SapwoodError):
    """No `RunError`, which those who call a model take for an outage."""


@dataclass(frozen=True)
class Completion:
    text: str
    finish_reason: FinishReason
    prompt_tokens: int | None
    tokens: int | None
    refused: bool = False
    reasoning: str = ""  # if the server has split it off the text


@dataclass(frozen=True)
class _Entry:
    """A call has two: the most that it can cost, before it is sent, and then the correction."""

    request: str  # its hash
    cost: float
    answer: Completion | None = None
    format: int = FORMAT


_ENTRY = TypeAdapter(_Entry)
_open: ContextVar["ResponseCache | None"] = ContextVar("ledger", default=None)


class ResponseCache:
    def __init__(self, path: Path, limit: float | None) -> None:
        self._path, self._limit = path, limit
        self._answers: dict[str, Completion] = {}
        self._sent: dict[str, asyncio.Future[None]] = {}
        self.spent = 0.0
        self.refusal: SapwoodError | None = None
        if path.exists():
            self._read()

    @contextlib.contextmanager
    def activated(self) -> Iterator["ResponseCache"]:
        """For every endpoint that is called from within."""
        token = _open.set(self)
        try:
            yield self
        finally:
            _open.reset(token)

    def require_prices(self, prices: object, model: str) -> None:
        if self._limit is not None and prices is None:
            self.refusal = InputError(
                f"evolve.spend needs the prices of {model}, for a million tokens of prompt and of reply. "
                "Set them beside its url, as in model.prices=[0.15,0.6]."
            )
            raise self.refusal

    async def answer(
        self, request: str, most: float, send: Callable[[], Awaitable[tuple[Completion, float]]]
    ) -> Completion:
        """The stored one, or else what `send` gives, if the `most` that it can cost is within the limit."""
        while request not in self._answers and (request in self._sent or not self._has_room_for(most)):
            if not self._sent:
                self.refusal = LimitReached(
                    f"Stopped at evolve.spend, with {self.spent:.4g} of {self._limit:g} spent. "
                    "To go on, raise it and pass --resume."
                )
                raise self.refusal
            await asyncio.wait(list(self._sent.values()), return_when=asyncio.FIRST_COMPLETED)
        if request not in self._answers:
            self._write(_Entry(request, most))
            self._sent[request] = asyncio.get_running_loop().create_future()
            try:
                completion, cost = await send()
                self._write(_Entry(request, cost - most, completion))
            except Unbilled as refusal:
                self._write(_Entry(request, min(0, refusal.cost - most)))
                raise
            finally:
                self._sent.pop(request).set_result(None)
        return self._answers[request]

    def _read(self) -> None:
        path = self._path
        for line in path.read_bytes().splitlines():
            try:
                values = json.loads(line)
                refuse_later_format(path, values["format"], FORMAT)
                self._take(_ENTRY.validate_python(values))
            except (json.JSONDecodeError, UnicodeDecodeError):
                continue  # a kill cut it short
            except (ValidationError, LookupError, TypeError):
                raise InputError(f"{path} is damaged, so what was spent is not known. Restore it.") from None

    def _has_room_for(self, cost: float) -> bool:
        return self._limit is None or self.spent + cost <= self._limit

    def _write(self, entry: _Entry) -> None:
        line = json.dumps(redact_values(asdict(entry)))  # a reply may echo a secret
        try:
            with self._path.open("a", encoding="utf-8") as file:
                file.write("\n" + line)  # on a new line, whatever a kill left
        except OSError as error:
            self.refusal = SapwoodError(
                f"Could not write {self._path}: {error.strerror}. Make room, then pass --resume."
            )
            raise self.refusal from None
        self._take(entry)

    def _take(self, entry: _Entry) -> None:
        self.spent += entry.cost
        if entry.answer:
            self._answers[entry.request] = entry.answer


def active_cache() -> ResponseCache | None:
    return _open.get()


def raise_cache_error() -> None:
    """An environment that calls a model may have caught the refusal, and its episode must not count."""
    if (ledger := _open.get()) and ledger.refusal:
        raise ledger.refusal
