"""Any OpenAI-compatible server, with bounded concurrency, time-outs, and retries that honour Retry-After."""

import asyncio
import json
import os
import time
from collections.abc import Mapping, Sequence
from typing import Any

from sapwood.chat.ledger import Completion, Unbilled, open_ledger
from sapwood.chat.models import ChatModel
from sapwood.chat.openai_format import openai_messages, reply_text
from sapwood.chat.reasoning import without_reasoning
from sapwood.core.deadlines import excused
from sapwood.core.digest import digest
from sapwood.core.errors import InputError, RunError
from sapwood.core.message import Message
from sapwood.core.sampling import FinishReason
from sapwood.core.usage import count_call

MAX_QUOTED = 300
TEMPLATE_TOKENS = 1024  # the most that a server is taken to add to a request
# Without this, `transformers serve` is greedy at any temperature, unless the model's own settings sample.
_REALLY_SAMPLE = {"generation_config": '{"do_sample": true, "top_k": 0}'}
_TOO_LONG = ("context length", "context_length", "context size", "context window", "max-model-len")


class ContextTooLong(Unbilled):
    pass


def key_in(variable: str | None, server: str) -> str | None:
    """Only a key that the recipe names is used: OPENAI_API_KEY is not for every server to see."""
    if (key := os.environ.get(variable, "").strip() if variable else None) == "":
        raise InputError(f"The environment variable {variable} is empty. Put the key for {server} in it.")
    return key


class Endpoint(ChatModel):
    requests = 0  # by all of them, in this process

    def __init__(
        self,
        name: str,
        url: str,
        *,
        key_env: str | None,
        concurrency: int,
        timeout: float,
        retries: int,
        prices: tuple[float, float] | None = None,
    ) -> None:
        import openai  # slow to import, and most runs do without

        self._key = key_in(key_env, url)
        self._name, self._url, self._prices, self._timeout = name, url, prices, timeout
        self._client = openai.AsyncOpenAI(
            base_url=url, api_key=self._key or "none", timeout=timeout, max_retries=retries
        )
        self._sampling: dict[str, Any] = {}
        self._seats = asyncio.Semaphore(concurrency)
        self._cap_name = "max_completion_tokens" if "api.openai.com" in url else "max_tokens"

    async def complete(
        self,
        messages: Sequence[Mapping[str, Any]],
        max_tokens: int,
        temperature: float,
        seed: int,
        *,
        tools: Sequence[Mapping[str, Any]] = (),
        template_options: Mapping[str, Any] | None = None,
    ) -> Completion:
        request: dict[str, Any] = {
            "temperature": temperature,
            "top_p": 1,
            "seed": seed,
            self._cap_name: max_tokens,
        }
        request |= {"model": self._name, "messages": messages} | ({"tools": tools} if tools else {})
        options = {"chat_template_kwargs": dict(template_options)} if template_options else {}
        request["extra_body"] = self._sampling | options
        async with self._seats:
            if ledger := open_ledger():
                ledger.require_prices(self._prices, self._name)
                # No token is shorter than a byte.
                most = self._cost(len(json.dumps(request)) + TEMPLATE_TOKENS, max_tokens)
                completion = await ledger.answer(
                    digest(self._url, request),
                    most * (1 + self._client.max_retries),
                    lambda: self._send(request, most),
                )
            else:
                completion, _ = await self._send(request, 0)
        count_call(completion.prompt_tokens or 0, completion.tokens or 0)
        return completion

    def _cost(self, prompt_tokens: int, reply_tokens: int) -> float:
        for_prompt, for_reply = self._prices or (0, 0)
        return (for_prompt * prompt_tokens + for_reply * reply_tokens) / 1e6

    async def _send(self, request: Mapping[str, Any], most: float) -> tuple[Completion, float]:
        """With what it cost. A try that timed out may have been billed, so each try counts."""
        import openai

        Endpoint.requests += 1
        started = time.monotonic()
        try:
            raw = await self._client.chat.completions.with_raw_response.create(**request)
            choice, usage = (response := raw.parse()).choices[0], response.usage
            prompt, reply = (usage.prompt_tokens, usage.completion_tokens) if usage else (None, None)
            reason: FinishReason = "length" if choice.finish_reason == "length" else "stop"
            cost = most if prompt is None or reply is None else self._cost(prompt, reply)
            completion = Completion(reply_text(choice.message), reason, prompt, reply)
            return completion, cost * (1 + raw.retries_taken)
        except openai.OpenAIError as error:
            cause, kind = str(error), RunError
            if isinstance(error, openai.APIStatusError):  # whose own message may leave the reason out
                cause, kind = f"status {error.status_code}, {error.body}", Unbilled
            elif type(error.__cause__).__name__ == "ConnectError":
                kind = Unbilled
            cause = cause.replace(self._key, "<hidden>") if self._key else cause
            kind = ContextTooLong if any(sign in cause.lower() for sign in _TOO_LONG) else kind
            failure = kind(f"{self._url} failed: {cause[:MAX_QUOTED].rstrip('.')}", "model")
            if isinstance(failure, Unbilled):  # as many tries as there was time for may have timed out
                failure.cost = most * ((time.monotonic() - started) // self._timeout)
            raise failure from None
        except (AttributeError, LookupError, TypeError, ValueError):
            raise RunError(f"{self._url} answered, but not with a chat completion", "model") from None

    async def reply(self, messages: Sequence[Message], max_tokens: int, temperature: float, seed: int) -> str:
        with excused():
            completion = await self.complete(openai_messages(messages), max_tokens, temperature, seed)
        return without_reasoning(completion.text)

    async def prepare(self) -> None:
        try:
            await self.ask("Hello", max_tokens=16)
        except RunError as error:
            raise InputError(
                f"{error}. Check that the server is up and serves {self._name}, that the url ends as "
                "the server's does (often in /v1), and that key_env names any key it needs.",
                "model",
            ) from None
        try:
            self._sampling = _REALLY_SAMPLE
            await self.ask("Hello", max_tokens=16)
        except RunError:  # a server that refuses the field has no need of it
            self._sampling = {}

    async def shows_tools(self, tools: Sequence[Mapping[str, Any]]) -> bool:
        """Some servers drop tools in silence, when the model's template has no place for them."""
        hello = [{"role": "user", "content": "Hello"}]
        try:
            with_tools = await self.complete(hello, 16, 0, 0, tools=tools)
        except RunError:
            return False
        without = await self.complete(hello, 16, 0, 0)
        return not without.prompt_tokens or with_tools.prompt_tokens != without.prompt_tokens

    async def close(self) -> None:
        await self._client.close()
