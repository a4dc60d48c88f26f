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
    """Only full marks are success. The scorer's partial credit is the channel `partial`."""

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
        plain = optional("reasoning_gym.dataset", "reasoning-gym").ProceduralDataset.score_answer
        # Many scorers of their own hand the answer to `eval`.
        settings = (sandbox or SandboxSettings()).model_copy(update={"our_packages": True})
        self.box = None if type(self.dataset).score_answer is plain else Sandbox(settings)
        self.answer: str | None = None

    def tasks(self) -> Iterator[Task]:
        seen = set[str]()
        for number in range(len(self.dataset)):
            if (entry := self.dataset[number])["question"] not in seen:
                seen.add(entry["question"])
                yield Task(str(number), {key: entry[key] for key in ("question", "answer", "metadata")})

    def reset(self, task: Task, seed: int) -> str:
        return task.data["question"]

    def step(self, action: Action) -> Step:
        self.answer = next((found.strip() for found in reversed(_ANSWER.findall(action.text))), None)
        return Step(done=True)

    def verify(self, task: Task) -> Score:
        marks = self._marks(self.answer, dict(task.data)) if self.answer else 0.0
        return Score(float(marks >= 1), {"partial": marks * (marks < 1)}, {ANSWERED: bool(self.answer)})

    def close(self) -> None:
        if self.box:
            self.box.close()

    def expected(self, task: Task) -> str | None:
        return None if (answer := task.data["answer"]) is None else str(answer)

    def reference(self, task: Task) -> list[str] | None:
        return None if (answer := self.expected(task)) is None else [f"<answer>{answer}</answer>"]

    def _marks(self, answer: str, entry: dict[str, Any]) -> float:
        if self.box is None or answer == entry["answer"]:  # the package's own text is safe
            return float(self.dataset.score_answer(answer, entry))
        guest = (resources.files(__package__) / "guest.py").read_text(encoding="utf-8")
        job = f"{type(self.dataset).__module__} {pickle.dumps((self.dataset, answer, entry)).hex()}"
        outcome = self.box.run(["python", "-c", guest], job)
        if outcome.ok and (score := _SCORE.search(outcome.output)):
            return float(score[1])
        if "loaded\n" not in outcome.output:
            cause = " ".join(str(outcome).splitlines()[-2:])
            raise RunError(f"reasoning-gym's scorer does not start in the sandbox: {cause}", "verifier")
        return 0.0  # the answer broke it, or kept it too long


@functools.lru_cache(maxsize=32)
def _dataset(name: str, config: str) -> Any:
    package = optional("reasoning_gym", "reasoning-gym")
    if name not in (known := package.factory.DATASETS):
        raise InputError(f"env.dataset: reasoning-gym has no {name}. {suggest(name, known)[:400]}", "tasks")
    if name == "composite":
        raise InputError("env.dataset: in the place of composite, list the data sets in env.mix.", "tasks")
    try:
        return package.create_dataset(name, **json.loads(config))
    except (AssertionError, TypeError, ValueError) as error:
        fields = ", ".join(known[name][1].__dataclass_fields__)
        raise InputError(f"env.config does not fit {name}: {error}. It takes {fields}.", "tasks") from None
