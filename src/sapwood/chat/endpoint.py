"""Any OpenAI-compatible server, with bounded concurrency, time-outs, and retries that honour Retry-After."""

import asyncio
import json
import logging
import os
import time
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from sapwood.chat.finishes import finish_of
from sapwood.chat.models import ChatModel, NoAnswer, extract_answer
from sapwood.chat.openai_format import openai_messages, reasoning_text, reply_text
from sapwood.chat.response_cache import Completion, Unbilled, active_cache
from sapwood.core.deadlines import deadline_paused
from sapwood.core.digest import digest
from sapwood.core.errors import InputError, RunError
from sapwood.core.message import Message
from sapwood.core.redaction import redact_error, remember
from sapwood.core.usage import count_call

log = logging.getLogger(__name__)

E = TypeVar("E", bound=RunError)

MAX_QUOTED = 300
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.5, 8.0  # before a reply that broke off is asked for again
TEMPLATE_TOKENS = 1024  # the most that a server is taken to add to a request
# Without this, `transformers serve` is greedy at any temperature, unless the model's own settings sample.
_REALLY_SAMPLE = {"generation_config": '{"do_sample": true, "top_k": 0}'}
_TOO_LONG = ("context length", "context_length", "context size", "context window", "max-model-len")
_REJECTED = (400, 422)  # the statuses that are about the request, and not about the moment or the key


class ContextTooLong(Unbilled):
    pass


class Rejected(Unbilled):
    """The server does not take such a request."""


class BrokenOff(Unbilled):
    """The server answered with status 200, but ended the reply for a reason of its own."""


class Filtered(Unbilled):
    """A content filter withheld the reply, or part of it."""


def read_api_key(variable: str | None, server: str) -> str | None:
    """Only a key that the recipe names is used: OPENAI_API_KEY is not for every server to see."""
    if (key := os.environ.get(variable, "").strip() if variable else None) == "":
        raise InputError(f"The environment variable {variable} is empty. Put the key for {server} in it.")
    remember([key] if key else [])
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

        key = read_api_key(key_env, url)
        self._name, self._url, self._prices, self._timeout = name, url, prices, timeout
        self._client = openai.AsyncOpenAI(
            base_url=url, api_key=key or "none", timeout=timeout, max_retries=retries
        )
        self._sampling: dict[str, Any] = {}
        self._told_of_tools = False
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
        for attempt in range(self._client.max_retries):
            try:
                return await self._complete(request, max_tokens)
            except BrokenOff:  # the client library retries by the status alone
                await asyncio.sleep(min(FIRST_PAUSE_SECONDS * 2**attempt, LONGEST_PAUSE_SECONDS))
        return await self._complete(request, max_tokens)

    async def _complete(self, request: Mapping[str, Any], max_tokens: int) -> Completion:
        async with self._seats:
            if ledger := active_cache():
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
            return self._read(raw.parse(), most, 1 + raw.retries_taken)
        except openai.OpenAIError as error:
            cause, kind = str(error), RunError
            if isinstance(error, openai.APIStatusError):  # whose own message may leave the reason out
                cause = f"status {error.status_code}, {error.body}"
                kind = Rejected if error.status_code in _REJECTED else Unbilled
            elif type(error.__cause__).__name__ == "ConnectError":
                kind = Unbilled
            kind = ContextTooLong if any(sign in cause.lower() for sign in _TOO_LONG) else kind
            failure = self._failure(kind, cause)
            if isinstance(failure, Unbilled):  # as many tries as there was time for may have timed out
                failure.cost = most * ((time.monotonic() - started) // self._timeout)
            raise failure from None
        except (AttributeError, LookupError, TypeError, ValueError):
            raise RunError(f"{self._url} answered, but not with a chat completion", "model") from None

    def _read(self, response: Any, most: float, tries: int) -> tuple[Completion, float]:
        usage = response.usage
        prompt, reply = (usage.prompt_tokens, usage.completion_tokens) if usage else (None, None)
        cost = tries * (most if prompt is None or reply is None else self._cost(prompt, reply))
        choice = (response.choices or [None])[0]
        # Some routers pass a provider's error on with status 200.
        if error := getattr(choice, "error", None) or getattr(response, "error", None):
            failure: Unbilled = self._failure(BrokenOff, f"it broke the reply off with {error}")
        elif (finish := finish_of(choice.finish_reason)) == "broken":
            cause = f"it broke the reply off, with the finish reason {choice.finish_reason}"
            failure = self._failure(BrokenOff, cause)
        elif finish == "filtered":
            cause = f"its content filter withheld the reply, with the finish reason {choice.finish_reason}"
            failure = self._failure(Filtered, cause)
        else:
            refused = bool(choice.message.refusal) or choice.finish_reason == "refusal"
            text, reasoning = reply_text(choice.message), reasoning_text(choice.message)
            return Completion(text, finish, prompt, reply, refused, reasoning), cost
        failure.cost = cost
        raise failure

    def _failure(self, kind: type[E], cause: str) -> E:
        return kind(f"{self._url} failed: {redact_error(cause)[:MAX_QUOTED].rstrip('.')}", "model")

    async def reply(self, messages: Sequence[Message], max_tokens: int, temperature: float, seed: int) -> str:
        with deadline_paused():
            completion = await self.complete(openai_messages(messages), max_tokens, temperature, seed)
        if completion.refused:
            return NoAnswer.because(f"it refused, with {completion.text!r:.200}", completion.text)
        return extract_answer(completion.text, max_tokens if completion.finish_reason == "length" else None)

    async def prepare(self) -> None:
        try:
            await self.ask("Hello", max_tokens=16)
            self._sampling = _REALLY_SAMPLE
            try:
                await self.ask("Hello", max_tokens=16)
            except Rejected:  # a server that refuses the field has no need of it
                self._sampling = {}
        except RunError as error:
            raise InputError(
                f"{error}. Check that the server is up and serves {self._name}, that the url ends as "
                "the server's does (often in /v1), and that key_env names any key it needs.",
                "model",
            ) from None

    async def why_no_tools(self, tools: Sequence[Mapping[str, Any]]) -> str | None:
        """None if the server shows tools to its model. An outage says nothing about that, so it raises."""
        hello = [{"role": "user", "content": "Hello"}]
        try:
            without = await self.complete(hello, 16, 0, 0)
            try:
                with_tools = await self.complete(hello, 16, 0, 0, tools=tools)
            except Rejected as error:
                return str(error)
        except RunError as error:
            raise RunError(
                f"Could not find out whether the server takes tools. {error}. "
                "Try again, or if it never takes them, set harness.tool_format=line.",
                "model",
            ) from None
        # Some servers drop tools in silence, when the model's template has no place for them.
        if without.prompt_tokens and with_tools.prompt_tokens == without.prompt_tokens:
            return f"{self._url} counts as many prompt tokens with tools as without"
        return None

    def announce_line_format(self, cause: str) -> None:
        if not self._told_of_tools:
            self._told_of_tools = True
            log.warning("%s gets its tools in the line format, as it takes no others: %s.", self._name, cause)

    async def close(self) -> None:
        await self._client.close()
