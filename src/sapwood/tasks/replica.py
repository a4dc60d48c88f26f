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

# For each description, the code that computes it from a range, as text and as a function.
_QUANTITIES: Mapping[str, tuple[str, Callable[[range], int]]] = {
    "the sum of the numbers": ("sum({})", sum),
    "the sum of the squares of the numbers": ("sum(n * n for n in {})", lambda r: sum(n * n for n in r)),
    "the sum of the cubes of the numbers": ("sum(n**3 for n in {})", lambda r: sum(n**3 for n in r)),
    "the sum of the odd numbers": ("sum(n for n in {} if n % 2)", lambda r: sum(n for n in r if n % 2)),
}
_SHOWN_CHARACTERS = 2000
_TOLERANCE = 0.01  # relative, for a result that is a number


class Replication(Team):
    """A director instructs a frozen coder, and reports the result that a description leaves out.

    The coder never sees the description, and the director never sees `result` or `rubric`.
    """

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
        self.pays_success = pays_success
        self.runs = runs
        self.box = Sandbox(sandbox)

    def play(self, task: Task, seed: int) -> Script:
        self.reported: str | None = None
        observation = str(task.data["description"])
        files = task.data.get("files")
        if files:
            self.box.write(_as_files(files))
        while True:
            yield Ask("director", observation)
            if self.reported is not None:
                return
            observation = yield from self._run_coder(self.instruction)

    @tool(ends=True, multiline=True)
    def instruct(self, text: str) -> None:
        """Have the coder write and run a program."""
        self.instruction = text

    @tool(ends=True, multiline=True)
    def report(self, result: str) -> None:
        """Give the result."""
        self.reported = result

    def verify(self, task: Task) -> Score:
        expected = self.expected(task)
        if not (self.reported and expected):
            success = 0.0
        elif as_number(expected) is not None:
            success = numeric(self.reported, expected, _TOLERANCE).outcome
        else:
            success = exact(self.reported, expected).outcome
        # An own reward takes the place of success in training, so success is then only measured.
        own = {} if self.pays_success else dict.fromkeys(self.roles, 0.0)
        return Score(success, own=own)

    def close(self) -> None:
        self.box.close()

    def expected(self, task: Task) -> str | None:
        result = task.data.get("result")
        return None if result is None else str(result)

    def tasks(self) -> Iterator[Task]:
        spans = itertools.product(_QUANTITIES, range(1, 6), range(21, 60))
        return (_generated_task(*span) for span in spans)

    def examples(self) -> Sequence[Task]:
        return [_generated_task("the sum of the squares of the numbers", 2, 9)]

    def reference(self, task: Task) -> list[Move] | None:
        if "drawn_code" not in task.data:
            return None
        return [
            ToolCall("instruct", {"text": task.data["instruction"]}),
            task.data["drawn_code"],
            ToolCall("report", {"result": str(task.data["result"])}),
        ]

    def _run_coder(self, request: str) -> Generator[Ask, Any, str]:
        """Return the output of the coder's last program. The coder sees its own errors, and tries again."""
        for _ in range(self.runs):
            reply = yield Ask("coder", request)
            outcome = self.box.python(unfenced(reply.text))
            output = str(outcome)[-_SHOWN_CHARACTERS:]
            if outcome.ok:
                break
            request = f"{output}\nMend the program."
        return output


def _as_files(files: Any) -> dict[str, bytes]:
    if isinstance(files, str):  # as a CSV file has it
        with contextlib.suppress(ValueError):
            files = json.loads(files)
    if not (isinstance(files, Mapping) and all(isinstance(text, str | None) for text in files.values())):
        raise ValueError(
            f'the column files holds {files!r:.60}; give texts by name, as in {{"a.csv": "1,2"}}'
        )
    return {name: text.encode() for name, text in files.items() if text is not None}


def _generated_task(quantity: str, first: int, last: int) -> Task:
    code, compute = _QUANTITIES[quantity]
    what = f"{quantity} from {first} to {last}"
    expression = code.format(f"range({first}, {last + 1})")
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
        "drawn_code": f"print({expression})",
    }
    return Task(re.sub(r"\W+", "-", what.removeprefix("the ")), data)
