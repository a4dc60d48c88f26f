"""Routes that check who asks and how much they send, and that report errors as OpenAI's API does."""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from sapwood.proxy.addresses import is_loopback
from sapwood.proxy.requests import ApiError, Body, ChatRequest, parse_body
from sapwood.proxy.responses import ChatReply, CompletionEncoder, ReplyStream, server_sent_event

log = logging.getLogger(__name__)

T = TypeVar("T")

CLIENT_CLOSED_REQUEST = 499  # the usual status, though HTTP defines none
MAX_QUOTED_PATH = 200  # characters

Handler = Callable[[Request], Awaitable[Response]]
ChatHandler = Callable[[Request, ChatRequest], ReplyStream]


@dataclass(frozen=True)
class RequestGuard:
    """Makes routes that check each request's API key and size."""

    key: str | None  # without one, only requests that are addressed to loopback pass
    max_bytes: int

    def route(self, method: str, path: str, handler: Handler) -> Route:
        """A route that admits a request before `handler` sees it, and turns any exception into a response."""

        async def guarded(request: Request) -> Response:
            try:
                self._authorize(request)
                return await handler(request)
            except ClientDisconnect:
                return Response(status_code=CLIENT_CLOSED_REQUEST)
            except Exception as error:
                return _error_response(_as_api_error(error))

        return Route(path, guarded, methods=[method])

    async def read_body(self, request: Request, kind: type[Body]) -> Body:
        """Read and parse a request's body, and give up as soon as it is too large."""
        data = bytearray()
        async for chunk in request.stream():
            data += chunk
            if len(data) > self.max_bytes:
                message = f"The request is over {self.max_bytes:,} bytes (serve.max_request_mb)."
                raise ApiError(413, "request_too_large", message)
        return parse_body(kind, bytes(data))

    def _authorize(self, request: Request) -> None:
        if self.key:
            authorization = request.headers.get("authorization", "").encode("latin-1")
            if not secrets.compare_digest(authorization, f"Bearer {self.key}".encode()):
                raise ApiError(401, "invalid_api_key", "Give the server's key as the API key.")
        elif "origin" in request.headers or not is_loopback(request.url.hostname or ""):
            # Otherwise any web page in the user's browser could send rewards.
            message = "Without a key, only programs that ask for localhost are served. Set serve.key_env."
            raise ApiError(403, "forbidden", message)


def chat_routes(guard: RequestGuard, base: str, model: str, answer: ChatHandler) -> list[Route]:
    """The routes of chat completions and of the list of models, under the path `base`."""

    async def complete(request: Request) -> Response:
        chat = await guard.read_body(request, ChatRequest)
        stream = answer(request, chat)
        encoder = CompletionEncoder(chat)
        # The response begins only after the first item, so that a refusal can still have its own status.
        first = await _cancel_on_disconnect(request, anext(stream))
        if isinstance(first, ChatReply):
            await stream.aclose()
            if not chat.stream:
                return JSONResponse(encoder.completion(first))
        return StreamingResponse(_events(encoder, first, stream), media_type="text/event-stream")

    async def list_models(_: Request) -> Response:
        entry = {"id": model, "object": "model", "created": 0, "owned_by": "sapwood"}
        return JSONResponse({"object": "list", "data": [entry]})

    return [
        guard.route("POST", f"{base}/chat/completions", complete),
        guard.route("GET", f"{base}/models", list_models),
    ]


def make_app(routes: Sequence[Route]) -> Starlette:
    """An application that answers a request for any other route with the list of these."""

    def unknown_route(request: Request, error: Any) -> Response:
        known = ", ".join(map(_describe_route, routes))
        path = request.url.path[:MAX_QUOTED_PATH]
        message = f"There is no {request.method} {path}. The routes are {known}."
        return _error_response(ApiError(error.status_code, "unknown_url", message))

    return Starlette(routes=routes, exception_handlers={HTTPException: unknown_route})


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


async def _events(
    encoder: CompletionEncoder, first: str | ChatReply, rest: ReplyStream
) -> AsyncIterator[str]:
    async with contextlib.aclosing(rest):
        yield encoder.first_event()
        try:
            item = first
            while isinstance(item, str):
                yield encoder.content_event(item)
                item = await anext(rest)
            yield encoder.last_events(item)
        except Exception as error:  # the status has been sent, so the error goes into the stream
            yield server_sent_event(_as_api_error(error).body)


def _as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    log.warning("A request failed: %r", error)
    return ApiError(500, "server_error", "The server failed. Its log says why.")


def _error_response(error: ApiError) -> Response:
    return JSONResponse(error.body, error.status)
