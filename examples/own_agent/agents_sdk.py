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
    """Run the agent on a puzzle, and return whether it was right. Nothing here knows of training."""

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
        result = await agents.Runner.run(agent, puzzle.question, max_turns=4)
    except agents.MaxTurnsExceeded:
        return False
    return result.final_output == puzzle.answer


async def rollout(server: AsyncOpenAI, url: str, puzzle: Puzzle) -> None:
    """Play one training episode. All that training adds is a base URL for the episode, and its reward."""
    client = server.with_options(base_url=f"{url}/tasks/{puzzle.name}/episodes/{uuid.uuid4()}/v1")
    reward = await solve(client, puzzle)
    await client.post("/reward", body={"reward": reward}, cast_to=object)


async def main(url: str = "http://127.0.0.1:8600") -> None:
    puzzles = (Puzzle(f"train-{number}") for number in itertools.count())
    async with AsyncOpenAI(base_url=f"{url}/v1", api_key="none") as server:
        while True:
            status = await server.get("/status", cast_to=object)
            if status["finished"]:
                return
            # The episodes of one task are a group, whose rewards are compared with each other.
            batch = itertools.islice(puzzles, status["tasks_per_step"])
            rollouts = [rollout(server, url, puzzle) for puzzle in batch for _ in range(status["group_size"])]
            await asyncio.gather(*rollouts)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
