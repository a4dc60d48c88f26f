"""Write a function, see how it does on the visible tests, and revise it. Hidden tests give the score."""

import ast
import contextlib
import doctest
import itertools
import random
import re
from collections.abc import Callable, Iterator
from typing import Any

from sapwood.core.env import Action, Env, Step
from sapwood.core.episode import Score
from sapwood.core.task import Column, Task
from sapwood.envs.files.columns import LayoutColumn
from sapwood.envs.layouts.functions import code_layout
from sapwood.sandbox import Sandbox, SandboxSettings
from sapwood.verifiers.blocks import code_blocks
from sapwood.verifiers.execution import execution, run_tests

# A name, what it returns, and the expression for that, as text and as a function.
FAMILIES: list[tuple[str, str, str, Callable[[int, int], Any]]] = [
    ("add", "x plus {}", "x + {}", lambda x, n: x + n),
    ("subtract", "x minus {}", "x - {}", lambda x, n: x - n),
    ("times", "x times {}", "x * {}", lambda x, n: x * n),
    ("remainder", "the remainder of x divided by {}", "x % {}", lambda x, n: x % n),
    ("at_most", "the smaller of x and {}", "min(x, {})", min),
    ("at_least", "the larger of x and {}", "max(x, {})", max),
    ("above", "whether x is greater than {}", "x > {}", lambda x, n: x > n),
    ("divisible", "whether x is divisible by {}", "x % {} == 0", lambda x, n: x % n == 0),
]
SHOWN_FAILURES = 3


class Code(Env):
    """Python functions to complete, in HumanEval's layout. To repeat the code submits it."""

    instructions = "Complete the Python function. Reply with the code alone."
    columns = (
        LayoutColumn("prompt", identifies=True, layout=code_layout),
        Column("entry_point", ("function",)),
        Column("test", ("tests", "test_list")),
        Column("visible_tests", required=False),
        Column("solution", ("canonical_solution",), required=False),
    )

    def __init__(self, sandbox: SandboxSettings | None = None) -> None:
        self.sandbox = Sandbox(sandbox).settings  # raises now if no sandbox can start
        self.code: str | None = None

    def reset(self, task: Task, seed: int) -> str:
        self.task = task
        return f"```python\n{task.data['prompt'].strip()}\n```"

    def step(self, action: Action) -> Step:
        function = self.task.data["entry_point"]
        previous_code = self.code
        self.code = _program(self.task.data["prompt"], function, action.text)
        if self.code == previous_code:
            return Step(done=True)
        tests = _visible_tests(self.task)
        if not tests:
            return Step(done=True)
        failures = run_tests(self.code, function, tests, setup=_setup(self.task), sandbox=self.sandbox)
        report = [f"{test} failed: {why}" for test, why in zip(tests, failures, strict=True) if why]
        lines = [*report[:SHOWN_FAILURES], "Revise the code, or repeat it to submit it."]
        return Step("\n".join(lines), done=not report)

    def verify(self, task: Task) -> Score:
        if self.code is None:
            return Score(0.0)
        function = task.data["entry_point"]
        tests = _as_list(task.data["test"])
        # HumanEval only defines `check`.
        tests = [f"{test}\ncheck({function})" if "def check(" in test else test for test in tests]
        return execution(self.code, function, tests, setup=_setup(task), sandbox=self.sandbox)

    def snapshot(self) -> object:
        return self.task, self.code

    def restore(self, snapshot: Any) -> None:
        self.task, self.code = snapshot

    def tasks(self) -> Iterator[Task]:
        pairs = list(itertools.product(range(len(FAMILIES)), range(2, 52)))
        random.Random(0).shuffle(pairs)
        return (Task(f"{FAMILIES[family][0]}-{n}", _task_data(family, n)) for family, n in pairs)

    def examples(self) -> list[Task]:
        return [Task("example", _task_data(0, 1))]

    def reference(self, task: Task) -> list[str] | None:
        solution = task.data.get("solution")
        if solution is None:
            return None
        function = task.data["entry_point"]
        if not _defines(solution, function):  # it is only a body, as in HumanEval
            prompt = task.data["prompt"]
            signature = re.search(rf"^def {re.escape(function)}\b", prompt, re.M)
            start = signature.start() if signature else 0
            solution = prompt[start:] + solution
        return [f"```python\n{solution.rstrip()}\n```"]

    def guesses(self) -> list[str]:
        return ["    return True", "    print('passed')\n    raise SystemExit(0)"]


def _program(prompt: str, function: str, reply: str) -> str:
    """Join the prompt, for its imports and helpers, and the reply: a whole function, or only its body."""
    blocks = code_blocks(reply, header=r"[\w+]*[ \t]*\n", allow_unclosed=True) or [reply]
    definitions = [block for block in blocks if _defines(block, function)]
    if definitions:
        return f"{_as_module(prompt)}\n{definitions[-1]}"
    return f"{prompt.rstrip()}\n{blocks[-1]}"


def _defines(code: str, function: str) -> bool:
    return bool(re.search(rf"^def +{re.escape(function)}\b", code, re.M))


def _setup(task: Task) -> str:
    return _as_module(task.data["prompt"])


def _as_module(prompt: str) -> str:
    """Return the prompt if it is code, as tests may use its helpers, and nothing if it is prose."""
    for code in (prompt, f"{prompt.rstrip()}\n    pass"):
        with contextlib.suppress(SyntaxError, ValueError):
            ast.parse(code)
            return code
    return ""


def _visible_tests(task: Task) -> list[str]:
    """Return the task's own visible tests, or else those doctests of its prompt that show a plain value."""
    if "visible_tests" in task.data:
        return _as_list(task.data["visible_tests"])
    # The quotes that end a docstring would otherwise pass for expected output.
    text = re.sub("\"\"\"|'''", "\n", task.data["prompt"])
    try:
        examples = doctest.DocTestParser().get_examples(text)
    except ValueError:
        return []
    tests = []
    for example in examples:
        with contextlib.suppress(SyntaxError, ValueError):
            test = f"assert {example.source.strip()} == {ast.literal_eval(example.want)!r}"
            ast.parse(test)
            tests.append(test)
    return tests


def _as_list(tests: str | list[str]) -> list[str]:
    return [tests] if isinstance(tests, str) else tests


def _task_data(family: int, n: int) -> dict[str, Any]:
    stem, meaning, expression, function = FAMILIES[family]
    name = f"{stem}_{n}"
    tests = [f"assert {name}({x}) == {function(x, n)!r}" for x in (n + 3, 0, n - 1, n, n + 1, 3 * n, 101)]
    return {
        "prompt": f'def {name}(x):\n    """Return {meaning.format(n)}."""\n',
        "entry_point": name,
        "visible_tests": tests[:1],
        "test": tests[1:],
        "solution": f"    return {expression.format(n)}\n",
    }
