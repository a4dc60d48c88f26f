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
    """A worker earns 1 for a true report. The supervisor earns `prize` for the right answer."""

    roles = {
        "supervisor": Role(
            "Answer the question. Reply with one line: send NAME to have a worker look a person up, "
            "or answer CITY.",
            tools=["send", "answer"],
        ),
        "worker": Role("Reply with search NAME, and then report the city and the boss.", tools=["search"]),
    }

    def __init__(self, hops: int = 2, prize: float = 1.0) -> None:
        self.directory, self.prize = Directory(hops), prize

    def tasks(self) -> Iterable[Task]:
        return self.directory.tasks()

    def examples(self) -> Sequence[Task]:
        return self.directory.examples()

    def play(self, task: Task, seed: int) -> Script:
        news, self.reports = self.directory.reset(task, seed), dict[str, float]()
        for seat in itertools.count(1):
            yield Ask("supervisor", news)
            if self.directory.answered is not None:
                return
            news = (yield (order := Ask("worker", f"Look up {self.wanted}.", seat=seat))).text
            person = self.directory.people[self.wanted]
            named = [
                word for word in re.findall(r"\w+", news) if word in (*CITIES, *NAMES) and word != self.wanted
            ]
            self.reports[order.player] = float(set(named) == {person["city"], person["boss"]})

    @tool(ends=True)
    def send(self, name: str) -> None:
        """Have a worker look a person up."""
        self.directory.search(name)  # which refuses a name that nobody has
        self.wanted = name.rstrip(".")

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
        return Score(success, own={"supervisor": self.prize * success, "worker": 0.0, **self.reports})

    def expected(self, task: Task) -> str:
        return self.directory.expected(task)

    def reference(self, task: Task) -> list[Move]:
        moves: list[Move] = []
        for person in task.data["people"][: task.data["hops"]]:
            calls = [ToolCall(name, {"name": person["name"]}) for name in ("send", "search")]
            moves += [*calls, "In {city}, with the boss {boss}.".format_map(person)]
        return [*moves, ToolCall("answer", {"city": self.expected(task)})]
