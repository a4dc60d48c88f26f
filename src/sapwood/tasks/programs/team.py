"""Absolute Zero's game: one model makes up puzzles about programs, and solves them."""

import random
from collections.abc import Generator, Iterator, Sequence
from dataclasses import asdict, replace
from statistics import fmean
from typing import Any

from pydantic import PositiveInt

from sapwood.core.episode import Score, player_name
from sapwood.core.task import Split, Task
from sapwood.envs.teams import Ask, Role, Script, Team
from sapwood.sandbox import Sandbox, SandboxSettings
from sapwood.tasks.programs.puzzles import (
    Puzzle,
    read_puzzle,
    recalled_results,
    results_of,
    same_value,
)
from sapwood.tasks.programs.samples import sample
from sapwood.verifiers.blocks import unfenced

DEDUCTION, ABDUCTION, INDUCTION = KINDS = ("deduction", "abduction", "induction")
MALFORMED, WRONG = -1.0, -0.5
_SPLIT_SIZES: dict[Split, int] = {"test": 300, "validation": 150, "dev": 150, "train": 3000}
_NEW_PUZZLE = "Write a new Python function f, and one call of it. Make {} hard to work out."
_PROPOSING = {
    DEDUCTION: _NEW_PUZZLE.format("its result"),
    ABDUCTION: _NEW_PUZZLE.format("its input"),
    INDUCTION: "Write four different calls of this function, one on each line.",
}
_SOLVING = {
    DEDUCTION: "Reply with the result of the call alone.",
    ABDUCTION: "Reply with one call of f that gives this result.",
    INDUCTION: "Reply with the Python function f that gives these results.",
}


class Programs(Team):
    """A training task shows earlier puzzles to a proposer. A held-out one is a puzzle for one solver.

    Success is the share of solvers that are right.
    """

    roles = {f"propose-{kind}": Role(text) for kind, text in _PROPOSING.items()} | {
        f"solve-{kind}": Role(text) for kind, text in _SOLVING.items()
    }

    def __init__(self, tries: PositiveInt = 8, sandbox: SandboxSettings | None = None) -> None:
        self.tries, self.box = tries, Sandbox(sandbox)

    def play(self, task: Task, seed: int) -> Script:
        kind, self.right = task.data["kind"], list[bool]()
        self.own = dict.fromkeys(self.roles, MALFORMED)
        if "puzzle" in task.data:
            yield from self._solve(kind, Puzzle(**task.data["puzzle"]), task.data["outputs"], 1)
            return
        shown = [Puzzle(**one) for one in task.data["shown"]]
        text = shown[0].program if kind == INDUCTION else "\n\n".join(map(str, shown))
        puzzle = read_puzzle((yield Ask(f"propose-{kind}", text)).text)
        if kind == INDUCTION:
            puzzle = replace(puzzle, program=shown[0].program)
        else:
            puzzle = Puzzle(puzzle.program, puzzle.inputs[:1])
        if len(puzzle.inputs) > (kind == INDUCTION) and (outputs := self._outputs(puzzle)):
            yield from self._solve(kind, puzzle, outputs, self.tries)
            self.own[f"propose-{kind}"] = learnability(fmean(self.right)) or WRONG

    def verify(self, task: Task) -> Score:
        return Score(fmean(self.right or [False]), own=self.own)

    def close(self) -> None:
        self.box.close()

    def tasks(self) -> Iterator[Task]:
        """No training task has a held-out puzzle. The plan `propose` makes its own."""
        rng, held_out = random.Random(0), set[tuple[str, str]]()
        for split, count in _SPLIT_SIZES.items():
            for number in range(count):
                data = _drawn(rng, KINDS[number % len(KINDS)], proposes=split == "train")
                puzzle = data.get("puzzle") or data["proposal"]
                if (key := (puzzle["program"], puzzle["inputs"][0])) not in held_out:
                    held_out.update([key] * (split != "train"))
                    yield Task(f"{split}-{number}", data, split)

    def examples(self) -> list[Task]:
        rng = random.Random("examples")
        return [Task(f"example-{n}", _drawn(rng, kind, proposes=True)) for n, kind in enumerate(KINDS * 2)]

    def reference(self, task: Task) -> list[str]:
        kind, puzzle = task.data["kind"], Puzzle(**task.data.get("puzzle") or task.data["proposal"])
        answers = {
            DEDUCTION: task.data["outputs"][0],
            ABDUCTION: f"f({puzzle.inputs[0]})",
            INDUCTION: puzzle.program,
        }
        if "puzzle" in task.data:
            return [answers[kind]]
        proposal = replace(puzzle, program="") if kind == INDUCTION else puzzle
        return [str(proposal), *[answers[kind]] * self.tries]

    def _outputs(self, puzzle: Puzzle) -> list[str]:
        """Empty unless each is a literal, and the same in two runs."""
        calls = [(puzzle.program, arguments) for arguments in puzzle.inputs if puzzle.program]
        first = recalled_results(calls, self.box)
        if None in first or "None" in first or not all(map(same_value, first, results_of(calls, self.box))):
            return []
        return list(map(str, first))

    def _solve(
        self, kind: str, puzzle: Puzzle, outputs: Sequence[str], tries: int
    ) -> Generator[Sequence[Ask], Any, None]:
        role, question = f"solve-{kind}", _question(kind, puzzle, outputs)
        replies = yield [Ask(role, question, seat=seat) for seat in range(1, tries + 1)]
        verdicts = self._verdicts(kind, puzzle, outputs, [reply.text for reply in replies])
        self.right = [bool(verdict) for verdict in verdicts]
        for seat, verdict in enumerate(verdicts, 1):
            self.own[player_name(role, seat)] = MALFORMED if verdict is None else float(verdict) or WRONG

    def _verdicts(
        self, kind: str, puzzle: Puzzle, outputs: Sequence[str], replies: Sequence[str]
    ) -> list[bool | None]:
        """None for a reply that is no answer of its kind."""
        if kind == DEDUCTION:
            return [
                same_value(one, outputs[0]) if same_value(one, one) else None
                for one in map(unfenced, replies)
            ]
        answers = list(map(read_puzzle, replies))
        if kind == ABDUCTION:
            tests = [[(puzzle.program, one) for one in answer.inputs[:1]] for answer in answers]
        else:
            tests = [[(a.program, one) for one in puzzle.inputs if "def f(" in a.program] for a in answers]
        results = iter(recalled_results([call for calls in tests for call in calls], self.box))
        got = [[next(results) for _ in calls] for calls in tests]
        return [all(map(same_value, own, outputs)) if own else None for own in got]


def learnability(solved: float) -> float:
    """Highest for a puzzle that is only just solved."""
    return 1 - solved if solved else 0.0


def _question(kind: str, puzzle: Puzzle, outputs: Sequence[str]) -> str:
    if kind == DEDUCTION:
        return f"{puzzle} == ?"
    if kind == ABDUCTION:
        return f"{puzzle.program}\nf(?) == {outputs[0]}"
    pairs = [f"f({arguments}) == {output}" for arguments, output in zip(puzzle.inputs, outputs, strict=True)]
    return "\n".join(filter(None, [puzzle.hint, *pairs[: len(pairs) // 2]]))  # the rest stay hidden


def _drawn(rng: random.Random, kind: str, *, proposes: bool) -> dict[str, Any]:
    puzzle, outputs = sample(rng, 4 if kind == INDUCTION else 1)
    if not proposes:
        return {"kind": kind, "puzzle": asdict(puzzle), "outputs": outputs}
    shown = Puzzle(puzzle.program) if kind == INDUCTION else sample(rng, 1)[0]
    return {"kind": kind, "shown": [asdict(shown)], "proposal": asdict(puzzle), "outputs": outputs}
