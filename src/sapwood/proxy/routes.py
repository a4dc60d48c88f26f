"""Routes that check who asks and how much they send, and that report errors as their API does."""

import asyncio
import contextlib
import functools
import logging
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from sapwood.core.addresses import is_loopback
from sapwood.proxy.apis.completions import CompletionsExchange
from sapwood.proxy.apis.exchange import ApiExchange, Json
from sapwood.proxy.apis.messages import MessagesExchange
from sapwood.proxy.apis.responses import ResponsesExchange
from sapwood.proxy.replies import ChatReply, ReplySoFar, ReplyStream
from sapwood.proxy.requests import ApiError, ChatRequest

log = logging.getLogger(__name__)

T = TypeVar("T")

CLIENT_CLOSED_REQUEST = 499  # the usual status, though HTTP defines none
MAX_QUOTED_PATH = 200  # characters

Handler = Callable[[Request], Awaitable[Response]]
ChatHandler = Callable[[Request, ChatRequest], ReplyStream]
TokenCounter = Callable[[Request, ChatRequest], int]

APIS = (CompletionsExchange, ResponsesExchange, MessagesExchange)


@dataclass(frozen=True)
class RequestGuard:
    """Makes routes that check each request's API key and size."""

    key: str | None  # without one, only requests that are addressed to loopback pass
    max_bytes: int

    def route(
        self, method: str, path: str, handler: Handler, api: type[ApiExchange] = CompletionsExchange
    ) -> Route:
        """A route that admits a request before `handler` sees it, and turns any exception into a response."""

        async def guarded(request: Request) -> Response:
            try:
                self._authorize(request)
                return await handler(request)
            except ClientDisconnect:
                return Response(status_code=CLIENT_CLOSED_REQUEST)
            except Exception as error:
                refusal = _as_api_error(error)
                return JSONResponse(api.error_body(refusal), refusal.status)

        return Route(path, guarded, methods=[method])

    async def read_body(self, request: Request) -> bytes:
        """Read a request's body, and give up as soon as it is too large."""
        data = bytearray()
        async for chunk in request.stream():
            data += chunk
            if len(data) > self.max_bytes:
                message = f"The request is over {self.max_bytes:,} bytes (serve.max_request_mb)."
                raise ApiError(413, "request_too_large", message)
        return bytes(data)

    def _authorize(self, request: Request) -> None:
        if self.key:
            # OpenAI's clients send the key as a bearer token, and Anthropic's in a header of its own.
            expected = {"authorization": f"Bearer {self.key}", "x-api-key": self.key}
            if not any(_has_header(request, name, value) for name, value in expected.items()):
                raise ApiError(401, "invalid_api_key", "Give the server's key as the API key.")
        elif "origin" in request.headers or not is_loopback(request.url.hostname or ""):
            # Otherwise any web page in the user's browser could send rewards.
            message = "Without a key, only programs that ask for localhost are served. Set serve.key_env."
            raise ApiError(403, "forbidden", message)


def chat_routes(
    guard: RequestGuard, base: str, model: str, answer: ChatHandler, count: TokenCounter
) -> list[Route]:
    """The routes of every API and of the list of models, under the path `base`."""

    async def reply(api: type[ApiExchange], request: Request) -> Response:
        exchange = api(await guard.read_body(request))
        stream = answer(request, exchange.chat)
        # The response begins only after the first item, so that a refusal can still have its own status.
        first = await _cancel_on_disconnect(request, anext(stream))
        if isinstance(first, ChatReply):
            await stream.aclose()
            if not exchange.chat.stream:
                return JSONResponse(exchange.response(first))
        return StreamingResponse(_events(exchange, first, stream), media_type="text/event-stream")

    async def count_tokens(request: Request) -> Response:
        exchange = MessagesExchange(await guard.read_body(request))
        return JSONResponse({"input_tokens": count(request, exchange.chat)})

    async def list_models(_: Request) -> Response:
        for_openai = {"object": "model", "created": 0, "owned_by": "sapwood"}
        for_anthropic = {"type": "model", "created_at": "1970-01-01T00:00:00Z", "display_name": model}
        entry = {"id": model, **for_openai, **for_anthropic}
        return JSONResponse({"object": "list", "data": [entry], "has_more": False})

    return [
        *(guard.route("POST", f"{base}/{api.path}", functools.partial(reply, api), api) for api in APIS),
        guard.route("POST", f"{base}/messages/count_tokens", count_tokens, MessagesExchange),
        guard.route("GET", f"{base}/models", list_models),
    ]


def make_app(routes: Sequence[Route]) -> Starlette:
    """An application that answers a request for any other route with the list of these."""

    def unknown_route(request: Request, error: Any) -> Response:
        known = ", ".join(map(_describe_route, routes))
        path = request.url.path[:MAX_QUOTED_PATH]
        advice = "Anthropic's client adds /v1 itself, so leave it out of the base URL."
        if "/v1/v1/" not in request.url.path:
            advice = f"The routes are {known}."
        refusal = ApiError(error.status_code, "unknown_url", f"There is no {request.method} {path}. {advice}")
        return JSONResponse(refusal.body, refusal.status)

    return Starlette(routes=routes, exception_handlers={HTTPException: unknown_route})


def _has_header(request: Request, name: str, value: str) -> bool:
    return secrets.compare_digest(request.headers.get(name, "").encode("latin-1"), value.encode())


def _describe_route(route: Route) -> str:
    assert route.methods
    (method,) = route.methods - {"HEAD"}  # which Starlette adds to every GET
    return f"{method} {route.path}"


async def _cancel_on_disconnect(request: Request, work: Awaitable[T]) -> T:
    """Await the work, unless the client hangs up first.

    A client that timed out will ask again, and a reply that it never saw must not be trained.
    """
    working = asyncio.ensure_future(work)
    disconnect = asyncio.ensure_future(request.receive())  # after the body, only a disconnect can arrive
    try:
        await asyncio.wait([working, disconnect], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        working.cancel()
        disconnect.cancel()


async def _events(exchange: ApiExchange, first: ReplySoFar, rest: ReplyStream) -> AsyncIterator[str]:
    def encoded(events: Iterable[Json | str]) -> str:
        return "".join(map(exchange.encode, events))

    async with contextlib.aclosing(rest):
        yield encoded(exchange.first_events(first))
        try:
            reply = first
            while not isinstance(reply, ChatReply):
                yield encoded(exchange.content_events(reply))
                reply = await anext(rest)
            yield encoded(exchange.last_events(reply))
        except Exception as error:  # the status has been sent, so the error goes into the stream
            yield exchange.encode(exchange.error_event(_as_api_error(error)))


def _as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    log.warning("A request failed: %r", error)
    return ApiError(500, "server_error", "The server failed. Its log says why.")
