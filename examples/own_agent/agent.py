"""An agent that knows only the `openai` client. Start `sapwood serve recipe.toml`, then run this."""

import asyncio
import itertools
import sys
import uuid
from statistics import fmean

from openai import AsyncOpenAI
from staff import INSTRUCTIONS, Puzzle, worked_examples


async def solve(client: AsyncOpenAI, puzzle: Puzzle, **options: float) -> bool:
    """The agent, as it was before anyone thought of training it."""
    messages = [{"role": "system", "content": INSTRUCTIONS}, *worked_examples()]
    messages.append({"role": "user", "content": puzzle.question})
    for _ in range(4):
        completion = await client.chat.completions.create(
            model="any", messages=messages, max_tokens=8, **options
        )
        reply = completion.choices[0].message.content
        verb, _, word = reply.strip().rstrip(".").partition(" ")
        if verb == "answer":
            return word == puzzle.answer
        result = puzzle.search(word) if verb == "search" else "Reply with search NAME or answer CITY."
        messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": result}]
    return False


async def practise(server: AsyncOpenAI, puzzle: Puzzle) -> None:
    """All that training adds: a base URL for the episode, and its reward."""
    client = server.with_options(
        base_url=server.base_url.join(f"/tasks/{puzzle.name}/episodes/{uuid.uuid4()}/v1")
    )
    await client.post("/reward", body={"reward": await solve(client, puzzle)}, cast_to=object)


async def held_out(server: AsyncOpenAI) -> float:
    return fmean(
        await asyncio.gather(*(solve(server, Puzzle(f"test-{n}"), temperature=0) for n in range(100)))
    )


async def main(url: str = "http://127.0.0.1:8600") -> None:
    async with AsyncOpenAI(base_url=f"{url}/v1", api_key="none") as server:
        print("before", await held_out(server), flush=True)
        puzzles = (Puzzle(f"train-{n}") for n in itertools.count())
        while not (status := await server.get("/status", cast_to=object))["finished"]:
            batch = itertools.islice(puzzles, status["tasks_per_step"])
            await asyncio.gather(*(practise(server, p) for p in batch for _ in range(status["group_size"])))
        print("after", await held_out(server))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
