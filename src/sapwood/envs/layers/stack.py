"""Puts a recipe's layers around one environment, the first innermost."""

import asyncio
import contextlib
import functools
import random
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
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
from sapwood.envs.layers.advice import ExampleWrapper, HintsWrapper, NoteWrapper
from sapwood.envs.layers.base import Opener
from sapwood.envs.layers.fit import layer_problem
from sapwood.envs.layers.link import LinkWrapper
from sapwood.envs.layers.rules import BlockWrapper, ErrorsWrapper, ObservationWrapper
from sapwood.envs.layers.start import StartMoves, StartWrapper
from sapwood.envs.live import EpisodeEnv, Outage
from sapwood.envs.pool import EnvPool
from sapwood.envs.scripted import RenderExchange, ScriptedEpisode, play_reference, reference_of


class PooledEnv(Protocol):
    """An environment's tasks, and the pool in which they are played."""

    @property
    def tasks(self) -> TaskSet: ...

    @property
    def pool(self) -> EnvPool: ...


@dataclass(frozen=True)
class LayeredTask:
    """What one episode plays: a task, a way to open its environment within layers, and their names."""

    task: Task
    opener: Opener
    names: tuple[str, ...] = ()


class _BaseEnv:
    """What the other layers wrap: the environment, or a variant of it."""

    def __init__(self, pooled: PooledEnv) -> None:
        self.env = pooled.tasks.env
        self.pool = pooled.pool
        self.split = functools.cache(pooled.tasks.split)
        self.start_moves = StartMoves(self.env, self.pool.open)


class LayerStack:
    """The layers that apply to one environment. Each is known by its number in the recipe."""

    def __init__(
        self,
        layers: Sequence[LayerSettings],
        label: str,
        home: PooledEnv,
        vary: Callable[[Mapping[str, Any]], PooledEnv],
        seed: int,
    ) -> None:
        """`vary` opens the environment with other options, for a variant layer."""
        self._layers = {number: layer for number, layer in enumerate(layers) if layer.env in (None, label)}
        self._tasks = home.tasks
        self._home = _BaseEnv(home)
        self._seed = seed
        self._task_ids = {number: frozenset(layer.tasks) for number, layer in self._layers.items()}
        self._variants: dict[int, _BaseEnv] = {}
        for number, layer in self._layers.items():
            try:
                self._prepare(number, layer, vary)
            except InputError as error:
                raise InputError(f"layers.{number}: {error}", error.part) from None
        self._examples: list[tuple[Task, ScriptedEpisode]] = []
        self._examples_lock = asyncio.Lock()

    def wrap(
        self, task: Task, group: str, step: int | None, seed: int, render: RenderExchange
    ) -> LayeredTask:
        """The layers of an episode that will be reset with `seed`. A group shares its layers and its task."""
        chosen = self._choose_layers(task, group, step)
        base = self._home
        opener: Opener = base.pool.open
        for number in chosen:
            layer = self._layers[number]
            if isinstance(layer, VariantLayer):
                base = self._variants[number]
                task = self._rng(number, group).choice(base.split("train"))
                opener = base.pool.open
            elif isinstance(layer, StartLayer):
                opener = functools.partial(_open_started, base, [layer], seed, render)
            else:
                opener = functools.partial(self._open_wrapped, base, opener, number, group, render)
        names = tuple(f"{number}.{self._layers[number].kind}" for number in chosen)
        return LayeredTask(task, opener, names)

    def _prepare(
        self, number: int, layer: LayerSettings, vary: Callable[[Mapping[str, Any]], PooledEnv]
    ) -> None:
        problem = layer_problem(layer, self._tasks)
        if problem:
            raise InputError(problem)
        if isinstance(layer, VariantLayer):
            self._variants[number] = _BaseEnv(vary(layer.options))
            if not self._variants[number].split("train"):
                raise InputError("these options leave no training tasks. Choose others.", "tasks")

    def _choose_layers(self, task: Task, group: str, step: int | None) -> list[int]:
        """The numbers of the layers that this group meets, from the innermost on."""
        variants = []
        starts = []
        examples = []
        others = []
        for number, layer in self._layers.items():
            if not layer.is_on(step) or (layer.tasks and task.id not in self._task_ids[number]):
                continue
            if isinstance(layer, VariantLayer):
                variants.append(number)
            elif self._rng(number, group).random() >= layer.share:
                continue
            elif isinstance(layer, StartLayer):
                starts.append(number)
            elif isinstance(layer, ExampleLayer):
                examples.append(number)
            else:
                others.append(number)
        # One start, on the bare environment: only there does a trial show all that its moves do.
        return [*self._choose_variant(variants, group), *starts[-1:], *others, *examples[-1:]]

    def _choose_variant(self, variants: Sequence[int], group: str) -> list[int]:
        """Choose at most one variant. What their shares leave goes to the original environment."""
        shares = [self._layers[number].share for number in variants]
        rest = max(0, 1 - sum(shares))
        (variant,) = self._rng("variant", group).choices([*variants, None], [*shares, rest])
        return [] if variant is None else [variant]

    @contextlib.asynccontextmanager
    async def _open_wrapped(
        self, base: _BaseEnv, opener: Opener, number: int, group: str, render: RenderExchange, task: Task
    ) -> AsyncIterator[EpisodeEnv]:
        layer = self._layers[number]
        # Playing the example takes an instance, and instances may be few, so it comes before our own opens.
        example = await self._example(task, render) if isinstance(layer, ExampleLayer) else ()
        async with contextlib.AsyncExitStack() as exit_stack:
            inner = await exit_stack.enter_async_context(opener(task))
            match layer:
                case BlockLayer():
                    yield BlockWrapper(inner, layer, LineFormat(base.env.tools))
                case ErrorsLayer():
                    yield ErrorsWrapper(inner, layer, number)
                case ObservationLayer():
                    yield ObservationWrapper(inner, layer)
                case ExampleLayer():
                    yield ExampleWrapper(inner, example)
                case NoteLayer():
                    yield NoteWrapper(inner, layer.text)
                case HintsLayer():
                    shown = base.env.shown_tools(task)
                    tools = [tool for tool in base.env.tools if shown is None or tool.name in shown]
                    yield HintsWrapper(inner, layer, tools)
                case _:  # a link, to a task of the same split, so that training never meets a held-out one
                    second = self._rng(number, group, task.id).choice(base.split(task.split))
                    yield LinkWrapper(inner, exit_stack, opener, second)

    async def _example(self, task: Task, render: RenderExchange) -> list[Message]:
        """The environment's examples, or else its first training task with a solution, but never `task`."""
        async with self._examples_lock:
            if not self._examples:
                solvable = (
                    other for other in self._home.split("train") if reference_of(other, self._home.env)
                )
                example_tasks = self._tasks.examples() or [next(solvable)]
                self._examples = [(example, await self._solve(example)) for example in example_tasks]
        messages = []
        for example, episode in self._examples:
            if example != task:
                messages += episode.as_example(render)
        return messages

    async def _solve(self, task: Task) -> ScriptedEpisode:
        episode = await play_reference(task, self._home.env, self._home.pool)
        if episode is None:
            raise Outage("tasks", f"the example {task.id} has no solution")
        if not episode.solved:
            raise Outage("tasks", f"the example {task.id} {episode.verdict}")
        return episode

    def _rng(self, *coordinates: object) -> random.Random:
        return random.Random(derive_seed(self._seed, "layer", *coordinates))


@contextlib.asynccontextmanager
async def _open_started(
    base: _BaseEnv, unused: list[StartLayer], seed: int, render: RenderExchange, task: Task
) -> AsyncIterator[EpisodeEnv]:
    """Open the task with the moves of a start layer, which is taken out of `unused`."""
    # A link layer opens its second task with this too, and that one can have no history.
    moves = await base.start_moves.choose(unused.pop(), task, seed) if unused else ()
    async with base.pool.open(task) as live:
        yield StartWrapper(live, base.env, moves, render)
