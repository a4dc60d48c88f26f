"""What a sampling plan works with: it deals tasks, and plays, forks or demonstrates episodes of them."""

import itertools
import random
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from sapwood.config.settings import Recipe
from sapwood.core.digest import derive_seed
from sapwood.core.episode import Branch, Episode, EpisodeKind, Failure, Group, Score, Turn
from sapwood.core.task import Task
from sapwood.envs.layers.stack import LayeredTask
from sapwood.envs.pool import EnvPool
from sapwood.envs.scripted import ScriptedEpisode, play_reference
from sapwood.harness.harness import Harness
from sapwood.harness.history import ForkPoints
from sapwood.harness.trace import Fork
from sapwood.rollout.context_distillation import unaided_demonstration
from sapwood.rollout.runner import PROMPT_TOO_LONG, Runner
from sapwood.rollout.shaping import RewardShaper
from sapwood.rollout.task_order import RolloutRequest, TaskDataset, group_by_id, task_stream


@dataclass(frozen=True)
class Slot:
    """A task that has been dealt. Its episodes make up a group."""

    id: str
    task: Task
    env: str
    rng: random.Random = field(repr=False)  # its own, so that no draw depends on another slot's timing
    seeds: Iterator[tuple[str, int]] = field(repr=False)  # the id and the seed of each next episode


@dataclass(frozen=True)
class Room:
    """What the tables of all a stage's steps have in common."""

    recipe: Recipe
    datasets: Sequence[TaskDataset]
    harnesses: Mapping[str, Harness]
    pools: Mapping[str, EnvPool]
    runner: Runner
    shaper: RewardShaper
    stage: int = 0

    def order(self, extra: int = 0) -> int:
        """The seed of the order of tasks. A later stage has its own, or it would go over the same tasks."""
        return derive_seed(self.recipe.seed, self.stage, extra) if self.stage or extra else self.recipe.seed


@dataclass(frozen=True)
class _Forkable:
    episode: Episode  # as the environment scored it
    fork_points: ForkPoints


class Table:
    """One step's play. The KV cache lasts as long, so a fork computes only its own tokens."""

    def __init__(self, room: Room, step: int, number: int | None = None) -> None:
        """Its tasks, ids and draws follow from `number`, for where a step has several tables."""
        self.step, self._number = step, number or step
        self.rng = random.Random(derive_seed(room.recipe.seed, "plan", self._number))
        self.room = room
        self.begun = 0  # episodes
        self.figures: dict[str, float | None] = {}  # a plan's own, for the step's metrics
        self._slots: dict[str, Slot] = {}
        self._repeats: Counter[str] = Counter()
        self._episodes: dict[str, Episode] = {}
        self._forkable: dict[str, _Forkable] = {}

    def deal(self, count: int, *, extra: int = 0) -> list[Slot]:
        """This step's `count` tasks. Each `extra` round of them comes from an order of its own."""
        tasks = task_stream(self.room.datasets, self.room.order(extra), (self._number - 1) * count)
        return [self.seat(task, env) for env, task in itertools.islice(tasks, count)]

    async def play(self, slot: Slot, count: int, *, forkable: bool = False) -> Group:
        """`count` episodes of the slot's task."""
        plan = [self._assign(slot, places={} if forkable else None) for _ in range(count)]
        return Group(slot.id, tuple(await self._run(plan)))

    async def fork(self, episode: Episode, turn: int) -> Episode:
        """Keep the first `turn` turns of a forkable episode, and play on from there."""
        if (parent := self._forkable.get(episode.id)) is None or turn not in parent.fork_points:
            raise ValueError(
                f"episode {episode.id} has no turn {turn} that acts, or was not played with forkable=True"
            )
        branch = Branch(episode.id, turn, episode.branch.root if episode.branch else episode.id)
        fork = Fork(branch, parent.episode.turns, parent.fork_points[turn])
        earlier = {at: place for at, place in parent.fork_points.items() if at < turn}
        (forked,) = await self._run([self._assign(self._slots[episode.group_id], fork, earlier)])
        return forked

    def fork_points(self, episode: Episode) -> list[int]:
        """The turns at which it can be forked: each action, or in a team the first turn of each round."""
        return sorted(turn for turn in self._forkable[episode.id].fork_points if turn < len(episode.turns))

    async def demonstrate(self, slot: Slot) -> Episode:
        """The task's reference solution, played in the environment and scored as any episode is."""
        if (played := await self.reference(slot)) is None or played.failure:
            return self.unplayable(slot, "demonstration", played)
        turns = self.room.harnesses[slot.env].for_task(slot.task).demonstration_turns(played)
        episode = self.record(slot, "demonstration", turns, played.score)
        return self.keep(await self.room.shaper.shape(episode))

    # The rest is not public.

    async def play_each(self, slots: Sequence[Slot], count: int) -> list[Group]:
        """A group for each slot. Reward functions get all of them in one call, as they do in TRL."""
        episodes = await self._run([self._assign(slot) for slot in slots for _ in range(count)])
        return group_by_id(episodes)

    async def play_amended(
        self, slot: Slot, count: int, wrap_env: Callable[[LayeredTask], LayeredTask] | None
    ) -> Group:
        plan = [replace(self._assign(slot), wrap_env=wrap_env) for _ in range(count)]
        return Group(slot.id, tuple(await self._run(plan)))

    async def reference(self, slot: Slot) -> ScriptedEpisode | None:
        return await play_reference(
            slot.task, self.room.harnesses[slot.env].prompt.env, self.room.pools[slot.env]
        )

    def unplayable(self, slot: Slot, kind: EpisodeKind, reference: ScriptedEpisode | None) -> Episode:
        """For want of a sound reference solution."""
        summary = (
            f"its reference solution {reference.verdict}" if reference else "it has no reference solution"
        )
        return self.record(
            slot, kind, (), None, (reference and reference.failure) or Failure("tasks", summary)
        )

    def upcoming(self, first: int) -> Iterator[tuple[str, Task]]:
        return task_stream(self.room.datasets, self.room.order(), first)

    def seat(self, task: Task, env: str) -> Slot:
        name = f"{self._number}.{len(self._slots)}"
        repeat = self._repeats[task.id]
        self._repeats[task.id] += 1  # as at the turn of an epoch
        coordinates = (self.room.recipe.seed, self._number, task.id, *[f"repeat {repeat}"] * bool(repeat))
        seeds = ((f"{name}.{index}", derive_seed(*coordinates, index)) for index in itertools.count())
        self._slots[name] = Slot(name, task, env, random.Random(derive_seed(*coordinates)), seeds)
        return self._slots[name]

    def record(
        self,
        slot: Slot,
        kind: EpisodeKind,
        turns: Sequence[Turn],
        score: Score | None,
        failure: Failure | None = None,
    ) -> Episode:
        """An episode that no environment played."""
        if not turns:
            score, failure = None, failure or PROMPT_TOO_LONG
        name, seed = next(slot.seeds)
        episode = Episode(
            id=name,
            group_id=slot.id,
            task=slot.task,
            seed=seed,
            turns=tuple(turns),
            ending="failure" if failure else "done",
            score=score,
            failure=failure,
            env=slot.env,
            kind=kind,
        )
        return self.keep(episode)

    def _assign(
        self, slot: Slot, fork: Fork | None = None, places: ForkPoints | None = None
    ) -> RolloutRequest:
        name, seed = next(slot.seeds)
        self.begun += 1
        return RolloutRequest(name, slot.id, slot.task, seed, slot.env, fork, places, self.step)

    async def _run(self, plan: Sequence[RolloutRequest]) -> list[Episode]:
        episodes = await self.room.runner.play_batch(plan, self.room.recipe.rollout.temperature, self._shape)
        return [self.keep(episode) for episode in self.room.runner.score_verifier_errors(episodes)]

    async def _shape(self, request: RolloutRequest, episode: Episode) -> Episode:
        if request.fork_points is not None:
            self._forkable[episode.id] = _Forkable(episode, request.fork_points)
        if lesson := await unaided_demonstration(
            episode, self.room.recipe, self.room.harnesses[episode.env], self.room.pools[episode.env]
        ):
            self.keep(lesson)
        return self.keep(await self.room.shaper.shape(episode))

    def keep(self, episode: Episode) -> Episode:
        """For the log, in place of any earlier one of its id."""
        if episode.failure:
            self.room.runner.log_first_failure(episode.failure, episode.task)
        self._episodes[episode.id] = episode
        return episode

    @property
    def episodes(self) -> list[Episode]:
        """All that were played, whether or not the plan kept them."""
        return sorted(self._episodes.values(), key=lambda episode: [*map(int, episode.id.split("."))])
