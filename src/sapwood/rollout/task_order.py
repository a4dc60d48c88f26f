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
_HALF = Fraction(1, 2)


@dataclass(frozen=True)
class RolloutRequest:
    """One episode to play."""

    id: str
    group_id: str
    task: Task
    seed: int
    env: str = ""  # the label of its environment
    fork: Fork | None = None
    fork_points: ForkPoints | None = None  # if given, it receives the fork point before each action
    step: int | None = None  # None in an evaluation
    wrap_env: Callable[[LayeredTask], LayeredTask] | None = None  # the caller's own change to what is played


@dataclass(frozen=True)
class TaskDataset:
    """The tasks of one environment, and its weight in a mix."""

    tasks: Sequence[Task]
    env: str = ""
    weight: float = 1.0


def task_stream(datasets: Sequence[TaskDataset], seed: int, start: int) -> Iterator[tuple[str, Task]]:
    """Tasks in endless shuffled epochs, each with its environment's label, from position `start` on."""
    for index, position in _interleave([dataset.weight for dataset in datasets], start):
        dataset = datasets[index]
        yield dataset.env, dataset.tasks[shuffled_index(seed, position, len(dataset.tasks))]


def shuffled_index(seed: int, position: int, count: int) -> int:
    """Which of `count` items is at `position`, in an endless order that is shuffled anew for each epoch."""
    epoch, offset = divmod(position, count)
    return _epoch_order(seed, epoch, count)[offset]


def evaluation_requests(
    datasets: Sequence[TaskDataset], *, seed: int, samples: int = 1
) -> list[RolloutRequest]:
    """A group of requests for each task, with the same seeds every time so that evaluations pair up."""
    tasks = [(dataset.env, task) for dataset in datasets for task in dataset.tasks]
    requests = []
    for number, (env, task) in enumerate(tasks):
        group_id = f"eval.{number}"
        for sample in range(samples):
            episode_seed = derive_seed(seed, "eval", task.id, sample)
            requests.append(RolloutRequest(f"{group_id}.{sample}", group_id, task, episode_seed, env))
    return requests


def evaluation_batches(requests: Sequence[RolloutRequest]) -> list[list[RolloutRequest]]:
    """The requests in their order, split into batches of whole groups."""
    batches: list[list[RolloutRequest]] = []
    for _, group in itertools.groupby(requests, key=lambda request: request.group_id):
        if not batches or len(batches[-1]) >= EVALUATION_BATCH:
            batches.append([])
        batches[-1].extend(group)
    return batches


def group_by_id(episodes: Iterable[Episode]) -> list[Group]:
    """The groups of the episodes, in the order of their first members."""
    members: dict[str, list[Episode]] = {}
    for episode in episodes:
        members.setdefault(episode.group_id, []).append(episode)
    return [Group(group_id, tuple(group)) for group_id, group in members.items()]


def _interleave(weights: Sequence[float], start: int) -> Iterator[tuple[int, int]]:
    """From position `start` of a mix on: the dataset that gives the next task, and how many it gave before.

    A dataset's nth task is due at (n + 1/2) / its share, so any stretch of the mix is close to the weights.
    """
    # In exact fractions, the order does not depend on the position at which it is entered.
    total = sum(map(Fraction, weights))
    shares = [Fraction(weight) / total for weight in weights]
    # Jump to shortly before `start`, so that a late step costs no more than an early one.
    jump_to = start - len(shares)
    skipped = [max(0, math.ceil(jump_to * share - _HALF)) for share in shares]

    def schedule(index: int) -> Iterator[tuple[Fraction, int, int]]:
        for position in itertools.count(skipped[index]):
            yield (position + _HALF) / shares[index], index, position

    merged = heapq.merge(*map(schedule, range(len(shares))))
    for _, index, position in itertools.islice(merged, start - sum(skipped), None):
        yield index, position


@functools.lru_cache(maxsize=32)
def _epoch_order(seed: int, epoch: int, count: int) -> list[int]:
    return random.Random(derive_seed(seed, "epoch", epoch)).sample(range(count), count)
