"""The same task for an agent of the OpenAI Agents SDK (`pip install openai-agents`), with real tool calls."""

import asyncio
import itertools
import sys
import uuid

import agents
from openai import AsyncOpenAI
from staff import Puzzle

agents.set_tracing_disabled(True)  # or it sends every episode to OpenAI


async def solve(client: AsyncOpenAI, puzzle: Puzzle) -> bool:
    @agents.function_tool
    def search(name: str) -> str:
        """Look up a person's city and boss."""
        return puzzle.search(name)

    @agents.function_tool
    def answer(city: str) -> str:
        """Give the final answer."""
        return city

    agent = agents.Agent(
        "Receptionist",
        instructions="Answer the question.",
        tools=[search, answer],
        tool_use_behavior=agents.StopAtTools(stop_at_tool_names=["answer"]),
        model=agents.OpenAIChatCompletionsModel("any", client),
        model_settings=agents.ModelSettings(max_tokens=100),
    )
    try:
        return (await agents.Runner.run(agent, puzzle.question, max_turns=4)).final_output == puzzle.answer
    except agents.MaxTurnsExceeded:
        return False


async def main(url: str = "http://127.0.0.1:8600") -> None:
    async def practise(puzzle: Puzzle) -> None:
        client = server.with_options(base_url=f"{url}/tasks/{puzzle.name}/episodes/{uuid.uuid4()}/v1")
        await client.post("/reward", body={"reward": await solve(client, puzzle)}, cast_to=object)

    async with AsyncOpenAI(base_url=f"{url}/v1", api_key="none") as server:
        puzzles = (Puzzle(f"train-{n}") for n in itertools.count())
        while not (status := await server.get("/status", cast_to=object))["finished"]:
            batch = itertools.islice(puzzles, status["tasks_per_step"])
            await asyncio.gather(*(practise(puzzle) for puzzle in batch for _ in range(status["group_size"])))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
