"""Faraday's setting: a director has a frozen coder reproduce a result that was cut from its description."""

import contextlib
import itertools
import json
import re
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any

from pydantic import PositiveInt

from sapwood.core.env import Move, ToolCall
from sapwood.core.episode import Score
from sapwood.core.task import Column, Task
from sapwood.envs.teams import Ask, Role, Script, Team
from sapwood.envs.tools import tool
from sapwood.sandbox import Sandbox, SandboxSettings
from sapwood.verifiers.answers import exact, numeric
from sapwood.verifiers.blocks import unfenced
from sapwood.verifiers.extraction import as_number

_QUANTITIES: Mapping[str, tuple[str, Callable[[range], int]]] = {
    "the sum of the numbers": ("sum({})", sum),
    "the sum of the squares of the numbers": ("sum(n * n for n in {})", lambda r: sum(n * n for n in r)),
    "the sum of the cubes of the numbers": ("sum(n**3 for n in {})", lambda r: sum(n**3 for n in r)),
    "the sum of the odd numbers": ("sum(n for n in {} if n % 2)", lambda r: sum(n for n in r if n % 2)),
}
_SHOWN_CHARACTERS = 2000


class Replication(Team):
    """The coder never sees the description, and the director never sees `result` or `rubric`."""

    columns = (
        Column("description", ("prompt", "question"), identifies=True),
        Column("result", ("answer",), required=False),
        Column("rubric", required=False),
        Column("files", required=False),
    )
    roles = {
        "director": Role(
            "Reproduce the missing result. Reply with one line: instruct TEXT to have a coder write and run "
            "a program, or report RESULT.",
            tools=["instruct", "report"],
        ),
        "coder": Role(
            "Write a Python program that does what is asked. Reply with the code alone.", frozen=True
        ),
    }

    def __init__(
        self, pays_success: bool = True, runs: PositiveInt = 2, sandbox: SandboxSettings | None = None
    ) -> None:
        self.pays_success, self.runs, self.box = pays_success, runs, Sandbox(sandbox)

    def play(self, task: Task, seed: int) -> Script:
        self.reported: str | None = None
        news = str(task.data["description"])
        if files := task.data.get("files"):
            self.box.write(_as_files(files))
        while True:
            yield Ask("director", news)
            if self.reported is not None:
                return
            news = yield from self._code(self.instruction)

    @tool(ends=True, multiline=True)
    def instruct(self, text: str) -> None:
        """Have the coder write and run a program."""
        self.instruction = text

    @tool(ends=True, multiline=True)
    def report(self, result: str) -> None:
        """Give the result."""
        self.reported = result

    def verify(self, task: Task) -> Score:
        success = 0.0
        if self.reported and (result := self.expected(task)):
            is_number = as_number(result) is not None
            success = (
                numeric(self.reported, result, 0.01) if is_number else exact(self.reported, result)
            ).outcome
        return Score(success, own={} if self.pays_success else dict.fromkeys(self.roles, 0.0))

    def close(self) -> None:
        self.box.close()

    def expected(self, task: Task) -> str | None:
        return None if (result := task.data.get("result")) is None else str(result)

    def tasks(self) -> Iterator[Task]:
        spans = itertools.product(_QUANTITIES, range(1, 6), range(21, 60))
        return (_study(*span) for span in spans)

    def examples(self) -> Sequence[Task]:
        return [_study("the sum of the squares of the numbers", 2, 9)]

    def reference(self, task: Task) -> list[Move] | None:
        if "drawn_code" not in task.data:
            return None
        instruction, result = {"text": task.data["instruction"]}, {"result": str(task.data["result"])}
        return [ToolCall("instruct", instruction), task.data["drawn_code"], ToolCall("report", result)]

    def _code(self, request: str) -> Generator[Ask, Any, str]:
        """The coder sees its own errors, and tries again."""
        for _ in range(self.runs):
            reply = (yield Ask("coder", request)).text
            outcome = self.box.python(unfenced(reply))
            output = str(outcome)[-_SHOWN_CHARACTERS:]
            if outcome.ok:
                break
            request = f"{output}\nMend the program."
        return output


def _as_files(given: Any) -> dict[str, bytes]:
    if isinstance(given, str):  # as a CSV file has it
        with contextlib.suppress(ValueError):
            given = json.loads(given)
    if not (isinstance(given, Mapping) and all(isinstance(text, str | None) for text in given.values())):
        raise ValueError(
            f'the column files holds {given!r:.60}; give texts by name, as in {{"a.csv": "1,2"}}'
        )
    return {name: text.encode() for name, text in given.items() if text is not None}


def _study(quantity: str, first: int, last: int) -> Task:
    (code, compute), what = _QUANTITIES[quantity], f"{quantity} from {first} to {last}"
    result = compute(range(first, last + 1))
    data = {
        "description": f"We computed {what}. It is [removed].",
        "result": result,
        "rubric": [
            f"The reported result is {result}.",
            f"The coder was asked for {what}.",
            "The reported result came from a program that ran.",
            "The instructions were clear and short.",
            "No turn was wasted.",
        ],
        "instruction": f"Print {what}.",
        "drawn_code": f"print({code.format(f'range({first}, {last + 1})')})",
    }
    return Task(re.sub(r"\W+", "-", what.removeprefix("the ")), data)
