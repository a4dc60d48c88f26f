"""Whether an episode with tools round-trips through a family's real chat template.

The template is the only judge. It writes each reply from fields, a scripted sampler plays that text to the
harness, and each context must then be what the template makes of the fields so far.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from benchmarks.models.templates import FAMILIES, Family, tokenizer_for
from sapwood import Action, Env, Episode, SapwoodError, Step, Task, Tool, ToolCall
from sapwood.config.loader import load_recipe
from sapwood.core.sampling import Request, Sample
from sapwood.harness.harness import Harness
from sapwood.rollout.harnesses import local_harness
from sapwood.rollout.runner import Runner
from sapwood.rollout.task_order import TaskDataset, evaluation_requests
from sapwood.runtime.lifecycle import open_run

QUESTION = "Book a room where it is warmer, in Oslo or in Porto."
ANSWER = "You have a room in Porto."
FOLLOW_UP = "Thank you."
FAREWELL = "Enjoy the trip."
WEATHER = [ToolCall("weather", {"city": city}) for city in ("Oslo", "Porto")]
BOOKING = ToolCall(
    "book",
    {
        "breakfast": True,
        "guests": [{"age": 7, "name": "Zoë"}],
        "nights": 2,
        "note": 'A "quiet" room,\nif there\'s one: {no lift}',
        "room": "007",
    },
)
_LIMIT = 100_000  # tokens, which here are bytes


class Trip(Env):
    """Its results spell out the calls as they were read, so a wrong reading shows in the next context."""

    instructions = "Plan the trip."
    accepts_text = True
    tools = (
        Tool("weather", "Tells the weather in a city.", {"city": "The city."}),
        Tool(
            "book",
            "Books a room.",
            {
                "breakfast": {"type": "boolean", "description": "With breakfast."},
                "guests": {"type": "array", "items": {"type": "object"}, "description": "Who stays."},
                "nights": {"type": "integer", "description": "How long."},
                "note": "A note for the hotel.",
                "room": "The room's number.",
            },
        ),
    )

    def tasks(self) -> list[Task]:
        return [Task("trip", {})]

    def reset(self, task: Task, seed: int) -> str:
        self.answers: list[str] = []
        return QUESTION

    def step(self, action: Action) -> Step:
        if action.calls:
            return Step([result_of(call) for call in action.calls])
        self.answers.append(action.text.strip())
        return Step(FOLLOW_UP, done=len(self.answers) == 2)

    def verify(self, task: Task) -> float:
        return float(self.answers == [ANSWER, FAREWELL])


class ScriptedSampler:
    """Gives the replies in order. Like a model, it stops at any stop token, and at no other."""

    def __init__(self, replies: Sequence[Sequence[int]]) -> None:
        self._replies = replies
        self.contexts: list[list[int]] = []

    async def sample(self, request: Request) -> Sample:
        reply = self._replies[min(len(self.contexts), len(self._replies) - 1)][: request.max_tokens]
        self.contexts.append(list(request.context))
        stops = [index for index, token in enumerate(reply) if token in request.stop_ids]
        ids = tuple(reply[: stops[0] + 1] if stops else reply)
        return Sample(ids, (-0.5,) * len(ids), "stop" if stops else "length", 0)


@dataclass(frozen=True)
class ExpectedTurn:
    context: list[int]
    reply: list[int]


def round_trips(family: str) -> bool:
    """Whether two turns of calls, an answer, and one more exchange are all as the template has them."""
    return not faults(FAMILIES[family])


def faults(family: Family, **settings: Any) -> list[str]:
    """What went wrong in the episode, with these settings of the harness."""
    try:
        _, harness = play(family, ScriptedSampler([[0]]), **settings)  # for its prompt
        expected = list(expected_turns(family, harness))
        sampler = ScriptedSampler([turn.reply for turn in expected])
        episode, _ = play(family, sampler, **settings)
    except SapwoodError as error:
        return [str(error)]
    rows = episode.rows()
    trained = [row.ids[position] for row in rows for position in row.sampled]
    trained_after = {tuple(row.ids[:position]) for row in rows for position in row.sampled}
    sampled = [token for turn in expected for token in turn.reply]
    first_prompt = tokenizer_for(family).decode(expected[0].context)
    checks = {
        "the tools are not shown": all(tool.description in first_prompt for tool in Trip.tools),
        "a context is not the template's": sampler.contexts == [turn.context for turn in expected],
        "an answer is not read as it was written": episode.solved,
        "other tokens are trained than were sampled": trained == sampled,
        "a reply is trained in another context": {tuple(turn.context) for turn in expected} <= trained_after,
    }
    return [fault for fault, holds in checks.items() if not holds]


def play(family: Family, sampler: ScriptedSampler, **settings: Any) -> tuple[Episode, Harness]:
    """One episode of `Trip`, played as a run plays it."""
    defaults = {"examples": False, "max_turn_tokens": _LIMIT, "template_options": dict(family.options)}
    recipe = load_recipe(
        {
            "model": {"name": "tiny"},
            "env": {"name": f"{__name__}:Trip"},
            "harness": defaults | settings,
            "rollout": {"isolation": "thread"},
        }
    )
    with open_run(recipe) as run:
        (env,) = run.envs
        harness = local_harness(env, recipe.harness, tokenizer_for(family), sampler, _LIMIT)
        runner = Runner({"": harness}, {"": env.pool}, recipe.rollout)
        requests = evaluation_requests([TaskDataset(env.tasks.tasks)], seed=0)
        (episode,) = run.wait(runner.play_evaluation(requests, 1.0))
    return episode, harness


def expected_turns(family: Family, harness: Harness) -> Iterator[ExpectedTurn]:
    """Each context and reply, from the template alone. The harness gives only the tools."""
    tokenizer = tokenizer_for(family)
    options = {"tools": harness.prompt.schemas or None, "tokenize": False, **family.options}
    system = harness.token_client.template.with_tools_listed(Trip.instructions)
    messages = [{"role": "system", "content": system}, {"role": "user", "content": QUESTION}]
    opening = list(messages)
    for reply, observation in _exchanges(family):
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, **options)
        # gpt-oss's answer rewrites the turns before it, so it is cut from a conversation without them.
        for past in (messages, opening):
            before = tokenizer.apply_chat_template(past, add_generation_prompt=True, **options)
            _, found, text = tokenizer.apply_chat_template([*past, reply], **options).partition(before)
            if found:
                break
        for end in (family.eos, family.end_of_answer, family.end_of_calls):
            text, _, _ = text.partition(end)
        text += family.end_of_calls if "tool_calls" in reply else family.end_of_answer
        yield ExpectedTurn(tokenizer.encode(prompt), tokenizer.encode(text))
        messages += [reply, *observation]


def result_of(call: ToolCall) -> str:
    return f"{call.name} got {json.dumps(dict(call.arguments), sort_keys=True)}"


def _exchanges(family: Family) -> Iterator[tuple[dict[str, Any], list[dict[str, Any]]]]:
    """Each reply as fields, with the messages that answer it."""
    moves = [WEATHER if family.is_parallel else WEATHER[:1], [BOOKING], ANSWER, FAREWELL]
    for number, move in enumerate(moves, 1):
        reply: dict[str, Any] = {"role": "assistant", "content": move if isinstance(move, str) else ""}
        if family.reasons:
            reply |= dict.fromkeys(("reasoning_content", "thinking"), f"This is step {number}.\nGo on.")
        if isinstance(move, str):
            yield reply, [{"role": "user", "content": FOLLOW_UP}]
            continue
        reply["tool_calls"] = []
        results = []
        for index, call in enumerate(move):
            call_id = f"call{index:05d}"
            arguments = dict(call.arguments)
            encoded = json.dumps(arguments, ensure_ascii=False) if family.arguments_as_json else arguments
            function = {"name": call.name, "arguments": encoded}
            reply["tool_calls"].append({"id": call_id, "type": "function", "function": function})
            results.append({"role": "tool", "tool_call_id": call_id, "content": result_of(call)})
        yield reply, results
