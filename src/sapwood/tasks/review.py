"""A solver looks an answer up in the directory, and a verifier accepts it or sends it back."""

from collections.abc import Iterable, Sequence

from pydantic import PositiveInt

from sapwood.core.env import Move
from sapwood.core.task import Task
from sapwood.envs.teams import Ask, Role, Script, Team
from sapwood.envs.tools import tool
from sapwood.tasks.directory import Directory

VERDICTS = ("accept", "reject")


class Review(Team):
    """A solver and a verifier, both paid for the last answer. Only records and answer reach the verifier."""

    roles = {
        "solver": Role(Directory.instructions, tools=["search", "answer"]),
        "verifier": Role("Check the answer against the records. Reply with accept or reject."),
    }

    def __init__(self, hops: int = 2, tries: PositiveInt = 2) -> None:
        self.directory = Directory(hops)
        self.tries = tries

    def tasks(self) -> Iterable[Task]:
        return self.directory.tasks()

    def examples(self) -> Sequence[Task]:
        return self.directory.examples()

    def play(self, task: Task, seed: int) -> Script:
        question = self.directory.reset(task, seed)
        self.records: list[str] = []
        yield Ask("solver", question)
        for attempt in range(1, self.tries):
            lines = [*dict.fromkeys(self.records), question, f"Answer: {self.directory.answered}"]
            verdict = yield Ask("verifier", "\n".join(lines), options=VERDICTS, seat=attempt)
            if verdict.text == "accept":
                return
            yield Ask("solver", f"That was rejected. {question}")

    @tool
    def search(self, name: str) -> str:
        """Look up a person's city and boss."""
        record = self.directory.search(name)
        self.records.append(record)
        return record

    @tool(ends=True)
    def answer(self, city: str) -> None:
        """Give the answer."""
        self.directory.answer(city)

    def verify(self, task: Task) -> float:
        return 0.0 if self.unanswered else self.directory.verify(task)

    def expected(self, task: Task) -> str:
        return self.directory.expected(task)

    def reference(self, task: Task) -> list[Move]:
        return [*self.directory.reference(task), "accept"]
