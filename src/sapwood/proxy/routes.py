"""Routes that check who asks and how much they send, and that fail in OpenAI's way."""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from sapwood.proxy.addresses import is_loopback
from sapwood.proxy.requests import ApiError, B, ChatRequest, read_body
from sapwood.proxy.responses import Completion, Reply, event

log = logging.getLogger(__name__)

T = TypeVar("T")

Handler = Callable[[Request], Awaitable[Response]]
Answering = AsyncGenerator[str | Reply, None]  # the content so far, any number of times, and then the reply


@dataclass(frozen=True)
class Door:
    key: str | None  # without one, only requests that are addressed to loopback pass
    max_bytes: int

    def route(self, method: str, path: str, handler: Handler) -> Route:
        async def guarded(request: Request) -> Response:
            try:
                self._admit(request)
                return await handler(request)
            except ClientDisconnect:
                return Response(status_code=499)
            except Exception as error:
                return _refusal(_as_api_error(error))

        return Route(path, guarded, methods=[method])

    def chat_routes(
        self, base: str, model: str, answer: Callable[[Request, ChatRequest], Answering]
    ) -> list[Route]:
        async def complete(request: Request) -> Response:
            chat = await self.read(request, ChatRequest)
            answering, completion = answer(request, chat), Completion(chat)
            first = await _unless_they_leave(request, anext(answering))  # a refusal needs its own status
            if isinstance(first, Reply):
                await answering.aclose()
                if not chat.stream:
                    return JSONResponse(completion.whole(first))
            return StreamingResponse(_events(completion, first, answering), media_type="text/event-stream")

        async def models(_: Request) -> Response:
            listed = {"id": model, "object": "model", "created": 0, "owned_by": "sapwood"}
            return JSONResponse({"object": "list", "data": [listed]})

        return [
            self.route("POST", f"{base}/chat/completions", complete),
            self.route("GET", f"{base}/models", models),
        ]

    async def read(self, request: Request, kind: type[B]) -> B:
        data = bytearray()
        async for chunk in request.stream():
            data += chunk
            if len(data) > self.max_bytes:
                message = f"The request is over {self.max_bytes:,} bytes (serve.max_request_mb)."
                raise ApiError(413, "request_too_large", message)
        return read_body(kind, bytes(data))

    def _admit(self, request: Request) -> None:
        if self.key:
            given = request.headers.get("authorization", "").encode("latin-1")
            if not secrets.compare_digest(given, f"Bearer {self.key}".encode()):
                raise ApiError(401, "invalid_api_key", "Give the server's key as the API key.")
        # Else any web page in the user's browser could send rewards.
        elif "origin" in request.headers or not is_loopback(request.url.hostname or ""):
            message = "Without a key, only programs that ask for localhost are served. Set serve.key_env."
            raise ApiError(403, "forbidden", message)


def application(routes: Sequence[Route]) -> Starlette:
    def unknown(request: Request, error: Any) -> Response:
        known = ", ".join(f"{min((route.methods or {''}) - {'HEAD'})} {route.path}" for route in routes)
        message = f"There is no {request.method} {request.url.path[:200]}. The routes are {known}."
        return _refusal(ApiError(error.status_code, "unknown_url", message))

    return Starlette(routes=routes, exception_handlers={HTTPException: unknown})


async def _unless_they_leave(request: Request, work: Awaitable[T]) -> T:
    """A client that timed out will ask again, and a reply that it never saw must not be trained."""
    working = asyncio.ensure_future(work)
    leaving = asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        working.cancel()
        leaving.cancel()


async def _events(completion: Completion, first: str | Reply, rest: Answering) -> AsyncIterator[str]:
    async with contextlib.aclosing(rest):
        yield completion.opening()
        try:
            while isinstance(first, str):
                yield completion.more(first)
                first = await anext(rest)
            yield completion.ending(first)
        except Exception as error:
            yield event(_as_api_error(error).body)


def _as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    log.warning("A request failed: %r", error)
    return ApiError(500, "server_error", "The server failed. Its log says why.")


def _refusal(error: ApiError) -> Response:
    return JSONResponse(error.body, error.status)
