"""The routes of `sapwood serve`. docs/own-agent.md describes them."""

import asyncio
import random
import time
from typing import Annotated, Self

from pydantic import ConfigDict, Field, StrictFloat, model_validator
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from sapwood.config.settings import Recipe
from sapwood.core.digest import derive_seed
from sapwood.core.episode import Failure, Score
from sapwood.harness.trace import Trace
from sapwood.proxy.codec import Interpreter
from sapwood.proxy.recorder import Dialogue
from sapwood.proxy.requests import ApiError, Body, ChatRequest
from sapwood.proxy.routes import Answering, Door, application
from sapwood.serve.desk import Desk
from sapwood.serve.visits import Key, Outcome

EPISODE = "/tasks/{task:path}/episodes/{episode}/v1"
MAX_NAME = 256
MAX_SHAPING = 1e6
GREEDY_BELOW = 1e-4  # a temperature, by which dividing could overflow

Name = Annotated[str, Field(min_length=1, max_length=MAX_NAME)]


class Verdict(Body):
    model_config = ConfigDict(extra="forbid")

    reward: StrictFloat | bool | None = None
    shaping: dict[Name, Annotated[float, Field(ge=-MAX_SHAPING, le=MAX_SHAPING)]] = Field(
        default_factory=dict
    )
    error: str | None = None

    @model_validator(mode="after")
    def _be_a_reward_or_an_outage(self) -> Self:
        if (self.reward is None) == (self.error is None):
            raise ValueError("give either reward, or error if the episode broke and must not count")
        if not 0 <= (self.reward or 0) <= 1 or "success" in self.shaping:
            raise ValueError(
                'reward is the success, from 0 to 1; give any other number as in "shaping": {"cost": -3}'
            )
        return self

    @property
    def outcome(self) -> Outcome:
        if self.reward is None:
            return Failure("state", f"the agent reported {self.error!s:.500}")
        return Score(float(self.reward), self.shaping)


class Endpoint:
    def __init__(self, recipe: Recipe, interpreter: Interpreter, desk: Desk, key: str | None) -> None:
        self._recipe, self._interpreter, self._desk = recipe, interpreter, desk
        self._door = Door(key, int(recipe.serve.max_request_mb * 1e6))
        self._busy, self._last_busy = 0, time.monotonic()

    @property
    def app(self) -> Starlette:
        door, model = self._door, self._recipe.model.name
        return application(
            [
                *door.chat_routes(EPISODE, model, self._recorded),
                door.route("POST", f"{EPISODE}/reward", self._reward),
                *door.chat_routes("/v1", model, self._unrecorded),
                door.route("GET", "/v1/status", self._status),
            ]
        )

    async def until_quiet(self, seconds: float) -> None:
        self._last_busy = time.monotonic()
        while seconds and (self._busy or time.monotonic() < self._last_busy + seconds):
            await asyncio.sleep(0.1)

    def _recorded(self, request: Request, chat: ChatRequest) -> Answering:
        if chat.temperature not in (None, temperature := self._recipe.rollout.temperature):
            self._desk.warn_once(
                f"The agent asks for temperature {chat.temperature:g}. Its episodes are sampled at "
                f"rollout.temperature={temperature:g}, which the learner counts on.",
                "temperature",
            )
        return self._counted(self._desk.answer(_key(request), chat, request.client))

    def _unrecorded(self, _: Request, chat: ChatRequest) -> Answering:
        seed = derive_seed(random.random() if chat.seed is None else chat.seed)
        temperature = 1.0 if chat.temperature is None else chat.temperature
        trace = Trace(seed, temperature * (temperature >= GREEDY_BELOW), group_id=str(seed))
        return self._counted(Dialogue(self._interpreter, trace).answer(chat))

    async def _counted(self, answering: Answering) -> Answering:
        self._busy += 1
        try:
            async for item in answering:
                yield item
        finally:
            self._busy, self._last_busy = self._busy - 1, time.monotonic()
            await answering.aclose()

    async def _reward(self, request: Request) -> Response:
        await self._desk.close(_key(request), (await self._door.read(request, Verdict)).outcome)
        await asyncio.sleep(0)  # in which the step that this completes is taken
        return await self._status(request)

    async def _status(self, _: Request) -> Response:
        desk, settings = self._desk, self._desk.algorithm.settings
        progress = {"step": desk.step, "steps": self._recipe.steps, "finished": desk.finished}
        sizes = {"tasks_per_step": settings.tasks_per_step, "group_size": settings.group_size}
        return JSONResponse(progress | sizes | desk.counts)


def _key(request: Request) -> Key:
    task, episode = request.path_params["task"], request.path_params["episode"]
    if not (0 < len(task) <= MAX_NAME and len(episode) <= MAX_NAME):
        raise ApiError(
            400, "invalid_value", f"The name of a task or an episode has 1 to {MAX_NAME} characters."
        )
    return task, episode
