"""Any OpenAI-compatible server, with bounded concurrency, time-outs, and retries."""

import asyncio
import json
import logging
import os
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from sapwood.chat.endpoint_errors import (
    CapSpent,
    ContextTooLong,
    Filtered,
    NoCredit,
    RateLimited,
    Rejected,
    Transient,
    classify_status,
    retry_after,
)
from sapwood.chat.finish_reasons import classify_finish
from sapwood.chat.models import ChatModel, NoAnswer, extract_answer
from sapwood.chat.openai_client import openai_client
from sapwood.chat.openai_format import fields_to_return, openai_messages, reasoning_text, reply_text
from sapwood.chat.reasoning import without_reasoning
from sapwood.chat.request_fields import RequestFields
from sapwood.chat.response_cache import Completion, FailedRequest, active_cache
from sapwood.chat.retries import Retries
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
TEMPLATE_TOKENS = 1024  # the most that a server is taken to add to a request
PROBE_TOKENS = 16  # of a reply that only shows what the server accepts
MIN_REASONING_TOKENS = 256  # less room than this is not worth another request
TOKENS_PER_PRICE = 1e6

# Without this, `transformers serve` is greedy at any temperature, unless the model's own settings sample.
_FORCE_SAMPLING = {"generation_config": '{"do_sample": true, "top_k": 0}'}
_HELLO = [{"role": "user", "content": "Hello"}]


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
        rate_limit_wait: float = 0,
        reasoning_tokens: int = 0,
        extra_body: Mapping[str, Any] | None = None,
    ) -> None:
        key = read_api_key(key_env, url)
        self._name = name
        self._url = url
        self._prices = prices
        self._reasoning_tokens = reasoning_tokens
        self._extra_body = dict(extra_body or {})
        self._client = openai_client(url, key, timeout=timeout, max_retries=0)
        self._semaphore = asyncio.Semaphore(concurrency)
        self._retries = Retries(name, retries, rate_limit_wait)
        self._fields = RequestFields(name, url)
        self._sampling_fields: dict[str, Any] = {}  # chosen by `prepare`
        self._reasons = False  # whether any reply so far has had reasoning
        self._announced: set[str] = set()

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
        extra_body = self._sampling_fields | self._extra_body
        if template_options:
            own_options = extra_body.get("chat_template_kwargs", {})
            extra_body["chat_template_kwargs"] = {**own_options, **template_options}
        request: dict[str, Any] = {
            "temperature": temperature,
            "top_p": 1,
            "seed": seed,
            self._fields.cap: max_tokens,
            "model": self._name,
            "messages": messages,
            "extra_body": extra_body,
        }
        if tools:
            request["tools"] = tools

        completion = await self._retries.run(lambda: self._complete_once(request, max_tokens))
        self._reasons |= _has_reasoned(completion)
        return completion

    async def reply(self, messages: Sequence[Message], max_tokens: int, temperature: float, seed: int) -> str:
        """The caller's cap is for the answer, and the server's covers reasoning too. So that gets more."""
        converted = openai_messages(messages)
        room = self._room_to_reason
        with deadline_paused():
            completion, cap = await self._with_room(room, converted, max_tokens, temperature, seed)
            if completion.finish_reason == "length" and room < self._room_to_reason:  # it has just shown
                room = self._room_to_reason
                completion, cap = await self._with_room(room, converted, max_tokens, temperature, seed)
        if completion.refused:
            return NoAnswer.because(f"it refused, with {completion.text!r:.200}", completion.text)
        answer = extract_answer(completion.text, cap if completion.finish_reason == "length" else None)
        if isinstance(answer, NoAnswer):
            return NoAnswer.because(f"{answer.cause}; raise its reasoning_tokens, or have it reason less")
        return answer

    async def prepare(self) -> None:
        try:
            await self._probe()
            # The plain request worked, so if the next is rejected, it is for this field.
            self._sampling_fields = _FORCE_SAMPLING
            try:
                await self._probe()
            except Rejected:  # a server that refuses the field has no need of it
                self._sampling_fields = {}
        except (NoCredit, RateLimited) as error:  # these have their own advice
            raise InputError(f"{error}.", "model") from None
        except RunError as error:
            advice = (
                f"Check that the server is up and serves {self._name}, that the url ends as "
                "the server's does (often in /v1), and that key_env names any key it needs."
            )
            if isinstance(error, Rejected) and self._extra_body:
                advice = f"Check that {self._name} takes all of extra_body: {', '.join(self._extra_body)}."
            raise InputError(f"{error}. {advice}", "model") from None

    async def why_no_tools(self, tools: Sequence[Mapping[str, Any]]) -> str | None:
        """Why the server does not show tools to its model, or None if it does. An outage raises."""
        try:
            without_tools = await self._probe()
            try:
                with_tools = await self._probe(tools)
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

    def announce(self, news: str) -> None:
        """Warn of something about this model, once. `news` follows its name."""
        if news not in self._announced:
            self._announced.add(news)
            log.warning("%s %s", self._name, news)

    def announce_line_format(self, cause: str) -> None:
        self.announce(f"gets its tools in the line format, as it takes no others: {cause}.")

    async def close(self) -> None:
        await self._client.close()

    @property
    def _room_to_reason(self) -> int:
        return self._reasoning_tokens if self._reasons else 0

    async def _probe(self, tools: Sequence[Mapping[str, Any]] = ()) -> Completion:
        return await self.complete(_HELLO, PROBE_TOKENS, temperature=0, seed=0, tools=tools)

    async def _with_room(
        self, room: int, messages: Sequence[Mapping[str, Any]], max_tokens: int, temperature: float, seed: int
    ) -> tuple[Completion, int]:
        """A completion and its cap, which has as much of `room` added as the context allows."""
        while room:
            try:
                return await self.complete(messages, max_tokens + room, temperature, seed), max_tokens + room
            except (ContextTooLong, Rejected) as error:
                if isinstance(error, Rejected) and not error.names_the_cap:
                    raise
                room = room // 2 if room > MIN_REASONING_TOKENS else 0
        return await self.complete(messages, max_tokens, temperature, seed), max_tokens

    async def _complete_once(self, request: Mapping[str, Any], max_tokens: int) -> Completion:
        async with self._semaphore:
            await self._retries.wait_out_rate_limit()
            cache = active_cache()
            if cache:
                cache.require_prices(self._prices, self._name)
                max_prompt_tokens = len(json.dumps(request)) + TEMPLATE_TOKENS  # a token has a byte at least
                max_cost = self._cost(max_prompt_tokens, max_tokens)
                # It is stored by the request as asked, so a resume finds it whatever has been refused since.
                completion = await cache.get_or_send(
                    digest(self._url, request), max_cost, lambda: self._send(request, max_cost)
                )
            else:
                completion, _ = await self._send(request, max_cost=0)
        count_call(completion.prompt_tokens or 0, completion.tokens or 0)
        return completion

    async def _send(self, request: Mapping[str, Any], max_cost: float) -> tuple[Completion, float]:
        """The completion and its cost, which is `max_cost` where the server does not tell."""
        try:
            return await self._fields.send(request, lambda fitted: self._post(fitted, max_cost))
        except CapSpent:
            return Completion("", "length", prompt_tokens=None, tokens=None), max_cost

    async def _post(self, request: Mapping[str, Any], max_cost: float) -> tuple[Completion, float]:
        import openai

        Endpoint.requests += 1
        try:
            return self._read(await self._client.chat.completions.create(**request), max_cost)
        except openai.APIStatusError as error:
            raise self._status_failure(error) from None
        except openai.APIConnectionError as error:
            failure = self._failure(Transient, str(error))
            if type(error.__cause__).__name__ != "ConnectError":  # it may have arrived, and been billed
                failure.cost = max_cost
            raise failure from None
        except (openai.OpenAIError, AttributeError, LookupError, TypeError, ValueError):
            raise RunError(f"{self._url} answered, but not with a chat completion", "model") from None

    def _status_failure(self, error: Any) -> FailedRequest:
        body = str(error.body)  # the library's own message may leave the reason out
        kind = classify_status(error.status_code, body)
        failure = self._failure(kind, f"status {error.status_code}, {body}")
        if isinstance(failure, Rejected):
            failure.reason = body
        elif isinstance(failure, Transient):
            failure.retry_after = retry_after(error.response.headers, body)
        elif isinstance(failure, NoCredit):
            return NoCredit(f"{failure}. Add credit to the account, or raise its limit on spending", "model")
        return failure

    def _read(self, response: Any, max_cost: float) -> tuple[Completion, float]:
        """The completion in a response, and its cost."""
        prompt_tokens, reply_tokens, reasoning_tokens = _token_counts(response.usage)
        is_counted = prompt_tokens is not None and reply_tokens is not None
        cost = self._cost(prompt_tokens or 0, reply_tokens or 0) if is_counted else max_cost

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
            reasoning_tokens=reasoning_tokens,
            to_return=fields_to_return(choice.message),
        )
        return completion, cost

    def _finish_reason(self, response: Any, choice: Any) -> FinishReason:
        """Why the model's reply ended. Raises `Transient` or `Filtered` if the server ended it."""
        # Some routers pass a provider's error on with status 200.
        error = getattr(choice, "error", None) or getattr(response, "error", None)
        if error:
            raise self._failure(Transient, f"it broke the reply off with {error}")
        reason = choice.finish_reason
        finish = classify_finish(reason)
        if finish == "aborted":
            raise self._failure(Transient, f"it broke the reply off, with the finish reason {reason}")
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


def _token_counts(usage: Any) -> tuple[int | None, int | None, int]:
    """The tokens of the prompt, those of the reply with its reasoning, and those of the reasoning alone."""
    prompt = getattr(usage, "prompt_tokens", None)
    reply = getattr(usage, "completion_tokens", None)
    reasoning = getattr(getattr(usage, "completion_tokens_details", None), "reasoning_tokens", None) or 0
    if prompt is None or reply is None:
        return prompt, reply, reasoning
    # Gemini and Grok bill reasoning, and count it in the total alone.
    unlisted = max(0, (usage.total_tokens or 0) - prompt - reply)
    return prompt, reply + unlisted, max(reasoning, unlisted)


def _has_reasoned(completion: Completion) -> bool:
    is_cut_before_answer = completion.finish_reason == "length" and not completion.text.strip()
    has_tags = without_reasoning(completion.text).strip() != completion.text.strip()
    return bool(completion.reasoning or completion.reasoning_tokens or has_tags or is_cut_before_answer)
