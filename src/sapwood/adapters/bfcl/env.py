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
    """A reply without a call hands the turn back to the user, whose next request follows."""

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
        """The four versions of a task differ little, so they share a split."""
        for category in self.categories:
            for entry, references in entries(category):
                data = {
                    "requests": ["\n".join(said["content"] for said in turn) for turn in entry["question"]],
                    "services": entry["involved_classes"],
                    "states": entry["initial_config"],
                    "is_long": category == "long_context",
                    "withheld": entry.get("missed_function", {}),
                    "references": references,
                }
                yield Task(entry["id"], data, split_by_hash(entry["id"].rpartition("_")[2]))

    def shown_tools(self, task: Task) -> list[str]:
        withheld = {name for names in task.data["withheld"].values() for name in names}
        return [name for one in task.data["services"] for name in tools_of(one) if name not in withheld]

    def reset(self, task: Task, seed: int) -> str:
        self.task, self.passed, self.calls = task, list[bool](), 0
        self.ours, self.theirs = (
            Services(task.data["services"], task.data["states"], is_long=task.data["is_long"])
            for _ in range(2)
        )
        return task.data["requests"][0]

    def step(self, action: Action) -> Step:
        if action.calls:
            self.calls += len(action.calls)
            return join_steps([self.ours.call(call) for call in action.calls])
        self.passed.append(self._has_met_the_request())
        self.calls = 0
        if (turn := len(self.passed)) == len(self.task.data["requests"]):
            return Step(done=True)
        if added := [
            tool for tool in self.tools if tool.name in self.task.data["withheld"].get(str(turn), ())
        ]:
            return Step(f"{json.dumps(HermesFormat(added).schemas())}\nYou now have these tools too. Go on.")
        return Step(self.task.data["requests"][turn])

    def verify(self, task: Task) -> Score:
        turns = range(len(task.data["requests"]))
        passed = {f"turn {turn + 1}": turn < len(self.passed) and self.passed[turn] for turn in turns}
        return Score(float(all(passed.values())), assertions=passed)

    def reference(self, task: Task) -> list[Move]:
        turns = task.data["references"]
        return [
            move
            for calls in turns
            for move in (*map(read_call, calls), "Done." if calls else "I cannot yet.")
        ]

    def _has_met_the_request(self) -> bool:
        """As the leaderboard has it: the reference's state, and its results among all of ours so far."""
        if not (calls := self.task.data["references"][len(self.passed)]):
            return True
        wanted = Counter(self.theirs.call(read_call(call)).observation for call in calls)
        return (
            bool(self.calls) and self.ours.has_state_of(self.theirs) and wanted <= Counter(self.ours.results)
        )
