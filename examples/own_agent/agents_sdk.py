"""An agent of the OpenAI Agents SDK (`pip install openai-agents`), on its default, the Responses API."""

import asyncio
import json
import sys

import agents
import training
from openai import AsyncOpenAI
from staff import INSTRUCTIONS, Puzzle, solved_examples

MAX_TURNS = 4
CLIENT = AsyncOpenAI(api_key="none")

agents.set_tracing_disabled(True)  # or it sends every episode to OpenAI


@agents.function_tool
async def search(run: agents.RunContextWrapper[Puzzle], name: str) -> str:
    """Look up a person's city and boss."""
    return run.context.search(name)


def few_shot_items() -> list[dict]:
    items = []
    for question, searches, answer in solved_examples():
        items.append({"role": "user", "content": question})
        for name, result in searches.items():
            call = {"call_id": f"call_{len(items)}"}
            arguments = json.dumps({"name": name})
            items.append(call | {"type": "function_call", "name": "search", "arguments": arguments})
            items.append(call | {"type": "function_call_output", "output": result})
        items.append({"role": "assistant", "content": answer})
    return items


async def solve(base_url: str, puzzle: Puzzle, temperature: float) -> bool:
    """Run the agent on a puzzle, and return whether it was right. Nothing here knows of training."""
    settings = agents.ModelSettings(max_tokens=32, temperature=temperature)
    agent = agents.Agent("Receptionist", instructions=INSTRUCTIONS, tools=[search], model_settings=settings)
    provider = agents.OpenAIProvider(openai_client=CLIENT.with_options(base_url=f"{base_url}/v1"))
    try:
        result = await agents.Runner.run(
            agent,
            [*few_shot_items(), {"role": "user", "content": puzzle.question}],
            context=puzzle,
            max_turns=MAX_TURNS,
            run_config=agents.RunConfig(model_provider=provider),
        )
    except (agents.MaxTurnsExceeded, agents.ModelBehaviorError):  # the model's failures, so they count
        return False
    return puzzle.is_solved_by(result.final_output)


if __name__ == "__main__":
    asyncio.run(training.main(solve, *sys.argv[1:]))
