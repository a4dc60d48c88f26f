"""The base class of the wrappers that carry out layers."""

from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Any

from sapwood.chat.calls import BadCall
from sapwood.core.env import Action, Move, Step
from sapwood.core.episode import Score
from sapwood.core.message import Message
from sapwood.core.task import Task
from sapwood.envs.live import EpisodeEnv
from sapwood.envs.rewards import Reply

Opener = Callable[[Task], AbstractAsyncContextManager[EpisodeEnv]]


@dataclass
class EnvWrapper:
    """An `EpisodeEnv` that passes every call on to `inner`. A subclass overrides those that it changes."""

    inner: EpisodeEnv

    @property
    def task(self) -> Task:
        return self.inner.task

    async def reset(self, seed: int) -> tuple[Message, ...]:
        return await self.inner.reset(seed)

    async def allowed_actions(self) -> Sequence[Move]:
        return await self.inner.allowed_actions()

    async def step(self, action: Action) -> Step:
        return await self.inner.step(action)

    def refuse(self, call: BadCall) -> str:
        return self.inner.refuse(call)

    async def verify(self) -> Score:
        return await self.inner.verify()

    async def finish(self) -> Score | Reply:
        return await self.inner.finish()

    def checked_score(self, result: Any, source: str) -> Score:
        return self.inner.checked_score(result, source)

    async def call(self, method: str, *arguments: Any) -> Any:
        """A snapshot would lack the layer's own state, so there is none, and a fork replays."""
        return None
