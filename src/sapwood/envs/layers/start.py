"""An episode that begins part-way, with the moves so far shown as its history."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from sapwood.core.env import Env, Move
from sapwood.core.message import Message
from sapwood.core.task import Task
from sapwood.envs.layers.base import Layer, Opener
from sapwood.envs.live import Outage, Playable
from sapwood.envs.scripted import Exchange, Playthrough, reference_of
from sapwood.recipes.layers import StartLayer

log = logging.getLogger(__name__)

Tell = Callable[[Exchange], Sequence[Message]]  # in the harness's format


@dataclass
class Started(Layer):
    env: Env
    moves: Sequence[Move]
    tell: Tell

    async def reset(self, seed: int) -> tuple[Message, ...]:
        if (played := await _set_up(self.inner, self.env, self.moves, seed)).done:
            raise Outage("tasks", "the moves of a start layer ended the episode, with this seed; give fewer")
        return (
            *played.opening,
            *(message for exchange in played.exchanges for message in self.tell(exchange)),
        )


class Setups:
    """The moves for each task. They are tried alone first, and not used if they end it or earn anything."""

    def __init__(self, settings: StartLayer, env: Env, opener: Opener) -> None:
        self._settings, self._env, self._opener = settings, env, opener
        self._moves: dict[str, Sequence[Move]] = {}
        self._locks: dict[str, asyncio.Lock] = {}
        self._warned = False

    async def of(self, task: Task) -> Sequence[Move]:
        async with self._locks.setdefault(task.id, asyncio.Lock()):
            if task.id not in self._moves:
                moves = self._settings.moves or reference_of(task, self._env)[: -(self._settings.leave or 0)]
                self._moves[task.id] = moves if moves and await self._leave_work(task, moves) else ()
        return self._moves[task.id]

    async def _leave_work(self, task: Task, moves: Sequence[Move]) -> bool:
        async with self._opener(task) as live:
            is_done = (await _set_up(live, self._env, moves, 0)).done or (await live.verify()).success > 0
        if is_done and not self._warned:
            self._warned = True
            log.warning(
                "A start layer would end or solve task %s itself. Such tasks start as usual.", task.id
            )
        return not is_done


async def _set_up(live: Playable, env: Env, moves: Sequence[Move], seed: int) -> Playthrough:
    played = Playthrough(await live.reset(seed))
    for move in moves:
        await played.make(move, live, env)
    return played
