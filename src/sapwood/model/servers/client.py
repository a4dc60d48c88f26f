"""What the two kinds of server have in common."""

import json
import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import openai

from sapwood.chat.endpoint import MAX_QUOTED, read_api_key
from sapwood.config.placement import SamplerSettings
from sapwood.core.errors import RunError
from sapwood.core.redaction import redact_error
from sapwood.core.sampling import Request

RETRIES = 4


@dataclass(eq=False)
class WeightSnapshot:
    """Weights that the servers were given. Its name is never used again, and salts their caches."""

    name: str
    folder: Path
    is_adapter: bool
    version: int
    requests: int = 0  # under way


@dataclass(frozen=True)
class Drawn:
    ids: Sequence[int]
    logprobs: Sequence[float]


class Server(ABC):
    for_adapters: str  # how to start it so that it takes them
    for_weights: str
    for_temperature: str  # and so that its log-probs are those that it samples by

    def __init__(self, url: str, settings: SamplerSettings) -> None:
        self.url = url.rstrip("/").removesuffix("/v1")
        key = read_api_key(settings.key_env, url)
        # For its pool of connections, and its retries that honour Retry-After.
        self._http = openai.AsyncOpenAI(base_url=self.url, api_key=key or "none", timeout=settings.timeout)
        self.model, self.context_limit = "", sys.maxsize

    async def introduce(self) -> None:
        base = next(entry for entry in (await self.ask("/v1/models"))["data"] if not entry.get("parent"))
        self.model, self.context_limit = base["id"], (base.get("max_model_len") or sys.maxsize) - 1

    @abstractmethod
    async def draw(self, request: Request, edition: WeightSnapshot) -> Drawn:
        """Every field of sampling is sent, as a server fills the others from the model's own defaults."""

    @abstractmethod
    async def load(self, edition: WeightSnapshot) -> None: ...

    @abstractmethod
    async def unload(self, edition: WeightSnapshot) -> None:
        """Whole weights are only ever replaced."""

    async def ask(self, path: str, body: dict[str, Any] | None = None, *, retries: int = 0) -> Any:
        """A GET if there is no `body`. A reply that is no JSON comes as text."""
        options: openai.RequestOptions = {"max_retries": retries}
        try:
            if body is None:
                text = await self._http.get(path, cast_to=str, options=options)
            else:
                text = await self._http.post(path, body=body, cast_to=str, options=options)
        except openai.OpenAIError as error:
            status = isinstance(error, openai.APIStatusError) and f"status {error.status_code}, {error.body}"
            raise self.failure(path, status or str(error)) from None
        try:
            return json.loads(text)
        except ValueError:
            return text

    def failure(self, path: str, cause: str) -> RunError:
        return RunError(f"{self.url}{path} failed: {redact_error(cause)[:MAX_QUOTED].rstrip('.')}.", "model")

    async def close(self) -> None:
        await self._http.close()
