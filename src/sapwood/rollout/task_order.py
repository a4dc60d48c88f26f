"""Which tasks come next. That depends on the seed and a count alone, so a resumed run cannot drift."""

import functools
import heapq
import itertools
import math
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction

from sapwood.core.digest import derive_seed
from sapwood.core.episode import Episode, Group
from sapwood.core.task import Task
from sapwood.envs.layers.stack import LayeredTask
from sapwood.harness.history import ForkPoints
from sapwood.harness.trace import Fork

EVALUATION_BATCH = 64  # episodes that reward functions see together


@dataclass(frozen=True)
class RolloutRequest:
    id: str
    group_id: str
    task: Task
    seed: int
    env: str = ""
    fork: Fork | None = None
    fork_points: ForkPoints | None = None  # if given, it gets the one before each action
    step: int | None = None  # none in an evaluation
    wrap_env: Callable[[LayeredTask], LayeredTask] | None = None  # a plan's own change to what is played


@dataclass(frozen=True)
class TaskDataset:
    """The tasks of one environment, and its weight in a mix."""

    tasks: Sequence[Task]
    env: str = ""
    weight: float = 1.0


def task_stream(datasets: Sequence[TaskDataset], seed: int, first: int) -> Iterator[tuple[str, Task]]:
    """Endless shuffled epochs of tasks, each with its environment, from the `first` of them on."""
    for index, dealt in _deals([dataset.weight for dataset in datasets], first):
        dataset = datasets[index]
        yield dataset.env, dataset.tasks[shuffled_index(seed, dealt, len(dataset.tasks))]


def shuffled_index(seed: int, dealt: int, count: int) -> int:
    """Which of `count` things comes after `dealt` others, in an order that is new for each epoch."""
    epoch, place = divmod(dealt, count)
    return _epoch_order(seed, epoch, count)[place]


def evaluation_requests(
    datasets: Sequence[TaskDataset], *, seed: int, samples: int = 1
) -> list[RolloutRequest]:
    """A group for each task, with the same seeds every time so that evaluations pair up."""
    tasks = [(dataset.env, task) for dataset in datasets for task in dataset.tasks]
    return [
        RolloutRequest(f"eval.{slot}.{i}", f"eval.{slot}", task, derive_seed(seed, "eval", task.id, i), env)
        for slot, (env, task) in enumerate(tasks)
        for i in range(samples)
    ]


def in_batches(plan: Sequence[RolloutRequest]) -> list[list[RolloutRequest]]:
    """Of whole groups, in the plan's order."""
    batches: list[list[RolloutRequest]] = []
    for _, group in itertools.groupby(plan, key=lambda request: request.group_id):
        if not batches or len(batches[-1]) >= EVALUATION_BATCH:
            batches.append([])
        batches[-1].extend(group)
    return batches


def group_by_id(episodes: Iterable[Episode]) -> list[Group]:
    members: dict[str, list[Episode]] = {}
    for episode in episodes:
        members.setdefault(episode.group_id, []).append(episode)
    return [Group(group_id, tuple(group)) for group_id, group in members.items()]


def _deals(weights: Sequence[float], skip: int) -> Iterator[tuple[int, int]]:
    """Which deck deals next, and how often it has before. Its nth deal is due at (n + 1/2) / its share."""
    shares = [Fraction(weight) / sum(map(Fraction, weights)) for weight in weights]
    # Jump to shortly before `skip`, so that a late step costs no more than an early one.
    dealt = [max(0, math.ceil((skip - len(shares)) * share - Fraction(1, 2))) for share in shares]

    def due(index: int) -> Iterator[tuple[Fraction, int, int]]:
        return (((n + Fraction(1, 2)) / shares[index], index, n) for n in itertools.count(dealt[index]))

    merged = heapq.merge(*map(due, range(len(shares))))
    return ((index, n) for _, index, n in itertools.islice(merged, skip - sum(dealt), None))


@functools.lru_cache(maxsize=32)
def _epoch_order(seed: int, epoch: int, count: int) -> list[int]:
    return random.Random(derive_seed(seed, "epoch", epoch)).sample(range(count), count)
