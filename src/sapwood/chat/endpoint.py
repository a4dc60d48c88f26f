"""Any OpenAI-compatible server, with bounded concurrency, time-outs, and retries that honour Retry-After."""

import asyncio
import json
import logging
import os
import time
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from sapwood.chat.finish_reasons import classify_finish
from sapwood.chat.models import ChatModel, NoAnswer, extract_answer
from sapwood.chat.openai_format import openai_messages, reasoning_text, reply_text
from sapwood.chat.response_cache import Completion, FailedRequest, active_cache
from sapwood.core.deadlines import deadline_paused
from sapwood.core.digest import digest
from sapwood.core.errors import InputError, RunError
from sapwood.core.message import Message
from sapwood.core.redaction import redact_error, remember
from sapwood.core.sampling import FinishReason
from sapwood.core.usage import count_call

log = logging.getLogger(__name__)

E = TypeVar("E", bound=RunError)

MAX_QUOTED = 300  # characters of a server's error
FIRST_PAUSE_SECONDS = 0.5  # before a reply that was aborted is asked for again
LONGEST_PAUSE_SECONDS = 8.0
TEMPLATE_TOKENS = 1024  # the most that a server is taken to add to a request
PROBE_TOKENS = 16  # of a reply that only shows what the server accepts
TOKENS_PER_PRICE = 1e6

# Without this, `transformers serve` is greedy at any temperature, unless the model's own settings sample.
_FORCE_SAMPLING = {"generation_config": '{"do_sample": true, "top_k": 0}'}
_TOO_LONG_PHRASES = ("context length", "context_length", "context size", "context window", "max-model-len")
_REJECTED_STATUSES = (400, 422)  # those that are about the request, and not about the moment or the key


class ContextTooLong(FailedRequest):
    """The messages do not fit into the model's context."""


class Rejected(FailedRequest):
    """The server does not take such a request."""


class ReplyAborted(FailedRequest):
    """The server answered with status 200, but ended the reply for a reason of its own."""


class Filtered(FailedRequest):
    """A content filter withheld the reply, or part of it."""


def read_api_key(variable: str | None, server: str) -> str | None:
    """The key in the environment variable that a recipe names. From now on it is redacted everywhere.

    There is no default, as OPENAI_API_KEY is not for every server to see.
    """
    if not variable:
        return None
    key = os.environ.get(variable, "").strip()
    if not key:
        raise InputError(f"The environment variable {variable} is empty. Put the key for {server} in it.")
    remember([key])
    return key


class Endpoint(ChatModel):
    """A model behind a URL. Its failures are `RunError`s of the part `model`."""

    requests = 0  # sent by all endpoints of this process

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
        self._name = name
        self._url = url
        self._prices = prices
        self._timeout = timeout
        self._client = openai.AsyncOpenAI(
            base_url=url, api_key=key or "none", timeout=timeout, max_retries=retries
        )
        self._semaphore = asyncio.Semaphore(concurrency)
        self._max_tokens_field = "max_completion_tokens" if "api.openai.com" in url else "max_tokens"
        self._sampling_fields: dict[str, Any] = {}  # chosen by `prepare`
        self._announced_line_format = False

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
        """Request a chat completion for messages in OpenAI's format."""
        extra_body = dict(self._sampling_fields)
        if template_options:
            extra_body["chat_template_kwargs"] = dict(template_options)
        request: dict[str, Any] = {
            "temperature": temperature,
            "top_p": 1,
            "seed": seed,
            self._max_tokens_field: max_tokens,
            "model": self._name,
            "messages": messages,
            "extra_body": extra_body,
        }
        if tools:
            request["tools"] = tools

        # The client library retries by the status alone, and an aborted reply has status 200.
        for retry in range(self._client.max_retries):
            try:
                return await self._complete_once(request, max_tokens)
            except ReplyAborted:
                await asyncio.sleep(min(FIRST_PAUSE_SECONDS * 2**retry, LONGEST_PAUSE_SECONDS))
        return await self._complete_once(request, max_tokens)

    async def reply(self, messages: Sequence[Message], max_tokens: int, temperature: float, seed: int) -> str:
        with deadline_paused():
            completion = await self.complete(openai_messages(messages), max_tokens, temperature, seed)
        if completion.refused:
            return NoAnswer.because(f"it refused, with {completion.text!r:.200}", completion.text)
        cut_at = max_tokens if completion.finish_reason == "length" else None
        return extract_answer(completion.text, cut_at)

    async def prepare(self) -> None:
        try:
            await self.ask("Hello", max_tokens=PROBE_TOKENS)
            # The plain request worked, so if the next is rejected, it is for this field.
            self._sampling_fields = _FORCE_SAMPLING
            try:
                await self.ask("Hello", max_tokens=PROBE_TOKENS)
            except Rejected:  # a server that refuses the field has no need of it
                self._sampling_fields = {}
        except RunError as error:
            raise InputError(
                f"{error}. Check that the server is up and serves {self._name}, that the url ends as "
                "the server's does (often in /v1), and that key_env names any key it needs.",
                "model",
            ) from None

    async def why_no_tools(self, tools: Sequence[Mapping[str, Any]]) -> str | None:
        """Why the server does not show tools to its model, or None if it does. An outage raises."""
        hello = [{"role": "user", "content": "Hello"}]
        try:
            without_tools = await self.complete(hello, PROBE_TOKENS, temperature=0, seed=0)
            try:
                with_tools = await self.complete(hello, PROBE_TOKENS, temperature=0, seed=0, tools=tools)
            except Rejected as error:
                return str(error)
        except RunError as error:
            raise RunError(
                f"Could not find out whether the server takes tools. {error}. "
                "Try again, or if it never takes them, set harness.tool_format=line.",
                "model",
            ) from None
        # Some servers drop tools in silence, when the model's template has no place for them.
        if without_tools.prompt_tokens and with_tools.prompt_tokens == without_tools.prompt_tokens:
            return f"{self._url} counts as many prompt tokens with tools as without"
        return None

    def announce_line_format(self, cause: str) -> None:
        """Warn, once, that this model gets its tools in the line format."""
        if not self._announced_line_format:
            self._announced_line_format = True
            log.warning("%s gets its tools in the line format, as it takes no others: %s.", self._name, cause)

    async def close(self) -> None:
        await self._client.close()

    async def _complete_once(self, request: Mapping[str, Any], max_tokens: int) -> Completion:
        async with self._semaphore:
            cache = active_cache()
            if cache:
                cache.require_prices(self._prices, self._name)
                max_prompt_tokens = len(json.dumps(request)) + TEMPLATE_TOKENS  # a token has a byte at least
                max_cost = self._cost(max_prompt_tokens, max_tokens)
                max_tries = 1 + self._client.max_retries
                completion = await cache.get_or_send(
                    digest(self._url, request), max_cost * max_tries, lambda: self._send(request, max_cost)
                )
            else:
                completion, _ = await self._send(request, max_cost=0)
        count_call(completion.prompt_tokens or 0, completion.tokens or 0)
        return completion

    async def _send(self, request: Mapping[str, Any], max_cost: float) -> tuple[Completion, float]:
        """The completion and its cost. `max_cost` is the most for one of the client library's tries."""
        import openai

        Endpoint.requests += 1
        started = time.monotonic()
        try:
            raw = await self._client.chat.completions.with_raw_response.create(**request)
            return self._read(raw.parse(), max_cost, tries=1 + raw.retries_taken)
        except openai.OpenAIError as error:
            failure = self._classify_error(error)
            if isinstance(failure, FailedRequest):
                # A try that timed out may have been billed, and there was time for this many.
                timed_out_tries = (time.monotonic() - started) // self._timeout
                failure.cost = max_cost * timed_out_tries
            raise failure from None
        except (AttributeError, LookupError, TypeError, ValueError):
            raise RunError(f"{self._url} answered, but not with a chat completion", "model") from None

    def _classify_error(self, error: Exception) -> RunError:
        """The client library's error as a `FailedRequest`, or as a `RunError` if its cost is unknown."""
        import openai

        cause = str(error)
        kind = RunError
        if isinstance(error, openai.APIStatusError):
            cause = f"status {error.status_code}, {error.body}"  # its own message may leave the reason out
            kind = Rejected if error.status_code in _REJECTED_STATUSES else FailedRequest
        elif type(error.__cause__).__name__ == "ConnectError":
            kind = FailedRequest
        if any(phrase in cause.lower() for phrase in _TOO_LONG_PHRASES):
            kind = ContextTooLong
        return self._failure(kind, cause)

    def _read(self, response: Any, max_cost: float, tries: int) -> tuple[Completion, float]:
        """The completion in a response, and the cost of all its tries, since each may have been billed."""
        prompt_tokens = response.usage.prompt_tokens if response.usage else None
        reply_tokens = response.usage.completion_tokens if response.usage else None
        if prompt_tokens is None or reply_tokens is None:
            cost = tries * max_cost
        else:
            cost = tries * self._cost(prompt_tokens, reply_tokens)

        choice: Any = response.choices[0] if response.choices else None
        try:
            finish_reason = self._finish_reason(response, choice)
        except FailedRequest as failure:
            failure.cost = cost
            raise
        completion = Completion(
            text=reply_text(choice.message),
            finish_reason=finish_reason,
            prompt_tokens=prompt_tokens,
            tokens=reply_tokens,
            refused=bool(choice.message.refusal) or choice.finish_reason == "refusal",
            reasoning=reasoning_text(choice.message),
        )
        return completion, cost

    def _finish_reason(self, response: Any, choice: Any) -> FinishReason:
        """Why the model's reply ended. Raises `ReplyAborted` or `Filtered` if the server ended it."""
        # Some routers pass a provider's error on with status 200.
        error = getattr(choice, "error", None) or getattr(response, "error", None)
        if error:
            raise self._failure(ReplyAborted, f"it broke the reply off with {error}")
        reason = choice.finish_reason
        finish = classify_finish(reason)
        if finish == "aborted":
            raise self._failure(ReplyAborted, f"it broke the reply off, with the finish reason {reason}")
        if finish == "filtered":
            cause = f"its content filter withheld the reply, with the finish reason {reason}"
            raise self._failure(Filtered, cause)
        return finish

    def _cost(self, prompt_tokens: int, reply_tokens: int) -> float:
        prompt_price, reply_price = self._prices or (0, 0)
        return (prompt_price * prompt_tokens + reply_price * reply_tokens) / TOKENS_PER_PRICE

    def _failure(self, kind: type[E], cause: str) -> E:
        quoted = redact_error(cause)[:MAX_QUOTED].rstrip(".")
        return kind(f"{self._url} failed: {quoted}", "model")
