"""Trains any agent through `sapwood serve`. All that the agent is told is its base URL."""

import asyncio
import itertools
import json
import urllib.request
import uuid
from collections.abc import Awaitable, Callable
from statistics import fmean

from staff import Puzzle

HELD_OUT_PUZZLES = 100

Solve = Callable[[str, Puzzle, float], Awaitable[bool]]  # given a base URL and a temperature


def call(url: str, body: dict | None = None) -> dict:
    """GET the URL, or POST the body to it."""
    with urllib.request.urlopen(url, json.dumps(body).encode() if body else None) as response:
        return json.load(response)


async def rollout(solve: Solve, url: str, puzzle: Puzzle) -> None:
    """Play one training episode. All that training adds is a base URL for the episode, and its reward."""
    episode_url = f"{url}/tasks/{puzzle.name}/episodes/{uuid.uuid4()}"
    reward = await solve(episode_url, puzzle, 1.0)
    await asyncio.to_thread(call, f"{episode_url}/v1/reward", {"reward": reward})


async def train(solve: Solve, url: str) -> None:
    """Play batches of episodes until the server has taken its last step."""
    puzzles = (Puzzle(f"train-{number}") for number in itertools.count())
    while True:
        status = call(f"{url}/v1/status")
        if status["finished"]:
            return
        # The episodes of one task are a group, whose rewards are compared with each other.
        batch = itertools.islice(puzzles, status["tasks_per_step"])
        rollouts = [rollout(solve, url, puzzle) for puzzle in batch for _ in range(status["group_size"])]
        await asyncio.gather(*rollouts)


async def held_out_success(solve: Solve, url: str) -> float:
    """Score the present weights. Requests to the plain base URL are not trained on."""
    puzzles = [Puzzle(f"test-{number}") for number in range(HELD_OUT_PUZZLES)]
    return fmean(await asyncio.gather(*(solve(url, puzzle, 0.0) for puzzle in puzzles)))


async def main(solve: Solve, url: str = "http://127.0.0.1:8600") -> None:
    print("before", await held_out_success(solve, url), flush=True)
    await train(solve, url)
    print("after", await held_out_success(solve, url))
