"""A generated data set of the package `reasoning-gym`, with its own scorer."""

import functools
import json
import pickle
import re
from collections.abc import Iterator
from importlib import resources
from typing import Any

from pydantic import JsonValue, PositiveInt

from sapwood.core.env import Action, Env, Step
from sapwood.core.episode import ANSWERED, Score
from sapwood.core.errors import InputError, RunError, suggest
from sapwood.core.extras import optional
from sapwood.core.task import Column, Task
from sapwood.sandbox import Sandbox, SandboxSettings

_ANSWER = re.compile(r"<answer>(.*?)</answer>", re.S)
_SCORE = re.compile(r"^score (\d\S*)\s*\Z", re.M)


class ReasoningGym(Env):
    """A data set in which only full marks are success. Partial credit goes to the channel `partial`."""

    instructions = "Solve the problem. End with your answer, as in <answer>42</answer>."
    columns = (Column("question", identifies=True),)

    def __init__(
        self,
        dataset: str,
        config: dict[str, JsonValue] | None = None,
        size: PositiveInt = 1000,
        sandbox: SandboxSettings | None = None,
    ) -> None:
        self.dataset = _dataset(dataset, json.dumps({"seed": 0, **(config or {}), "size": size}))
        default_scorer = optional("reasoning_gym.dataset", "reasoning-gym").ProceduralDataset.score_answer
        self.box: Sandbox | None = None
        # Many data sets with a scorer of their own hand the answer to `eval`.
        if type(self.dataset).score_answer is not default_scorer:
            settings = sandbox or SandboxSettings()
            self.box = Sandbox(settings.model_copy(update={"our_packages": True}))
        self.answer: str | None = None

    def tasks(self) -> Iterator[Task]:
        seen = set[str]()
        for number in range(len(self.dataset)):
            entry = self.dataset[number]
            if entry["question"] not in seen:
                seen.add(entry["question"])
                yield Task(str(number), {key: entry[key] for key in ("question", "answer", "metadata")})

    def reset(self, task: Task, seed: int) -> str:
        return task.data["question"]

    def step(self, action: Action) -> Step:
        answers = _ANSWER.findall(action.text)
        self.answer = answers[-1].strip() if answers else None
        return Step(done=True)

    def verify(self, task: Task) -> Score:
        marks = self._marks(self.answer, dict(task.data)) if self.answer else 0.0
        partial = marks if marks < 1 else 0.0
        return Score(
            float(marks >= 1), shaping={"partial": partial}, assertions={ANSWERED: bool(self.answer)}
        )

    def close(self) -> None:
        if self.box:
            self.box.close()

    def expected(self, task: Task) -> str | None:
        answer = task.data["answer"]
        return None if answer is None else str(answer)

    def reference(self, task: Task) -> list[str] | None:
        answer = self.expected(task)
        return None if answer is None else [f"<answer>{answer}</answer>"]

    def _marks(self, answer: str, entry: dict[str, Any]) -> float:
        if self.box is None or answer == entry["answer"]:  # the package's own text is safe
            return float(self.dataset.score_answer(answer, entry))
        guest = (resources.files(__package__) / "guest.py").read_text(encoding="utf-8")
        job = f"{type(self.dataset).__module__} {pickle.dumps((self.dataset, answer, entry)).hex()}"
        outcome = self.box.run(["python", "-c", guest], job)
        score = _SCORE.search(outcome.output)
        if outcome.ok and score:
            return float(score[1])
        # The guest prints that before it scores, which tells our fault from that of the answer.
        if "loaded\n" not in outcome.output:
            cause = " ".join(str(outcome).splitlines()[-2:])
            raise RunError(f"reasoning-gym's scorer does not start in the sandbox: {cause}", "verifier")
        return 0.0  # the answer has crashed the scorer, or has taken it over a limit


@functools.lru_cache(maxsize=32)
def _dataset(name: str, config: str) -> Any:
    package = optional("reasoning_gym", "reasoning-gym")
    known = package.factory.DATASETS
    if name not in known:
        raise InputError(f"env.dataset: reasoning-gym has no {name}. {suggest(name, known)[:400]}", "tasks")
    if name == "composite":
        raise InputError("env.dataset: in the place of composite, list the data sets in env.mix.", "tasks")
    try:
        return package.create_dataset(name, **json.loads(config))
    except (AssertionError, TypeError, ValueError) as error:
        _, config_class = known[name]
        fields = ", ".join(config_class.__dataclass_fields__)
        raise InputError(f"env.config does not fit {name}: {error}. It takes {fields}.", "tasks") from None
