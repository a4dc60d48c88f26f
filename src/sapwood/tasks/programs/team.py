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
    Call,
    Puzzle,
    cached_results,
    read_puzzle,
    results_of,
    same_value,
)
from sapwood.tasks.programs.samples import sample
from sapwood.verifiers.blocks import unfenced

DEDUCTION = "deduction"  # from a program and an input to the output
ABDUCTION = "abduction"  # from a program and an output to an input
INDUCTION = "induction"  # from inputs and outputs to the program
KINDS = (DEDUCTION, ABDUCTION, INDUCTION)
MALFORMED = -1.0  # the reward for a reply that cannot be used
WRONG = -0.5  # the reward for any other reply that would earn 0
_SOLVER_REWARDS = {True: 1.0, False: WRONG, None: MALFORMED}
_INDUCTION_INPUTS = 4
_SPLIT_SIZES: dict[Split, int] = {"test": 300, "validation": 150, "dev": 150, "train": 3000}
_NEW_PUZZLE = "Write a new Python function f, and one call of it. Make {} hard to work out."
_PROPOSER_INSTRUCTIONS = {
    DEDUCTION: _NEW_PUZZLE.format("its result"),
    ABDUCTION: _NEW_PUZZLE.format("its input"),
    INDUCTION: "Write four different calls of this function, one on each line.",
}
_SOLVER_INSTRUCTIONS = {
    DEDUCTION: "Reply with the result of the call alone.",
    ABDUCTION: "Reply with one call of f that gives this result.",
    INDUCTION: "Reply with the Python function f that gives these results.",
}


class Programs(Team):
    """A proposer writes a puzzle, and solvers try it.

    A training task shows earlier puzzles to the proposer. A held-out one is a puzzle for one solver.
    Success is the share of solvers that are right.
    """

    roles = {
        **{f"propose-{kind}": Role(text) for kind, text in _PROPOSER_INSTRUCTIONS.items()},
        **{f"solve-{kind}": Role(text) for kind, text in _SOLVER_INSTRUCTIONS.items()},
    }

    def __init__(self, tries: PositiveInt = 8, sandbox: SandboxSettings | None = None) -> None:
        self.tries = tries
        self.box = Sandbox(sandbox)

    def play(self, task: Task, seed: int) -> Script:
        kind = task.data["kind"]
        self.solved: list[bool] = []  # by each solver
        self.own = dict.fromkeys(self.roles, MALFORMED)
        if "puzzle" in task.data:
            yield from self._solve(kind, Puzzle(**task.data["puzzle"]), task.data["outputs"], tries=1)
            return

        puzzle = yield from self._propose(kind, [Puzzle(**fields) for fields in task.data["shown"]])
        min_inputs = 2 if kind == INDUCTION else 1  # induction shows half of them, and hides the rest
        if len(puzzle.inputs) < min_inputs:
            return
        outputs = self._outputs(puzzle)
        if outputs:
            yield from self._solve(kind, puzzle, outputs, self.tries)
            self.own[f"propose-{kind}"] = learnability(fmean(self.solved)) or WRONG

    def verify(self, task: Task) -> Score:
        return Score(fmean(self.solved) if self.solved else 0.0, own=self.own)

    def close(self) -> None:
        self.box.close()

    def tasks(self) -> Iterator[Task]:
        """Yield tasks of which none repeats a held-out puzzle. The plan `propose` makes its own."""
        rng = random.Random(0)
        held_out: set[tuple[str, str]] = set()
        for split, count in _SPLIT_SIZES.items():
            for number in range(count):
                data = _draw(rng, KINDS[number % len(KINDS)], proposes=split == "train")
                puzzle = data.get("puzzle") or data["proposal"]
                key = (puzzle["program"], puzzle["inputs"][0])
                if key in held_out:
                    continue
                if split != "train":
                    held_out.add(key)
                yield Task(f"{split}-{number}", data, split)

    def examples(self) -> list[Task]:
        rng = random.Random("examples")
        return [Task(f"example-{n}", _draw(rng, kind, proposes=True)) for n, kind in enumerate(KINDS * 2)]

    def reference(self, task: Task) -> list[str]:
        kind = task.data["kind"]
        puzzle = Puzzle(**task.data.get("puzzle") or task.data["proposal"])
        answers = {
            DEDUCTION: task.data["outputs"][0],
            ABDUCTION: f"f({puzzle.inputs[0]})",
            INDUCTION: puzzle.program,
        }
        if "puzzle" in task.data:
            return [answers[kind]]
        proposal = replace(puzzle, program="") if kind == INDUCTION else puzzle
        return [str(proposal)] + [answers[kind]] * self.tries

    def _propose(self, kind: str, shown: Sequence[Puzzle]) -> Generator[Ask, Any, Puzzle]:
        """Ask for new inputs to a shown program, for induction, or else for a new program with one input."""
        role = f"propose-{kind}"
        if kind == INDUCTION:
            reply = yield Ask(role, shown[0].program)
            return replace(read_puzzle(reply.text), program=shown[0].program)
        reply = yield Ask(role, "\n\n".join(map(str, shown)))
        proposal = read_puzzle(reply.text)
        return Puzzle(proposal.program, proposal.inputs[:1])

    def _outputs(self, puzzle: Puzzle) -> list[str]:
        """Return the puzzle's outputs, or none unless each is a literal and is the same in two runs."""
        if not puzzle.program:
            return []
        calls = [(puzzle.program, arguments) for arguments in puzzle.inputs]
        outputs = cached_results(calls, self.box)
        if None in outputs or "None" in outputs:
            return []
        if not all(map(same_value, outputs, results_of(calls, self.box))):
            return []
        return list(map(str, outputs))

    def _solve(
        self, kind: str, puzzle: Puzzle, outputs: Sequence[str], tries: int
    ) -> Generator[Sequence[Ask], Any, None]:
        role = f"solve-{kind}"
        question = _question(kind, puzzle, outputs)
        replies = yield [Ask(role, question, seat=seat) for seat in range(1, tries + 1)]
        verdicts = self._verdicts(kind, puzzle, outputs, [reply.text for reply in replies])
        self.solved = [bool(verdict) for verdict in verdicts]
        for seat, verdict in enumerate(verdicts, 1):
            self.own[player_name(role, seat)] = _SOLVER_REWARDS[verdict]

    def _verdicts(
        self, kind: str, puzzle: Puzzle, outputs: Sequence[str], replies: Sequence[str]
    ) -> list[bool | None]:
        """Return for each reply whether it is right, or None if it is no answer of its kind."""
        if kind == DEDUCTION:
            return [_check_output(unfenced(reply), outputs[0]) for reply in replies]
        # The calls of all replies go to the sandbox in one batch.
        calls_by_reply = [_calls_to_check(kind, puzzle, read_puzzle(reply)) for reply in replies]
        all_results = iter(cached_results([call for calls in calls_by_reply for call in calls], self.box))
        verdicts = []
        for calls in calls_by_reply:
            results = [next(all_results) for _ in calls]
            verdicts.append(all(map(same_value, results, outputs)) if calls else None)
        return verdicts


def learnability(solve_rate: float) -> float:
    """Return the proposer's reward, which is highest for a puzzle that is only just solved."""
    return 1 - solve_rate if solve_rate else 0.0


def _check_output(answer: str, output: str) -> bool | None:
    is_literal = same_value(answer, answer)
    return same_value(answer, output) if is_literal else None


def _calls_to_check(kind: str, puzzle: Puzzle, answer: Puzzle) -> list[Call]:
    """Return the calls that must give the puzzle's outputs, or none if the answer lacks its part."""
    if kind == ABDUCTION:
        return [(puzzle.program, arguments) for arguments in answer.inputs[:1]]
    if "def f(" not in answer.program:
        return []
    return [(answer.program, arguments) for arguments in puzzle.inputs]


def _question(kind: str, puzzle: Puzzle, outputs: Sequence[str]) -> str:
    if kind == DEDUCTION:
        return f"{puzzle} == ?"
    if kind == ABDUCTION:
        return f"{puzzle.program}\nf(?) == {outputs[0]}"
    pairs = [f"f({arguments}) == {output}" for arguments, output in zip(puzzle.inputs, outputs, strict=True)]
    shown = pairs[: len(pairs) // 2]  # the rest stay hidden
    return "\n".join([puzzle.hint, *shown] if puzzle.hint else shown)


def _draw(rng: random.Random, kind: str, *, proposes: bool) -> dict[str, Any]:
    """Draw a task's data. For a proposer, the puzzle is only the reference solution."""
    puzzle, outputs = sample(rng, _INDUCTION_INPUTS if kind == INDUCTION else 1)
    if not proposes:
        return {"kind": kind, "puzzle": asdict(puzzle), "outputs": outputs}
    if kind == INDUCTION:
        shown = Puzzle(puzzle.program)
    else:
        shown, _ = sample(rng, 1)
    return {"kind": kind, "shown": [asdict(shown)], "proposal": asdict(puzzle), "outputs": outputs}
