"""A recipe's layers around one environment, the first innermost."""

import asyncio
import contextlib
import functools
import random
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from sapwood.chat.calls import LineFormat
from sapwood.config.layers import (
    BlockLayer,
    ErrorsLayer,
    ExampleLayer,
    HintsLayer,
    LayerSettings,
    NoteLayer,
    ObservationLayer,
    StartLayer,
    VariantLayer,
)
from sapwood.core.digest import derive_seed
from sapwood.core.errors import InputError
from sapwood.core.message import Message
from sapwood.core.task import Task
from sapwood.envs.datasets.task_set import TaskSet
from sapwood.envs.layers.advice import Hinting, Noted, Shown
from sapwood.envs.layers.base import Opener
from sapwood.envs.layers.fit import misfit
from sapwood.envs.layers.link import Linked
from sapwood.envs.layers.rules import Blocking, Failing, Rewording
from sapwood.envs.layers.start import Setups, Started
from sapwood.envs.live import EpisodeEnv, Outage
from sapwood.envs.pool import EnvPool
from sapwood.envs.scripted import RenderExchange, ScriptedEpisode, play_reference, reference_of


class PooledEnv(Protocol):
    """An environment's tasks, and where they are played."""

    @property
    def tasks(self) -> TaskSet: ...

    @property
    def pool(self) -> EnvPool: ...


@dataclass(frozen=True)
class LayeredTask:
    """What one attempt at an episode plays."""

    task: Task
    opener: Opener
    names: tuple[str, ...] = ()


class _Ground:
    """What the other layers stand on: the environment, or a variant of it."""

    def __init__(self, site: PooledEnv) -> None:
        self.env, self.pool = site.tasks.env, site.pool
        self.split, self.setups = functools.cache(site.tasks.split), Setups(self.env, site.pool.open)


class LayerStack:
    def __init__(
        self,
        layers: Sequence[LayerSettings],
        label: str,
        home: PooledEnv,
        vary: Callable[[Mapping[str, Any]], PooledEnv],
        seed: int,
    ) -> None:
        self._layers = {number: layer for number, layer in enumerate(layers) if layer.env in (None, label)}
        self._tasks, self._home, self._seed = home.tasks, _Ground(home), seed
        self._named = {number: frozenset(layer.tasks) for number, layer in self._layers.items()}
        self._variants: dict[int, _Ground] = {}
        for number, layer in self._layers.items():
            try:
                self._admit(number, layer, vary)
            except InputError as error:
                raise InputError(f"layers.{number}: {error}", error.part) from None
        self._examples: list[tuple[Task, ScriptedEpisode]] = []
        self._making_examples = asyncio.Lock()

    def wrap(self, task: Task, group: str, step: int | None, seed: int, tell: RenderExchange) -> LayeredTask:
        """For an episode that will be reset with `seed`. All of a group meet the same layers and task."""
        chosen, ground = self._chosen(task, group, step), self._home
        opener: Opener = ground.pool.open
        for number in chosen:
            if isinstance(layer := self._layers[number], VariantLayer):
                ground = self._variants[number]
                task = self._rng(number, group).choice(ground.split("train"))
                opener = ground.pool.open
            elif isinstance(layer, StartLayer):
                opener = functools.partial(_started, ground, iter([layer]), seed, tell)
            else:
                opener = functools.partial(self._wrapped, ground, opener, number, group, tell)
        return LayeredTask(task, opener, tuple(f"{number}.{self._layers[number].kind}" for number in chosen))

    def _admit(
        self, number: int, layer: LayerSettings, vary: Callable[[Mapping[str, Any]], PooledEnv]
    ) -> None:
        if problem := misfit(layer, self._tasks):
            raise InputError(problem)
        if isinstance(layer, VariantLayer):
            self._variants[number] = ground = _Ground(vary(layer.options))
            if not ground.split("train"):
                raise InputError("these options leave no training tasks. Choose others.", "tasks")

    def _chosen(self, task: Task, group: str, step: int | None) -> list[int]:
        """From the innermost on."""
        fitting = {
            number: layer
            for number, layer in self._layers.items()
            if layer.is_on(step) and (not layer.tasks or task.id in self._named[number])
        }
        variants = [number for number in fitting if number in self._variants]
        shares = [fitting.pop(number).share for number in variants]  # which share the groups out
        drawn = [
            number for number, layer in fitting.items() if self._rng(number, group).random() < layer.share
        ]
        variant = self._rng("variant", group).choices([*variants, None], [*shares, max(0, 1 - sum(shares))])
        # One start, on the bare environment: only there does a trial show all that its moves do.
        starts, examples = ([n for n in drawn if fitting[n].kind == kind] for kind in ("start", "example"))
        others = [number for number in drawn if number not in starts + examples]
        return [number for number in (*variant, *starts[-1:], *others, *examples[-1:]) if number is not None]

    @contextlib.asynccontextmanager
    async def _wrapped(
        self, ground: _Ground, opener: Opener, number: int, group: str, tell: RenderExchange, task: Task
    ) -> AsyncIterator[EpisodeEnv]:
        layer = self._layers[number]
        example = await self._example(task, tell) if isinstance(layer, ExampleLayer) else ()  # takes a seat
        async with contextlib.AsyncExitStack() as held:
            inner = await held.enter_async_context(opener(task))
            match layer:
                case BlockLayer():
                    yield Blocking(inner, layer, LineFormat(ground.env.tools))
                case ErrorsLayer():
                    yield Failing(inner, layer, number)
                case ObservationLayer():
                    yield Rewording(inner, layer)
                case ExampleLayer():
                    yield Shown(inner, example)
                case NoteLayer():
                    yield Noted(inner, layer.text)
                case HintsLayer():
                    shown = ground.env.shown_tools(task)
                    yield Hinting(
                        inner, layer, [t for t in ground.env.tools if shown is None or t.name in shown]
                    )
                case _:  # from its own split, so that training never meets a held-out task
                    second = self._rng(number, group, task.id).choice(ground.split(task.split))
                    yield Linked(inner, held, opener, second)

    async def _example(self, task: Task, tell: RenderExchange) -> list[Message]:
        """The environment's own, or else its first training task that has a solution. Never `task` itself."""
        async with self._making_examples:
            if not self._examples:
                solvable = (one for one in self._home.split("train") if reference_of(one, self._home.env))
                self._examples = [
                    (t, await self._solve(t)) for t in self._tasks.examples() or [next(solvable)]
                ]
        return [m for shown, played in self._examples if shown != task for m in played.as_example(tell)]

    async def _solve(self, task: Task) -> ScriptedEpisode:
        if not ((played := await play_reference(task, self._home.env, self._home.pool)) and played.solved):
            raise Outage("tasks", f"the example {task.id} {played.verdict if played else 'has no solution'}")
        return played

    def _rng(self, *coordinates: object) -> random.Random:
        return random.Random(derive_seed(self._seed, "layer", *coordinates))


@contextlib.asynccontextmanager
async def _started(
    ground: _Ground, once: Iterator[StartLayer], seed: int, tell: RenderExchange, task: Task
) -> AsyncIterator[EpisodeEnv]:
    """A task that is linked on starts as usual, as a history can only stand at the beginning."""
    moves = await ground.setups.of(layer, task, seed) if (layer := next(once, None)) else ()
    async with ground.pool.open(task) as live:
        yield Started(live, ground.env, moves, tell)
