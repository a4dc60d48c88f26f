"""python -m benchmarks.json_schema SEED...: train through `sapwood serve` under a JSON schema."""

import asyncio
import json
import sys
import tempfile
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from statistics import fmean
from typing import Any

import pydantic
from openai import AsyncOpenAI
from openai.types.chat import ChatCompletion

from benchmarks.own_agent import DEFAULT_SEEDS, EXAMPLE, largest_gap
from examples.own_agent.staff import Puzzle
from sapwood.serve import serve

STEPS = 12
TASKS_PER_STEP = 4
GROUP_SIZE = 8
HELD_OUT = [Puzzle(f"test-{number}") for number in range(64)]


class Boss(pydantic.BaseModel, extra="forbid"):
    name: str
    city: str


SCHEMA = {"type": "json_schema", "json_schema": {"name": "boss", "schema": Boss.model_json_schema()}}


async def ask(client: AsyncOpenAI, puzzle: Puzzle, **options: Any) -> ChatCompletion:
    facts = " ".join(map(puzzle.search, puzzle.people[:2]))
    question = f'{facts} Who is the boss of {puzzle.people[0]}? Reply as {{"name": ..., "city": ...}}.'
    messages = [{"role": "user", "content": question}]
    return await client.chat.completions.create(model="any", messages=messages, max_tokens=24, **options)


def read(completion: ChatCompletion) -> Boss | None:
    try:
        return Boss.model_validate_json(completion.choices[0].message.content)
    except pydantic.ValidationError:
        return None


def is_right(completion: ChatCompletion, puzzle: Puzzle) -> bool:
    return read(completion) == Boss(name=puzzle.people[1], city=puzzle.answer)


async def evaluate(server: AsyncOpenAI, **options: Any) -> dict[str, float]:
    completions = await asyncio.gather(
        *(ask(server, puzzle, temperature=0, **options) for puzzle in HELD_OUT)
    )
    return {
        "valid": fmean(read(completion) is not None for completion in completions),
        "right": fmean(map(is_right, completions, HELD_OUT)),
    }


async def agent(url: str) -> dict[str, Any]:
    async def rollout(puzzle: Puzzle, number: int) -> None:
        client = server.with_options(base_url=f"{url}/tasks/{puzzle.name}/episodes/{number}/v1")
        reward = is_right(await ask(client, puzzle, response_format=SCHEMA), puzzle)
        await client.post("/reward", body={"reward": reward}, cast_to=object)

    async with AsyncOpenAI(base_url=f"{url}/v1", api_key="none") as server:
        results = {"free": await evaluate(server), "before": await evaluate(server, response_format=SCHEMA)}
        for step in range(STEPS):
            puzzles = [Puzzle(f"train-{step}-{index}") for index in range(TASKS_PER_STEP)]
            await asyncio.gather(*(rollout(puzzle, n) for puzzle in puzzles for n in range(GROUP_SIZE)))
        return results | {"after": await evaluate(server, response_format=SCHEMA)}


def measure(seed: int) -> dict[str, Any]:
    results: list[Future[dict[str, Any]]] = []
    with ThreadPoolExecutor(1) as thread, tempfile.TemporaryDirectory() as out:
        serve(
            EXAMPLE / "recipe.toml",
            overrides={"seed": seed, "steps": STEPS, "serve.port": 0},
            out=out,
            on_ready=lambda url: results.append(thread.submit(asyncio.run, agent(url))),
        )
        return {"seed": seed, "largest_gap": largest_gap(Path(out))} | results[0].result()


if __name__ == "__main__":
    for seed in map(int, sys.argv[1:] or DEFAULT_SEEDS):
        print(json.dumps(measure(seed)), flush=True)
