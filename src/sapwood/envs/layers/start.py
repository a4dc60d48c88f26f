"""The layer that begins an episode part-way, with the moves so far shown as its history."""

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
class StartWrapper(EnvWrapper):
    """Plays `moves` at the reset, and adds them to the opening."""

    env: Env
    moves: Sequence[Move]
    render: RenderExchange

    async def reset(self, seed: int) -> tuple[Message, ...]:
        episode = await _play_start(self.inner, self.env, self.moves, seed)
        if episode.done:
            raise Outage("tasks", "the moves of a start layer ended the episode, and did not in a trial")
        history = [message for exchange in episode.exchanges for message in self.render(exchange)]
        return (*episode.opening, *history)


class StartMoves:
    """Chooses the moves of a start layer, and drops them if they would end the episode or earn success."""

    def __init__(self, env: Env, opener: Opener) -> None:
        self._env = env
        self._opener = opener
        self._has_warned = False

    async def choose(self, settings: StartLayer, task: Task, seed: int) -> Sequence[Move]:
        """Return the moves to make, once they have been tried in an instance of their own."""
        moves = reference_of(task, self._env)[: -settings.leave] if settings.leave else settings.moves
        if not moves:
            return ()
        async with self._opener(task) as live:
            trial = await _play_start(live, self._env, moves, seed)
            is_done = trial.done or (await live.verify()).success
        if not is_done:
            return moves
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                "A start layer would end or solve task %s itself. Such tasks start as usual.", task.id
            )
        return ()


async def _play_start(live: EpisodeEnv, env: Env, moves: Sequence[Move], seed: int) -> ScriptedEpisode:
    episode = ScriptedEpisode(await live.reset(seed))
    for move in moves:
        await episode.play_move(move, live, env)
    return episode
