"""The interface of a sampling plan: it draws a step's tasks, and plays, forks or demonstrates episodes."""

import itertools
import random
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from sapwood.config.stages import Stage
from sapwood.core.digest import derive_seed
from sapwood.core.env import Env
from sapwood.core.episode import Branch, Episode, EpisodeKind, Failure, Group, Score, Turn
from sapwood.core.metrics import Metrics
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
    """A task that a step has drawn. The episodes that are played for it make up a group."""

    id: str
    task: Task
    env: str  # the label of its environment
    rng: random.Random = field(repr=False)  # its own, so that no draw depends on another slot's timing
    seeds: Iterator[tuple[str, int]] = field(repr=False)  # the id and the seed of each next episode


@dataclass(frozen=True)
class _Forkable:
    episode: Episode  # as the environment scored it, before any reward was added
    points: ForkPoints


class Table:
    """The rollout interface that a sampling plan uses for one step.

    It is named for a card table, at which tasks are dealt and played. The sampler keeps its KV cache for the
    whole step, so a fork computes only its own tokens. docs/own-method.md lists the public members.
    """

    def __init__(
        self,
        stage: Stage,
        datasets: Sequence[TaskDataset],
        runner: Runner,
        shaper: RewardShaper,
        step: int,
        task_number: int | None = None,
    ) -> None:
        """Off-policy, each task has a table, whose ids and seeds follow from `task_number` and not `step`."""
        self.step = step
        self.recipe = stage.recipe
        self.datasets = datasets
        self.metrics: Metrics = {}  # the plan's own, which join the step's
        self.episodes_started = 0
        self._number = task_number or step
        self.rng = random.Random(derive_seed(self.recipe.seed, "plan", self._number))
        self._stage_index = stage.index
        self._runner = runner
        self._shaper = shaper
        self._slots: dict[str, Slot] = {}
        self._draws_by_task: Counter[str] = Counter()
        self._episodes: dict[str, Episode] = {}
        self._forkable: dict[str, _Forkable] = {}

    # Choosing tasks.

    def deal(self, count: int, *, extra: int = 0) -> list[Slot]:
        """Draw this step's `count` tasks. Each `extra` round of them comes from an order of its own."""
        # The position follows from the step, so a resumed run needs no state to go on in the same order.
        tasks = task_stream(self.datasets, self.order_seed(extra), (self._number - 1) * count)
        return [self.add_slot(task, env) for env, task in itertools.islice(tasks, count)]

    def add_slot(self, task: Task, env: str = "") -> Slot:
        """Make a slot for a task that the plan has chosen itself."""
        slot_id = f"{self._number}.{len(self._slots)}"
        coordinates: list[object] = [self.recipe.seed, self._number, task.id]
        # A task can come twice in the step in which an epoch ends, and must not repeat its episodes.
        earlier_draws = self._draws_by_task[task.id]
        if earlier_draws:
            coordinates.append(f"repeat {earlier_draws}")
        self._draws_by_task[task.id] += 1
        seeds = ((f"{slot_id}.{index}", derive_seed(*coordinates, index)) for index in itertools.count())
        slot = Slot(slot_id, task, env, random.Random(derive_seed(*coordinates)), seeds)
        self._slots[slot_id] = slot
        return slot

    def order_seed(self, extra: int = 0) -> int:
        """Return the seed of the task order. A later stage has its own, or it would repeat the same tasks."""
        if self._stage_index or extra:
            return derive_seed(self.recipe.seed, self._stage_index, extra)
        return self.recipe.seed

    # Playing episodes.

    async def play(self, slot: Slot, count: int, *, forkable: bool = False) -> Group:
        """Play `count` episodes of the slot's task."""
        requests = [self._request(slot, fork_points={} if forkable else None) for _ in range(count)]
        return Group(slot.id, tuple(await self._run(requests)))

    async def play_each(self, slots: Sequence[Slot], count: int) -> list[Group]:
        """Play a group for each slot. Reward functions get all of them in one call, as they do in TRL."""
        requests = [self._request(slot) for slot in slots for _ in range(count)]
        return group_by_id(await self._run(requests))

    async def play_wrapped(
        self, slot: Slot, count: int, wrap: Callable[[LayeredTask], LayeredTask] | None
    ) -> Group:
        """Play `count` episodes in what `wrap` makes of the environment."""
        requests = [replace(self._request(slot), wrap_env=wrap) for _ in range(count)]
        return Group(slot.id, tuple(await self._run(requests)))

    async def fork(self, episode: Episode, turn: int) -> Episode:
        """Keep the first `turn` turns of a forkable episode, and play on from there."""
        parent = self._forkable.get(episode.id)
        if parent is None or turn not in parent.points:
            raise ValueError(
                f"episode {episode.id} has no turn {turn} that acts, or was not played with forkable=True"
            )
        root = episode.branch.root if episode.branch else episode.id
        fork = Fork(Branch(episode.id, turn, root), parent.episode.turns, parent.points[turn])
        # The fork can itself be forked at the turns that it shares with its parent.
        inherited_points = {earlier: point for earlier, point in parent.points.items() if earlier < turn}
        request = self._request(self._slots[episode.group_id], fork, inherited_points)
        (forked,) = await self._run([request])
        return forked

    def fork_points(self, episode: Episode) -> list[int]:
        """Return the turns at which it can be forked: each action, or in a team the first of each round."""
        return sorted(turn for turn in self._forkable[episode.id].points if turn < len(episode.turns))

    # Episodes that the policy does not play.

    async def demonstrate(self, slot: Slot) -> Episode:
        """Play the task's reference solution in the environment, and score it as any episode is scored."""
        reference = await self.play_reference_solution(slot)
        if reference is None or reference.failure:
            return self.record_bad_reference(slot, "demonstration", reference)
        turns = self.harness(slot.env).for_task(slot.task).demonstration_turns(reference)
        episode = self.record(slot, "demonstration", turns, reference.score)
        return self.log(await self._shaper.shape(episode))

    async def play_reference_solution(self, slot: Slot) -> ScriptedEpisode | None:
        """Play the task's reference solution without recording it. Returns None if there is none."""
        return await play_reference(slot.task, self.env(slot.env), self.pool(slot.env))

    def record(
        self,
        slot: Slot,
        kind: EpisodeKind,
        turns: Sequence[Turn],
        score: Score | None,
        failure: Failure | None = None,
    ) -> Episode:
        """Make and log an episode that no environment has played."""
        if not turns:
            score = None
            failure = failure or PROMPT_TOO_LONG
        episode_id, seed = next(slot.seeds)
        episode = Episode(
            id=episode_id,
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
        return self.log(episode)

    def record_bad_reference(
        self, slot: Slot, kind: EpisodeKind, reference: ScriptedEpisode | None
    ) -> Episode:
        """Log an unscored episode in the place of one that needed a sound reference solution."""
        if reference is None:
            failure = Failure("tasks", "it has no reference solution")
        else:
            failure = reference.failure or Failure("tasks", f"its reference solution {reference.verdict}")
        return self.record(slot, kind, (), None, failure)

    # The step's log.

    def log(self, episode: Episode) -> Episode:
        """Keep an episode for the run folder, in the place of any earlier one with its id."""
        if episode.failure:
            self.report_failure(episode.failure, episode.task)
        self._episodes[episode.id] = episode
        return episode

    def report_failure(self, failure: Failure, task: Task) -> None:
        self._runner.log_first_failure(failure, task)

    @property
    def episodes(self) -> list[Episode]:
        """All the step's episodes in the order of their ids, whether or not the plan returns them."""
        return sorted(self._episodes.values(), key=lambda episode: [*map(int, episode.id.split("."))])

    # The parts of an environment, by its label.

    def harness(self, env: str) -> Harness:
        return self._runner.harnesses[env]

    def pool(self, env: str) -> EnvPool:
        return self._runner.pools[env]

    def env(self, env: str) -> Env:
        """Return an instance that describes the environment. It plays no episode."""
        return self.harness(env).prompt.env

    def _request(
        self, slot: Slot, fork: Fork | None = None, fork_points: ForkPoints | None = None
    ) -> RolloutRequest:
        episode_id, seed = next(slot.seeds)
        self.episodes_started += 1
        return RolloutRequest(
            id=episode_id,
            group_id=slot.id,
            task=slot.task,
            seed=seed,
            env=slot.env,
            fork=fork,
            fork_points=fork_points,
            step=self.step,
        )

    async def _run(self, requests: Sequence[RolloutRequest]) -> list[Episode]:
        episodes = await self._runner.play_batch(requests, self.recipe.rollout.temperature, self._postprocess)
        return [self.log(episode) for episode in self._runner.score_verifier_errors(episodes)]

    async def _postprocess(self, request: RolloutRequest, episode: Episode) -> Episode:
        """Add the recipe's own rewards to an episode that the environment has scored."""
        # Kept before shaping, or a fork would inherit the rewards that were added to the shared turns.
        if request.fork_points is not None:
            self._forkable[episode.id] = _Forkable(episode, request.fork_points)
        demonstration = await unaided_demonstration(
            episode, self.recipe, self.harness(episode.env), self.pool(episode.env)
        )
        if demonstration:
            self.log(demonstration)
        return self.log(await self._shaper.shape(episode))
