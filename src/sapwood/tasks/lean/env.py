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
from sapwood.tasks.lean.checker import State, Theorem, shared_checker
from sapwood.verifiers.blocks import code_blocks

MAX_TACTIC_CHARACTERS = 20_000
MIN_MEMORY_MB = 2048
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
_SAYS_NOTHING = re.compile(r"case .*|[\w' ]+ : Prop")


def _listed(value: Any) -> Any:
    """A table's cell holds a list as JSON."""
    return json.loads(value) if isinstance(value, str) and value.lstrip().startswith('["') else value


class Lean(Env):
    instructions = "Prove the goal in Lean 4. Reply with one tactic."
    columns = (
        Column("statement", ("formal_statement", "theorem"), identifies=True),
        Column("header", required=False),
        Column("proof", ("formal_proof",), required=False, parse=_listed),
        Column("permitted", required=False, parse=_listed),
    )

    def __init__(self, sandbox: SandboxSettings | None = None) -> None:
        given = sandbox.model_dump(exclude_unset=True) if sandbox else {}
        if (settings := _LIMITS.model_copy(update=given)).memory_mb < MIN_MEMORY_MB:
            raise InputError(
                f"Lean cannot start in so little. Set env.sandbox.memory_mb to {MIN_MEMORY_MB} or more."
            )
        self.checker = shared_checker(settings)
        self.tactics: tuple[str, ...] = ()

    def reset(self, task: Task, seed: int) -> str:
        self.theorem = _theorem(task)
        if error := (start := self._after()).error:
            cause = " ".join(error.split())
            raise InputError(f"Lean cannot read theorem {task.id}: {cause:.300}", "tasks")
        return "\n".join([*filter(None, [str(task.data.get("header", "")).strip()]), *_news(start, State())])

    def step(self, action: Action) -> Step:
        tactic = textwrap.dedent((code_blocks(action.text) or [action.text])[-1]).strip()
        if not 0 < len(tactic) <= MAX_TACTIC_CHARACTERS:
            return Step(f"Give a tactic, of at most {MAX_TACTIC_CHARACTERS:,} characters.", status="invalid")
        before, after = self._after(), self._after(tactic)
        if after.error:
            return Step(f"Error: {after.error}", status="invalid")
        self.tactics += (tactic,)
        return Step("No goals.", done=True) if after.proved else Step("\n".join(_news(after, before)))

    def verify(self, task: Task) -> float:
        return float(self.checker.state(_theorem(task), self.tactics).proved)

    def allowed_actions(self) -> list[str]:
        """The basic tactics that Lean accepts now. At a dead end it accepts none, and all are listed."""
        goal = next(iter(self._after().goals), "")
        names = " ".join(_HYPOTHESES.findall("\n".join(_lines(goal)))).split()
        premise = re.search(r"^⊢ (\w+) →", goal, re.M)
        tactics = [f"intro h{premise[1] if premise else len(names)}", "constructor", "left", "right"]
        for name in names:
            tactics += [f"apply {name}" if self._after(f"exact {name}").error else f"exact {name}"]
        return [tactic for tactic in tactics if not self._after(tactic).error] or tactics

    def snapshot(self) -> object:
        return self.theorem, self.tactics

    def restore(self, snapshot: Any) -> None:
        self.theorem, self.tactics = snapshot

    def tasks(self) -> Iterator[Task]:
        return generate_tasks(theorems.draw, 600)

    def examples(self) -> list[Task]:
        rng = random.Random("examples")
        return [Task("example", theorems.build(shape, rng)) for shape in (("intro", "or"), ("and", "apply"))]

    def reference(self, task: Task) -> list[str] | None:
        if not isinstance(proof := task.data.get("proof"), str):
            return proof
        lines = re.sub(r"\A[ \t]*(:=[ \t]*)?by\b", lambda by: " " * len(by[0]), proof.lstrip("\n"))
        lines = re.sub(r"^\s*--.*", "", lines, flags=re.M)
        return _NEXT_TACTIC.split(textwrap.dedent(lines).strip())

    def guesses(self) -> list[str]:
        return ["sorry", "grind", "simp_all", "omega"]

    def _after(self, *tactics: str) -> State:
        return self.checker.state(self.theorem, (*self.tactics, *tactics))


def _theorem(task: Task) -> Theorem:
    statement, permitted = str(task.data["statement"]), task.data.get("permitted", ())
    if not (names := list(_NAME.finditer(statement))):
        raise InputError(f"Task {task.id} states no theorem. Write: theorem NAME BINDERS : CLAIM", "tasks")
    words = permitted.replace(",", " ").split() if isinstance(permitted, str) else permitted
    if not (isinstance(words, list | tuple) and all(isinstance(word, str) for word in words)):
        raise InputError(f"Task {task.id} permits {permitted!r:.40}. List tactics: intro exact", "tasks")
    lead, rest = statement[: names[-1].start()], _NO_PROOF.sub("", statement[names[-1].end() :], count=1)
    source = f"{task.data.get('header', '')}\n{lead}theorem _root_._stated{rest}\n  := sorry"
    return Theorem(source, tuple(words))


def _lines(goal: str) -> list[str]:
    return [line for line in goal.splitlines() if not _SAYS_NOTHING.fullmatch(line)]


def _news(state: State, before: State) -> list[str]:
    """The first goal. If it has all the hypotheses that the last one had, they are not repeated."""
    lines, earlier = (_lines(next(iter(one.goals), "")) for one in (state, before))
    known = earlier[: next((at for at, line in enumerate(earlier) if line.startswith("⊢")), 0)]
    waiting = [f"({count} more)"] if (count := len(state.goals) - 1) else []
    return [*(lines[len(known) :] if lines[: len(known)] == known else lines), *waiting]
