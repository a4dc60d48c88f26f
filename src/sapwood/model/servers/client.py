"""What the clients of the two kinds of inference server have in common."""

import asyncio
import json
import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import openai

from sapwood.chat.endpoint import MAX_QUOTED
from sapwood.chat.openai_client import openai_client
from sapwood.core.errors import RunError
from sapwood.core.redaction import redact_error
from sapwood.core.sampling import Request
from sapwood.model.servers.process import ServerProcess

RETRIES = 4
_EXIT_SECONDS = 5  # that a server may take to exit, after its engine has failed a request


@dataclass(frozen=True)
class ServerAddress:
    url: str
    key: str | None = field(repr=False)
    process: ServerProcess | None = None  # if this run has started it
    sleeps: bool = False  # during updates, to leave the learner their GPU


@dataclass(eq=False)
class WeightSnapshot:
    """Weights that the servers were given. Its name is never used again, and salts their prefix caches."""

    name: str
    folder: Path
    is_adapter: bool
    version: int
    requests: int = 0  # in flight


@dataclass(frozen=True)
class Generation:
    """A server's reply, as it came and not yet checked."""

    ids: Sequence[int]
    logprobs: Sequence[float]


class InferenceServer(ABC):
    """The HTTP client of one server."""

    # Error messages quote these, to say how the server must be started.
    flags_for_adapters: str
    flags_for_weights: str
    flags_for_temperature: str  # so that its log-probs are those that it samples by

    def __init__(self, address: ServerAddress, timeout: float) -> None:
        self.url = address.url.rstrip("/").removesuffix("/v1")
        self._address = address
        # For its pool of connections, and its retries that honour Retry-After.
        self._http = openai_client(self.url, address.key, timeout=timeout)
        self.model = ""
        self.context_limit = sys.maxsize

    async def connect(self) -> None:
        """Ask the server for the name of its model and its longest context."""
        models = await self.call("/v1/models")
        base = next(entry for entry in models["data"] if not entry.get("parent"))  # adapters have a parent
        self.model = base["id"]
        self.context_limit = (base.get("max_model_len") or sys.maxsize) - 1

    @abstractmethod
    async def generate(self, request: Request, snapshot: WeightSnapshot) -> Generation:
        """Sample a reply. Send every sampling field, or the server fills it from the model's own defaults."""

    @abstractmethod
    async def load(self, snapshot: WeightSnapshot) -> None:
        """Have the server read the weights from the snapshot's folder."""

    @abstractmethod
    async def unload(self, snapshot: WeightSnapshot) -> None:
        """Drop an adapter. Whole weights are only ever replaced."""

    async def sleep(self) -> None:  # noqa: B027
        """Give up the GPU's memory until the next request, if it shares that with the learner and can."""

    async def call(self, path: str, body: dict[str, Any] | None = None, *, retries: int = 0) -> Any:
        """POST `body`, or GET if there is none. Return the reply's JSON, or its text if it is no JSON."""
        options: openai.RequestOptions = {"max_retries": retries}
        try:
            if body is None:
                text = await self._http.get(path, cast_to=str, options=options)
            else:
                text = await self._http.post(path, body=body, cast_to=str, options=options)
        except openai.OpenAIError as error:
            await self._raise_if_stopped()
            if isinstance(error, openai.APIStatusError):
                raise self.failure(path, f"status {error.status_code}, {error.body}") from None
            raise self.failure(path, str(error)) from None
        try:
            return json.loads(text)
        except ValueError:
            return text

    def failure(self, path: str, cause: str) -> RunError:
        quoted = redact_error(cause)[:MAX_QUOTED].rstrip(".")
        return RunError(f"{self.url}{path} failed: {quoted}.", "model")

    async def close(self) -> None:
        await self._http.close()

    async def _raise_if_stopped(self) -> None:
        process = self._address.process
        if process and (cause := await asyncio.to_thread(process.why_stopped, _EXIT_SECONDS)):
            raise RunError(f"{cause} Pass --resume.", "model") from None
