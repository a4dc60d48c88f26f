"""An agent on Anthropic's client (`pip install anthropic`) and its Messages API."""

import asyncio
import sys

import training
from anthropic import AsyncAnthropic
from staff import INSTRUCTIONS, Puzzle, solved_examples

MAX_TURNS = 4
CLIENT = AsyncAnthropic(api_key="none")
SEARCH = {
    "name": "search",
    "description": "Look up a person's city and boss.",
    "input_schema": {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]},
}


def result_block(call_id: str, result: str) -> dict:
    return {"type": "tool_result", "tool_use_id": call_id, "content": result}


def few_shot_messages() -> list[dict]:
    messages = []
    for question, searches, answer in solved_examples():
        messages.append({"role": "user", "content": question})
        for name, result in searches.items():
            call_id = f"toolu_{len(messages)}"
            call = {"type": "tool_use", "id": call_id, "name": "search", "input": {"name": name}}
            messages.append({"role": "assistant", "content": [call]})
            messages.append({"role": "user", "content": [result_block(call_id, result)]})
        messages.append({"role": "assistant", "content": answer})
    return messages


async def solve(base_url: str, puzzle: Puzzle, temperature: float) -> bool:
    """Run the agent on a puzzle, and return whether it was right. Nothing here knows of training."""
    client = CLIENT.with_options(base_url=base_url)
    messages = [*few_shot_messages(), {"role": "user", "content": puzzle.question}]
    for _ in range(MAX_TURNS):
        reply = await client.messages.create(
            model="any",
            system=INSTRUCTIONS,
            messages=messages,
            tools=[SEARCH],
            max_tokens=32,
            extra_body={"temperature": temperature},
        )
        if reply.stop_reason != "tool_use":
            return puzzle.is_solved_by(reply.content[0].text)
        calls = [block for block in reply.content if block.type == "tool_use"]
        results = [result_block(call.id, puzzle.search(call.input["name"])) for call in calls]
        messages.append({"role": "assistant", "content": reply.content})
        messages.append({"role": "user", "content": results})
    return False


if __name__ == "__main__":
    asyncio.run(training.main(solve, *sys.argv[1:]))
