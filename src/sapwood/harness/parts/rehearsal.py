"""`harness.rehearsals`: the model imagines an episode before it plays it."""

from collections.abc import Callable, Coroutine, Sequence
from dataclasses import replace
from typing import Any

from sapwood.core.background import gather
from sapwood.core.digest import derive_seed
from sapwood.core.episode import Ending
from sapwood.core.message import Message
from sapwood.core.task import Task
from sapwood.envs.live import EpisodeEnv
from sapwood.harness.base import BaseHarness
from sapwood.harness.simulation import SimulatedEnv, Simulator
from sapwood.harness.trace import Trace

MAX_RESULT_CHARACTERS = 200  # that the note shows
MAX_RESULT_TOKENS = 64
TEMPERATURE = 1.0  # even in a greedy evaluation, or all rehearsals would be the same

Play = Callable[[BaseHarness, EpisodeEnv, Trace], Coroutine[Any, Any, Ending]]


async def rehearse(
    harness: BaseHarness, play: Play, task: Task, opening: Sequence[Message], seed: int
) -> str:
    """Play the task in environments that the model simulates, and return a note of the ways it went.

    All that the simulator knows of the environment is the few-shot examples.
    """
    prompt = harness.prompt
    simulator = Simulator(harness.client, prompt.tools, prompt.examples, MAX_RESULT_TOKENS, TEMPERATURE)
    plain_harness = replace(harness, settings=harness.settings.left_alone())  # which does not rehearse
    envs = [SimulatedEnv(simulator, task, opening) for _ in range(harness.settings.rehearsals)]
    await gather(
        play(plain_harness, env, Trace(derive_seed(seed, "rehearsal", number), TEMPERATURE))
        for number, env in enumerate(envs)
    )
    different = dict.fromkeys(_describe(env) for env in envs if env.actions)
    return "\n".join(f"You imagined this, which may be wrong: {rehearsal}" for rehearsal in different)


def _describe(env: SimulatedEnv) -> str:
    results = [f" ({result[:MAX_RESULT_CHARACTERS]})" for result in env.results]
    results.append("")  # for an action that ended the episode
    steps = [action.text.strip() + result for action, result in zip(env.actions, results, strict=False)]
    return ", then ".join(steps)
