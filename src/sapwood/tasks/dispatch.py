"""A supervisor answers a question about the directory, which only its workers can search."""

import itertools
import re
from collections.abc import Iterable, Sequence

from sapwood.core.env import Move, ToolCall
from sapwood.core.episode import Score
from sapwood.core.task import Task
from sapwood.envs.teams import Ask, Role, Script, Team
from sapwood.envs.tools import tool
from sapwood.tasks.directory import CITIES, NAMES, Directory


class Dispatch(Team):
    """A supervisor who earns `prize` for the right answer, and workers who earn 1 for a true report."""

    roles = {
        "supervisor": Role(
            "Answer the question. Reply with one line: send NAME to have a worker look a person up, "
            "or answer CITY.",
            tools=["send", "answer"],
        ),
        "worker": Role("Reply with search NAME, and then report the city and the boss.", tools=["search"]),
    }

    def __init__(self, hops: int = 2, prize: float = 1.0) -> None:
        self.directory = Directory(hops)
        self.prize = prize

    def tasks(self) -> Iterable[Task]:
        return self.directory.tasks()

    def examples(self) -> Sequence[Task]:
        return self.directory.examples()

    def play(self, task: Task, seed: int) -> Script:
        self.worker_rewards: dict[str, float] = {}
        observation = self.directory.reset(task, seed)
        for seat in itertools.count(1):
            yield Ask("supervisor", observation)
            if self.directory.answered is not None:
                return
            # Each look-up goes to a new worker, whose report is all that the supervisor sees.
            ask = Ask("worker", f"Look up {self.requested_name}.", seat=seat)
            report = yield ask
            self.worker_rewards[ask.player] = float(self._is_true(report.text))
            observation = report.text

    @tool(ends=True)
    def send(self, name: str) -> None:
        """Have a worker look a person up."""
        self.directory.search(name)  # this refuses a name that nobody has
        self.requested_name = name.rstrip(".")

    @tool
    def search(self, name: str) -> str:
        """Look up a person's city and boss."""
        return self.directory.search(name)

    @tool(ends=True)
    def answer(self, city: str) -> None:
        """Give the final answer."""
        self.directory.answer(city)

    def verify(self, task: Task) -> Score:
        success = self.directory.verify(task)
        return Score(success, own={"supervisor": self.prize * success, "worker": 0.0, **self.worker_rewards})

    def expected(self, task: Task) -> str:
        return self.directory.expected(task)

    def reference(self, task: Task) -> list[Move]:
        moves: list[Move] = []
        for person in task.data["people"][: task.data["hops"]]:
            calls = [ToolCall(name, {"name": person["name"]}) for name in ("send", "search")]
            moves += [*calls, "In {city}, with the boss {boss}.".format_map(person)]
        return [*moves, ToolCall("answer", {"city": self.expected(task)})]

    def _is_true(self, report: str) -> bool:
        """Return whether a report names the person's city and boss, and no other city or person."""
        person = self.directory.people[self.requested_name]
        named = set(re.findall(r"\w+", report)) & {*CITIES, *NAMES}
        return named - {self.requested_name} == {person["city"], person["boss"]}
