"""An episode that begins part-way, with the moves so far shown as its history."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from sapwood.config.layers import StartLayer
from sapwood.core.env import Env, Move
from sapwood.core.message import Message
from sapwood.core.task import Task
from sapwood.envs.layers.base import EnvWrapper, Opener
from sapwood.envs.live import EpisodeEnv, Outage
from sapwood.envs.scripted import RenderExchange, ScriptedEpisode, reference_of

log = logging.getLogger(__name__)


@dataclass
class Started(EnvWrapper):
    env: Env
    moves: Sequence[Move]
    tell: RenderExchange

    async def reset(self, seed: int) -> tuple[Message, ...]:
        if (played := await _set_up(self.inner, self.env, self.moves, seed)).done:
            raise Outage("tasks", "the moves of a start layer ended the episode, and did not in a trial")
        return (
            *played.opening,
            *(message for exchange in played.exchanges for message in self.tell(exchange)),
        )


class Setups:
    """Moves are first tried alone, with the episode's seed, and not used if they end it or earn anything."""

    def __init__(self, env: Env, opener: Opener) -> None:
        self._env, self._opener = env, opener
        self._warned = False

    async def of(self, settings: StartLayer, task: Task, seed: int) -> Sequence[Move]:
        if not (moves := settings.moves or reference_of(task, self._env)[: -(settings.leave or 0)]):
            return ()
        async with self._opener(task) as live:
            is_done = (await _set_up(live, self._env, moves, seed)).done or (await live.verify()).success
        if is_done and not self._warned:
            self._warned = True
            log.warning(
                "A start layer would end or solve task %s itself. Such tasks start as usual.", task.id
            )
        return () if is_done else moves


async def _set_up(live: EpisodeEnv, env: Env, moves: Sequence[Move], seed: int) -> ScriptedEpisode:
    played = ScriptedEpisode(await live.reset(seed))
    for move in moves:
        await played.play_move(move, live, env)
    return played
