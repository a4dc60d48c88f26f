"""A private endpoint on loopback, with a base URL for each episode that a user's function plays."""

import contextlib
import itertools
import secrets
from collections.abc import Iterator

import openai
from starlette.requests import Request

from sapwood.proxy.addresses import listening_socket
from sapwood.proxy.listener import Listener
from sapwood.proxy.recorder import Dialogue
from sapwood.proxy.requests import ApiError, ChatRequest
from sapwood.proxy.routes import Answering, Door, application

MAX_REQUEST_BYTES = 64_000_000


class _SharedHttp(openai.DefaultAsyncHttpxClient):
    async def aclose(self) -> None:
        """An episode that closes its client must not close the others'."""

    async def close_for_all(self) -> None:
        await super().aclose()


class Switchboard:
    def __init__(self) -> None:
        key = secrets.token_urlsafe()
        routes = Door(key, MAX_REQUEST_BYTES).chat_routes("/{line}/v1", "sapwood", self._answer)
        self._listener = Listener(application(routes), listening_socket("127.0.0.1", 0))
        # A request may wait for a whole update, and no proxy of the machine's lies on its way.
        self._http = _SharedHttp(trust_env=False)
        self._client = openai.AsyncOpenAI(
            base_url=self._listener.url, api_key=key, timeout=None, http_client=self._http
        )
        self._lines: dict[str, Dialogue] = {}
        self._numbers = map(str, itertools.count())

    @contextlib.contextmanager
    def connected(self, dialogue: Dialogue) -> Iterator[openai.AsyncOpenAI]:
        self._lines[line := next(self._numbers)] = dialogue
        try:
            yield self._client.with_options(base_url=f"{self._listener.url}/{line}/v1")
        finally:
            del self._lines[line]

    async def close(self) -> None:
        await self._http.close_for_all()
        await self._listener.close()

    def _answer(self, request: Request, chat: ChatRequest) -> Answering:
        if (dialogue := self._lines.get(request.path_params["line"])) is None:
            raise ApiError(
                410, "episode_closed", "This episode is over. Use the client that the next is given."
            )
        return dialogue.answer(chat)
