"""The routes of `sapwood serve`. docs/own-agent.md describes them."""

import asyncio
import logging
import random
import time
from typing import Annotated, Self

from pydantic import ConfigDict, Field, StrictFloat, model_validator
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from sapwood.chat.openai_message import ApiModel
from sapwood.config.settings import Recipe
from sapwood.core.digest import derive_seed
from sapwood.core.episode import Failure, Score
from sapwood.harness.trace import Trace
from sapwood.proxy.codec import MessageCodec
from sapwood.proxy.recorder import RequestRecorder
from sapwood.proxy.replies import ReplyStream
from sapwood.proxy.requests import ApiError, ChatRequest, parse_body
from sapwood.proxy.routes import RequestGuard, chat_routes, make_app
from sapwood.serve.episode_queue import EpisodeQueue
from sapwood.serve.open_episode import EpisodeKey

log = logging.getLogger(__name__)

EPISODE_PATH = "/tasks/{task:path}/episodes/{episode}/v1"
MAX_NAME_LENGTH = 256
MAX_SHAPING = 1e6
GREEDY_BELOW = 1e-4  # to divide logits by a lower temperature could overflow
BYTES_PER_MB = 1e6
IDLE_POLL_SECONDS = 0.1

_ChannelName = Annotated[str, Field(min_length=1, max_length=MAX_NAME_LENGTH)]
_ShapingReward = Annotated[float, Field(ge=-MAX_SHAPING, le=MAX_SHAPING)]


class RewardRequest(ApiModel):
    """The body that an agent posts to end an episode."""

    model_config = ConfigDict(extra="forbid")

    reward: StrictFloat | bool | None = None
    shaping: dict[_ChannelName, _ShapingReward] = Field(default_factory=dict)
    error: str | None = None

    @model_validator(mode="after")
    def _be_a_reward_or_an_error(self) -> Self:
        if (self.reward is None) == (self.error is None):
            raise ValueError("give either reward, or error if the episode broke and must not count")
        if not 0 <= (self.reward or 0) <= 1 or "success" in self.shaping:
            raise ValueError(
                'reward is the success, from 0 to 1; give any other number as in "shaping": {"cost": -3}'
            )
        return self

    @property
    def outcome(self) -> Score | Failure:
        if self.reward is None:
            return Failure("state", f"the agent reported {self.error!s:.500}")
        return Score(float(self.reward), self.shaping)


class ServeApp:
    """The handlers of the routes. Requests under an episode's base URL are recorded, and others are not."""

    def __init__(self, recipe: Recipe, codec: MessageCodec, queue: EpisodeQueue, key: str | None) -> None:
        self._recipe = recipe
        self._codec = codec
        self._queue = queue
        self._guard = RequestGuard(key, int(recipe.serve.max_request_mb * BYTES_PER_MB))
        self._in_flight = 0
        self._idle_since = time.monotonic()
        self._warned_of_temperature = False

    @property
    def asgi(self) -> Starlette:
        """The application for an HTTP server to run."""
        guard = self._guard
        model = self._recipe.model.name
        routes = [
            *chat_routes(guard, EPISODE_PATH, model, self._answer_recorded, self._count_tokens),
            guard.route("POST", f"{EPISODE_PATH}/reward", self._post_reward),
            *chat_routes(guard, "/v1", model, self._answer_unrecorded, self._count_tokens),
            guard.route("GET", "/v1/status", self._get_status),
        ]
        return make_app(routes)

    async def wait_until_idle(self, seconds: float) -> None:
        """Return once no chat request has been answered for so long."""
        self._idle_since = time.monotonic()
        while seconds and (self._in_flight or time.monotonic() < self._idle_since + seconds):
            await asyncio.sleep(IDLE_POLL_SECONDS)

    def _answer_recorded(self, request: Request, chat: ChatRequest) -> ReplyStream:
        temperature = self._recipe.rollout.temperature
        if chat.temperature not in (None, temperature) and not self._warned_of_temperature:
            self._warned_of_temperature = True
            log.warning(
                "The agent asks for temperature %g. Its episodes are sampled at "
                "rollout.temperature=%g, which the learner counts on.",
                chat.temperature,
                temperature,
            )
        return self._track_stream(self._queue.answer(_episode_key(request), chat, request.client))

    def _answer_unrecorded(self, _: Request, chat: ChatRequest) -> ReplyStream:
        seed = derive_seed(random.random() if chat.seed is None else chat.seed)
        temperature = 1.0 if chat.temperature is None else chat.temperature
        if temperature < GREEDY_BELOW:
            temperature = 0.0
        recorder = RequestRecorder(self._codec, Trace(seed, temperature, group_id=str(seed)))
        return self._track_stream(recorder.answer(chat))

    def _count_tokens(self, _: Request, chat: ChatRequest) -> int:
        return RequestRecorder(self._codec, Trace(0, 1.0, group_id="")).count_tokens(chat)

    async def _track_stream(self, stream: ReplyStream) -> ReplyStream:
        self._in_flight += 1
        try:
            async for item in stream:
                yield item
        finally:
            self._in_flight -= 1
            self._idle_since = time.monotonic()
            await stream.aclose()

    async def _post_reward(self, request: Request) -> Response:
        key = _episode_key(request)
        body = parse_body(RewardRequest, await self._guard.read_body(request))
        await self._queue.close_episode(key, body.outcome)
        await asyncio.sleep(0)  # lets a step that this reward completes begin, so that the status shows it
        return await self._get_status(request)

    async def _get_status(self, _: Request) -> Response:
        queue = self._queue
        settings = queue.method.settings
        status = {
            "step": queue.step,
            "steps": self._recipe.steps,
            "finished": queue.finished,
            "tasks_per_step": settings.tasks_per_step,
            "group_size": settings.group_size,
        }
        return JSONResponse(status | queue.counts)


def _episode_key(request: Request) -> EpisodeKey:
    key = EpisodeKey(request.path_params["task"], request.path_params["episode"])
    if not all(0 < len(name) <= MAX_NAME_LENGTH for name in key):
        message = f"The name of a task or an episode has 1 to {MAX_NAME_LENGTH} characters."
        raise ApiError(400, "invalid_value", message)
    return key
