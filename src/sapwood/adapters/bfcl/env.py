"""The multi-turn tasks of the Berkeley Function Calling Leaderboard."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Annotated, Literal, get_args

from pydantic import Field

from sapwood.adapters.bfcl.package import SERVICES, entries, read_call, tools_of
from sapwood.adapters.bfcl.services import Services
from sapwood.chat.calls import HermesFormat
from sapwood.core.env import Action, Env, Move, Step
from sapwood.core.episode import Score
from sapwood.core.extras import require
from sapwood.core.task import Column, Task
from sapwood.envs.datasets.splits import split_by_hash
from sapwood.envs.tools import join_steps

Category = Literal["base", "miss_func", "miss_param", "long_context"]


class Bfcl(Env):
    """A user's requests for tool calls. A reply without a call ends one request, and brings the next."""

    instructions = (
        "Use the tools to do what the user asks. When a request is done, or if it lacks a detail or a tool "
        "that you need, say so without a call."
    )
    columns = (Column("requests", identifies=True),)
    accepts_text = True

    def __init__(
        self, categories: Annotated[Sequence[Category], Field(min_length=1)] = get_args(Category)
    ) -> None:
        require("bfcl_eval", "bfcl")
        self.categories = dict.fromkeys(categories)
        self.tools = [tool for service in SERVICES for tool in tools_of(service).values()]

    def tasks(self) -> Iterator[Task]:
        for category in self.categories:
            for entry, references in entries(category):
                data = {
                    "requests": [
                        "\n".join(message["content"] for message in turn) for turn in entry["question"]
                    ],
                    "services": entry["involved_classes"],
                    "states": entry["initial_config"],
                    "is_long": category == "long_context",
                    "withheld": entry.get("missed_function", {}),
                    "references": references,
                }
                # A task's versions in the four categories differ little, so they share a split by number.
                _, _, number = entry["id"].rpartition("_")
                yield Task(entry["id"], data, split_by_hash(number))

    def shown_tools(self, task: Task) -> list[str]:
        withheld = {name for names in task.data["withheld"].values() for name in names}
        names = [name for service in task.data["services"] for name in tools_of(service)]
        return [name for name in names if name not in withheld]

    def reset(self, task: Task, seed: int) -> str:
        self.task = task
        self.passed: list[bool] = []  # for each finished turn of the user's
        self.has_called = False  # in the present turn
        # The model and the reference calls each work on their own copy.
        self.services = _services_of(task)
        self.reference_services = _services_of(task)
        return task.data["requests"][0]

    def step(self, action: Action) -> Step:
        if action.calls:
            self.has_called = True
            return join_steps([self.services.call(call) for call in action.calls])
        self.passed.append(self._has_met_the_request())
        self.has_called = False
        turn = len(self.passed)
        if turn == len(self.task.data["requests"]):
            return Step(done=True)
        released = self.task.data["withheld"].get(str(turn), ())
        new_tools = [tool for tool in self.tools if tool.name in released]
        if new_tools:
            schemas = json.dumps(HermesFormat(new_tools).schemas())
            return Step(f"{schemas}\nYou now have these tools too. Go on.")
        return Step(self.task.data["requests"][turn])

    def verify(self, task: Task) -> Score:
        turns = range(len(task.data["requests"]))
        passed = {f"turn {turn + 1}": turn < len(self.passed) and self.passed[turn] for turn in turns}
        return Score(float(all(passed.values())), assertions=passed)

    def reference(self, task: Task) -> list[Move]:
        moves: list[Move] = []
        for calls in task.data["references"]:
            moves += map(read_call, calls)
            moves.append("Done." if calls else "I cannot yet.")
        return moves

    def _has_met_the_request(self) -> bool:
        """Apply the leaderboard's rule: the reference's state, and its results among the model's so far."""
        calls = self.task.data["references"][len(self.passed)]
        if not calls:
            return True
        expected = Counter(self.reference_services.call(read_call(call)).observation for call in calls)
        return (
            self.has_called
            and self.services.has_state_of(self.reference_services)
            and expected <= Counter(self.services.results)
        )


def _services_of(task: Task) -> Services:
    return Services(task.data["services"], task.data["states"], is_long=task.data["is_long"])
