"""What a worker costs an environment of your own: `python -m benchmarks.isolation`.

It plays fixed replies, with no model, so the time is all Sapwood's.
"""

import asyncio
import time

import psutil

from sapwood import Action, Env, Step, Task
from sapwood.config.settings import EnvSettings, RolloutSettings
from sapwood.core.background import gather
from sapwood.envs.catalog import find_env
from sapwood.envs.pool import EnvPool

EPISODES = 128  # at once
TURNS = 5
ROUNDS = 5


class Echo(Env):
    def reset(self, task: Task, seed: int) -> str:
        return "Say something."

    def step(self, action: Action) -> Step:
        return Step(action.text)

    def verify(self, task: Task) -> float:
        return 1.0


async def play(pool: EnvPool) -> None:
    async with pool.open(Task("0", {})) as env:
        await env.reset(0)
        for _ in range(TURNS):
            await env.step(Action("Something."))
        await env.verify()


def processor_seconds() -> float:
    """Return the processor time of this process and its workers."""
    workers = [sum(child.cpu_times()[:2]) for child in psutil.Process().children()]
    return time.process_time() + sum(workers)


async def measure(isolation: str) -> None:
    source = find_env(EnvSettings(name=f"{__file__}:Echo"))
    pool = EnvPool(source, RolloutSettings.model_validate({"isolation": isolation}))
    at_start = processor_seconds()
    await play(pool)  # the first episode starts the workers
    when_ready = processor_seconds()
    for _ in range(ROUNDS):
        await gather(play(pool) for _ in range(EPISODES))
    per_episode = (processor_seconds() - when_ready) / (ROUNDS * EPISODES)
    memory = sum(child.memory_info().rss for child in psutil.Process().children())
    await pool.close()
    print(
        f"{isolation}: {when_ready - at_start:.2f} s to start, {1000 * per_episode:.1f} ms an episode, "
        f"{memory / 1e6:.0f} MB in workers"
    )


if __name__ == "__main__":
    asyncio.run(measure("thread"))
    asyncio.run(measure("auto"))
