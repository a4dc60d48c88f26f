"""A recipe's layers around one environment, the first innermost."""

import contextlib
import functools
import random
from collections.abc import AsyncIterator, Iterator, Sequence

from sapwood.chat.calls import LineFormat
from sapwood.core.digest import derive_seed
from sapwood.core.errors import InputError, suggest
from sapwood.core.task import Task
from sapwood.envs.layers.base import Opener
from sapwood.envs.layers.link import Linked
from sapwood.envs.layers.rules import Blocking, Failing, Rewording
from sapwood.envs.layers.start import Setups, Started, Tell
from sapwood.envs.live import EnvPool, Outage, Playable
from sapwood.envs.scripted import as_action
from sapwood.envs.tasksets import TaskSet
from sapwood.recipes.layers import BlockLayer, ErrorsLayer, LayerSettings, ObservationLayer, StartLayer


class Stack:
    def __init__(
        self, layers: Sequence[LayerSettings], label: str, tasks: TaskSet, pool: EnvPool, seed: int
    ) -> None:
        self._layers = {number: layer for number, layer in enumerate(layers) if layer.env in (None, label)}
        self._tasks, self._pool, self._seed = tasks, pool, seed
        self._split = functools.cache(tasks.split)
        self._named = {number: frozenset(layer.tasks) for number, layer in self._layers.items()}
        self._setups = Setups(tasks.env, pool.open)
        for number, layer in self._layers.items():
            if problem := _misfit(layer, tasks):
                raise InputError(f"layers.{number}: {problem}")

    def chosen(self, task: Task, group: str, step: int | None) -> list[int]:
        """The layers of a group, all of whose episodes must meet the same. An evaluation has no `step`."""
        fitting = [
            number
            for number, layer in self._layers.items()
            if (not layer.train_only if step is None else step <= (layer.until or step))
            and (not layer.tasks or task.id in self._named[number])
            and self._rng(number, group).random() < layer.share
        ]
        # One start, on the bare environment: only there does a trial show all that its moves do.
        starts = [number for number in fitting if isinstance(self._layers[number], StartLayer)]
        return starts[:1] + [number for number in fitting if number not in starts]

    def name(self, number: int) -> str:
        return f"{number}.{self._layers[number].kind}"

    def opener(self, chosen: Sequence[int], group: str, seed: int, tell: Tell) -> Opener:
        """For one attempt at one episode, which will be reset with `seed`."""
        opener: Opener = self._pool.open
        for number in chosen:
            if isinstance(layer := self._layers[number], StartLayer):
                opener = functools.partial(self._started, iter([layer]), seed, tell)
            else:
                opener = functools.partial(self._wrapped, opener, number, group)
        return opener

    @contextlib.asynccontextmanager
    async def _started(
        self, once: Iterator[StartLayer], seed: int, tell: Tell, task: Task
    ) -> AsyncIterator[Playable]:
        """A task that is linked on starts as usual, as a history can only stand at the beginning."""
        moves = await self._setups.of(layer, task, seed) if (layer := next(once, None)) else ()
        async with self._pool.open(task) as live:
            yield Started(live, self._tasks.env, moves, tell)

    @contextlib.asynccontextmanager
    async def _wrapped(self, opener: Opener, number: int, group: str, task: Task) -> AsyncIterator[Playable]:
        async with contextlib.AsyncExitStack() as held:
            inner = await held.enter_async_context(opener(task))
            match layer := self._layers[number]:
                case BlockLayer():
                    yield Blocking(inner, layer, LineFormat(self._tasks.env.tools))
                case ErrorsLayer():
                    yield Failing(inner, layer, number)
                case ObservationLayer():
                    yield Rewording(inner, layer)
                case _:  # from its own split, so that training never meets a held-out task
                    second = self._rng(number, group, task.id).choice(self._split(task.split))
                    yield Linked(inner, held, opener, second)

    def _rng(self, *coordinates: object) -> random.Random:
        return random.Random(derive_seed(self._seed, "layer", *coordinates))


def _misfit(layer: LayerSettings, tasks: TaskSet) -> str | None:
    env, name = tasks.env, tasks.source.settings.name
    if unknown := sorted(set(layer.tasks) - {task.id for task in tasks.tasks}):
        return f"{name} has no task {unknown[0]}. Give ids as the run's episodes have them."
    tools = [tool.name for tool in env.tools]
    if isinstance(layer, ErrorsLayer) and (unknown := sorted(set(layer.tools) - set(tools))):
        return (
            f"{name} has no tool {unknown[0]}. {suggest(unknown[0], tools) if tools else 'Leave tools out.'}"
        )
    if not isinstance(layer, StartLayer):
        return None
    if irreversible := [tool.name for tool in env.tools if tool.irreversible]:
        return f"it would call tools of its own accord, and {irreversible[0]} is irreversible. Leave it out."
    if layer.leave and not tasks.has_references():
        return f"leave counts the moves of reference solutions, and {name} has none. List the moves instead."
    try:
        for move in layer.moves:
            as_action(move, env)
    except Outage as outage:
        return f"{outage}. Write it in the line format."
    return None
