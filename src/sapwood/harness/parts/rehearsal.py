"""`harness.rehearsals`: the model imagines an episode before it plays it."""

from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from sapwood.core.background import gather
from sapwood.core.digest import derive_seed
from sapwood.core.message import Message
from sapwood.core.task import Task
from sapwood.envs.live import EpisodeEnv
from sapwood.harness.simulation import SimulatedEnv, Simulator
from sapwood.harness.trace import Trace

MAX_SHOWN = 200  # characters of an imagined result
RESULT_TOKENS = 64
TEMPERATURE = 1.0  # even in a greedy evaluation, or all would be the same

Play = Callable[[EpisodeEnv, Trace], Coroutine[Any, Any, object]]


async def rehearsed(
    play: Play, simulator: Simulator, task: Task, opening: Sequence[Message], seed: int, count: int
) -> str:
    """A note of the different ways that they went."""
    worlds = [SimulatedEnv(simulator, task, opening) for _ in range(count)]
    await gather(
        play(world, Trace(derive_seed(seed, "rehearsal", n), TEMPERATURE)) for n, world in enumerate(worlds)
    )
    courses = dict.fromkeys(_course(world) for world in worlds if world.actions)
    return "\n".join(f"You imagined this, which may be wrong: {course}" for course in courses)


def _course(world: SimulatedEnv) -> str:
    results = [f" ({result[:MAX_SHOWN]})" for result in world.results] + [""]
    return ", then ".join(
        action.text.strip() + result for action, result in zip(world.actions, results, strict=False)
    )
