"""A private server on loopback, with a base URL for each episode that a user's function plays."""

import contextlib
import itertools
import secrets
from collections.abc import Iterator

import openai
from starlette.requests import Request

from sapwood.chat.openai_client import openai_client
from sapwood.core.addresses import LOOPBACK, listening_socket
from sapwood.proxy.listener import Listener
from sapwood.proxy.recorder import RequestRecorder
from sapwood.proxy.replies import ReplyStream
from sapwood.proxy.requests import ApiError, ChatRequest
from sapwood.proxy.routes import RequestGuard, chat_routes, make_app

MAX_REQUEST_BYTES = 64_000_000


class _SharedHttpClient(openai.DefaultAsyncHttpxClient):
    """The pool of connections that the clients of all episodes use."""

    async def aclose(self) -> None:
        """Do nothing, as an episode that closes its client must not close the others'."""

    async def close_for_all(self) -> None:
        await super().aclose()


class ProxyServer:
    """Hands each episode an OpenAI client, and routes that client's requests to the episode's recorder."""

    def __init__(self) -> None:
        # Other programs of this machine can reach the port, so it takes a key that only our clients have.
        key = secrets.token_urlsafe()
        guard = RequestGuard(key, MAX_REQUEST_BYTES)
        routes = chat_routes(guard, "/{episode}/v1", "sapwood", self._answer, self._count_tokens)
        self._listener = Listener(make_app(routes), listening_socket(LOOPBACK, 0))
        # An HTTP proxy that the machine's environment names must not get these requests.
        self._http = _SharedHttpClient(trust_env=False)
        # There is no time-out, as a request may wait for a whole update.
        self._client = openai_client(self._listener.url, key, timeout=None, http_client=self._http)
        self._recorders: dict[str, RequestRecorder] = {}
        self._episode_numbers = itertools.count()

    @contextlib.contextmanager
    def client_for(self, recorder: RequestRecorder) -> Iterator[openai.AsyncOpenAI]:
        """A client whose requests go to `recorder`, until the block ends."""
        episode = str(next(self._episode_numbers))
        self._recorders[episode] = recorder
        try:
            yield self._client.with_options(base_url=f"{self._listener.url}/{episode}/v1")
        finally:
            del self._recorders[episode]

    async def close(self) -> None:
        await self._http.close_for_all()
        await self._listener.close()

    def _answer(self, request: Request, chat: ChatRequest) -> ReplyStream:
        return self._recorder_of(request).answer(chat)

    def _count_tokens(self, request: Request, chat: ChatRequest) -> int:
        return self._recorder_of(request).count_tokens(chat)

    def _recorder_of(self, request: Request) -> RequestRecorder:
        recorder = self._recorders.get(request.path_params["episode"])
        if recorder is None:
            message = "This episode is over. Use the client that the next is given."
            raise ApiError(410, "episode_closed", message)
        return recorder
