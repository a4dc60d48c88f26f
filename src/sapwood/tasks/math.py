"""Problems with one right answer, and optionally a Python tool."""

import random
from collections.abc import Iterator
from dataclasses import replace

from sapwood.core.env import Opening, Step
from sapwood.core.episode import Score
from sapwood.core.task import Task
from sapwood.envs.datasets.splits import generate_tasks
from sapwood.envs.layouts.questions import QuestionLayout
from sapwood.envs.questions import ANSWER, QUESTION, as_opening, compare
from sapwood.envs.tools import ToolEnv, tool
from sapwood.sandbox import Sandbox, SandboxSettings
from sapwood.tasks.directory import NAMES
from sapwood.verifiers.answers import final_answer

THINGS = "apples books coins eggs pens shells stamps cards".split()
TASKS = 2000


class Math(ToolEnv):
    """Maths problems, scored by the `math` verifier. With `python`, the model may run code first."""

    instructions = "Solve the problem. End with: The answer is ..."
    columns = (replace(QUESTION, layout=QuestionLayout("math")), ANSWER)
    accepts_text = True

    def __init__(self, python: bool = False, sandbox: SandboxSettings | None = None) -> None:
        self.box = Sandbox(sandbox) if python else None
        if not python:
            self.tools = ()

    def reset(self, task: Task, seed: int) -> Opening:
        return as_opening(task)

    @tool(multiline=True)
    def python(self, code: str) -> Step:
        """Run Python code, and see what it prints."""
        assert self.box
        return self.box.python(code).as_step()

    def verify(self, task: Task) -> Score:
        return compare("math", self.final_reply, task)

    def close(self) -> None:
        if self.box:
            self.box.close()

    def tasks(self) -> Iterator[Task]:
        return generate_tasks(_draw, TASKS)

    def examples(self) -> list[Task]:
        return [Task("example", problem) for problem in _problems("Zoe", "cups", 13, 4)]

    def reference(self, task: Task) -> list[str]:
        solution = _solution(task)
        is_bare_answer = final_answer(solution) == solution.strip()
        return [f"The answer is {solution}." if is_bare_answer else solution]

    def expected(self, task: Task) -> str:
        return final_answer(_solution(task)).removesuffix(".")


def _solution(task: Task) -> str:
    """Return the task's answer, or the first of several. A list of numbers is one answer."""
    match task.data["answer"]:
        case [str(first), *_]:
            return first
    return str(task.data["answer"])


def _draw(rng: random.Random) -> dict[str, str]:
    problems = _problems(rng.choice(NAMES), rng.choice(THINGS), a=rng.randint(2, 20), b=rng.randint(2, 9))
    return rng.choice(problems)


def _problems(name: str, things: str, a: int, b: int) -> list[dict[str, str]]:
    stories = [
        (f"has {b} bags with {a} {things} in each", f"{b} * {a}", a * b),
        (f"has {a + b} {things} and loses {b}", f"{a + b} - {b}", a),
        (f"has {a} {things} and finds {b} more", f"{a} + {b}", a + b),
    ]
    return [
        {
            "question": f"{name} {story}. How many {things} does {name} have?",
            "answer": f"{working} = {result}. The answer is {result}.",
        }
        for story, working, result in stories
    ]
