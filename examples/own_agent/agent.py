"""An agent that knows only the `openai` client. Start `sapwood serve recipe.toml`, then run this."""

import asyncio
import itertools
import sys
import uuid
from statistics import fmean

from openai import AsyncOpenAI
from staff import INSTRUCTIONS, Puzzle, few_shot_examples

MAX_TURNS = 4
HELD_OUT_PUZZLES = 100


async def solve(client: AsyncOpenAI, puzzle: Puzzle, **options: float) -> bool:
    """Run the agent on a puzzle, and return whether it was right. Nothing here knows of training."""
    messages = [
        {"role": "system", "content": INSTRUCTIONS},
        *few_shot_examples(),
        {"role": "user", "content": puzzle.question},
    ]
    for _ in range(MAX_TURNS):
        completion = await client.chat.completions.create(
            model="any", messages=messages, max_tokens=8, **options
        )
        reply = completion.choices[0].message.content
        command, _, argument = reply.strip().rstrip(".").partition(" ")
        if command == "answer":
            return argument == puzzle.answer
        result = puzzle.search(argument) if command == "search" else "Reply with search NAME or answer CITY."
        messages.append({"role": "assistant", "content": reply})
        messages.append({"role": "user", "content": result})
    return False


async def rollout(server: AsyncOpenAI, puzzle: Puzzle) -> None:
    """Play one training episode. All that training adds is a base URL for the episode, and its reward."""
    episode_url = server.base_url.join(f"/tasks/{puzzle.name}/episodes/{uuid.uuid4()}/v1")
    client = server.with_options(base_url=episode_url)
    reward = await solve(client, puzzle)
    await client.post("/reward", body={"reward": reward}, cast_to=object)


async def train(server: AsyncOpenAI) -> None:
    """Play batches of episodes until the server has taken its last step."""
    puzzles = (Puzzle(f"train-{number}") for number in itertools.count())
    while True:
        status = await server.get("/status", cast_to=object)
        if status["finished"]:
            return
        # The episodes of one task are a group, whose rewards are compared with each other.
        batch = itertools.islice(puzzles, status["tasks_per_step"])
        rollouts = [rollout(server, puzzle) for puzzle in batch for _ in range(status["group_size"])]
        await asyncio.gather(*rollouts)


async def held_out_success(server: AsyncOpenAI) -> float:
    """Score the present weights. Requests to the plain base URL are not trained on."""
    puzzles = [Puzzle(f"test-{number}") for number in range(HELD_OUT_PUZZLES)]
    results = await asyncio.gather(*(solve(server, puzzle, temperature=0) for puzzle in puzzles))
    return fmean(results)


async def main(url: str = "http://127.0.0.1:8600") -> None:
    async with AsyncOpenAI(base_url=f"{url}/v1", api_key="none") as server:
        print("before", await held_out_success(server), flush=True)
        await train(server)
        print("after", await held_out_success(server))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
