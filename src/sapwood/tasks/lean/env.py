"""Prove a theorem in Lean 4, a tactic at a time."""

import json
import random
import re
import textwrap
from collections.abc import Iterator
from typing import Any

from sapwood.core.env import Action, Env, Step
from sapwood.core.errors import InputError
from sapwood.core.task import Column, Task
from sapwood.envs.datasets.splits import generate_tasks
from sapwood.sandbox import SandboxSettings
from sapwood.tasks.lean import theorems
from sapwood.tasks.lean.checker import ProofState, Theorem, shared_checker
from sapwood.verifiers.blocks import code_blocks

MAX_TACTIC_CHARACTERS = 20_000
MIN_MEMORY_MB = 2048
TASKS = 600
# Lean uses about 600 MB. It maps 3 GB more, which the kernel counts against twice this limit.
_LIMITS = SandboxSettings(memory_mb=4096, output_kb=16_384)
_NAME = re.compile(
    r"^[ \t]*(?:@\[.*?\]\s*)?(?:private |protected )?"
    r"(?:(?:theorem|lemma)\s+(?:«.*?»|[\w'!?]|\.(?!\{))+|example\b)",
    re.M,
)
_NO_PROOF = re.compile(r"\s*(:=\s*(by\s*)?(sorry\s*)?)?\Z")
_NEXT_TACTIC = re.compile(r"\n(?=[^\s|_<])")
_HYPOTHESES = re.compile(r"^([\w' ]+) :", re.M)
_UNINFORMATIVE_LINE = re.compile(r"case .*|[\w' ]+ : Prop")


def _parse_list(value: Any) -> Any:
    """Read a list from a table's cell, which holds it as JSON."""
    return json.loads(value) if isinstance(value, str) and value.lstrip().startswith('["') else value


class Lean(Env):
    """Theorems to prove. Each turn is one tactic, and shows the next goal or Lean's error."""

    instructions = "Prove the goal in Lean 4. Reply with one tactic."
    columns = (
        Column("statement", ("formal_statement", "theorem"), identifies=True),
        Column("header", required=False),
        Column("proof", ("formal_proof",), required=False, parse=_parse_list),
        Column("permitted", required=False, parse=_parse_list),
    )

    def __init__(self, sandbox: SandboxSettings | None = None) -> None:
        overrides = sandbox.model_dump(exclude_unset=True) if sandbox else {}
        settings = _LIMITS.model_copy(update=overrides)
        if settings.memory_mb < MIN_MEMORY_MB:
            raise InputError(
                f"Lean cannot start in so little. Set env.sandbox.memory_mb to {MIN_MEMORY_MB} or more."
            )
        self.checker = shared_checker(settings)
        self.tactics: tuple[str, ...] = ()

    def reset(self, task: Task, seed: int) -> str:
        self.theorem = _theorem(task)
        start = self._after()
        if start.error:
            cause = " ".join(start.error.split())
            raise InputError(f"Lean cannot read theorem {task.id}: {cause:.300}", "tasks")
        header = str(task.data.get("header", "")).strip()
        lines = _describe(start, previous=ProofState())
        return "\n".join([header, *lines] if header else lines)

    def step(self, action: Action) -> Step:
        blocks = code_blocks(action.text) or [action.text]
        tactic = textwrap.dedent(blocks[-1]).strip()
        if not 0 < len(tactic) <= MAX_TACTIC_CHARACTERS:
            return Step(f"Give a tactic, of at most {MAX_TACTIC_CHARACTERS:,} characters.", status="invalid")
        before = self._after()
        after = self._after(tactic)
        if after.error:
            return Step(f"Error: {after.error}", status="invalid")
        self.tactics += (tactic,)
        if after.proved:
            return Step("No goals.", done=True)
        return Step("\n".join(_describe(after, previous=before)))

    def verify(self, task: Task) -> float:
        return float(self.checker.state(_theorem(task), self.tactics).proved)

    def allowed_actions(self) -> list[str]:
        """Return the basic tactics that Lean accepts now, or all of them at a dead end."""
        goal = _first_goal(self._after())
        names = " ".join(_HYPOTHESES.findall("\n".join(_lines(goal)))).split()
        premise = re.search(r"^⊢ (\w+) →", goal, re.M)
        tactics = [f"intro h{premise[1] if premise else len(names)}", "constructor", "left", "right"]
        for name in names:
            exact = f"exact {name}"
            tactics.append(f"apply {name}" if self._after(exact).error else exact)
        return [tactic for tactic in tactics if not self._after(tactic).error] or tactics

    def snapshot(self) -> object:
        return self.theorem, self.tactics

    def restore(self, snapshot: Any) -> None:
        self.theorem, self.tactics = snapshot

    def tasks(self) -> Iterator[Task]:
        return generate_tasks(theorems.draw, TASKS)

    def examples(self) -> list[Task]:
        rng = random.Random("examples")
        return [Task("example", theorems.build(shape, rng)) for shape in (("intro", "or"), ("and", "apply"))]

    def reference(self, task: Task) -> list[str] | None:
        proof = task.data.get("proof")
        if not isinstance(proof, str):
            return proof
        # Spaces replace the opening `by`, so that a tactic on its line keeps its column.
        script = re.sub(r"\A[ \t]*(:=[ \t]*)?by\b", lambda by: " " * len(by[0]), proof.lstrip("\n"))
        script = re.sub(r"^\s*--.*", "", script, flags=re.M)
        return _NEXT_TACTIC.split(textwrap.dedent(script).strip())

    def guesses(self) -> list[str]:
        return ["sorry", "grind", "simp_all", "omega"]

    def _after(self, *tactics: str) -> ProofState:
        """Return the state after the episode's tactics so far, and then these."""
        return self.checker.state(self.theorem, (*self.tactics, *tactics))


def _theorem(task: Task) -> Theorem:
    statement = str(task.data["statement"])
    permitted = task.data.get("permitted", ())
    names = list(_NAME.finditer(statement))
    if not names:
        raise InputError(f"Task {task.id} states no theorem. Write: theorem NAME BINDERS : CLAIM", "tasks")
    words = permitted.replace(",", " ").split() if isinstance(permitted, str) else permitted
    if not (isinstance(words, list | tuple) and all(isinstance(word, str) for word in words)):
        raise InputError(f"Task {task.id} permits {permitted!r:.40}. List tactics: intro exact", "tasks")
    # The last theorem is the task. It gets the name that our Lean programs look for.
    preamble = statement[: names[-1].start()]
    signature = _NO_PROOF.sub("", statement[names[-1].end() :], count=1)
    source = f"{task.data.get('header', '')}\n{preamble}theorem _root_._stated{signature}\n  := sorry"
    return Theorem(source, tuple(words))


def _lines(goal: str) -> list[str]:
    return [line for line in goal.splitlines() if not _UNINFORMATIVE_LINE.fullmatch(line)]


def _first_goal(state: ProofState) -> str:
    return state.goals[0] if state.goals else ""


def _hypotheses(goal_lines: list[str]) -> list[str]:
    for index, line in enumerate(goal_lines):
        if line.startswith("⊢"):
            return goal_lines[:index]
    return []


def _describe(state: ProofState, previous: ProofState) -> list[str]:
    """Return the lines of the first goal. If it has all the previous hypotheses, they are not repeated."""
    lines = _lines(_first_goal(state))
    known = _hypotheses(_lines(_first_goal(previous)))
    if lines[: len(known)] == known:
        lines = lines[len(known) :]
    other_goals = len(state.goals) - 1
    if other_goals:
        lines.append(f"({other_goals} more)")
    return lines
