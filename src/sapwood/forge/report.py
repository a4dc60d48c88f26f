"""The report of `sapwood forge`. docs/forge.md explains each stage at which a function can be dropped."""

from dataclasses import dataclass
from typing import Literal

FORMAT = 1

DropStage = Literal[
    "size", "import", "description", "inputs", "guessable", "mutants", "leak", "stub", "original", "solver"
]


@dataclass(frozen=True)
class Dropped:
    """A function that made no task, with the stage that dropped it and the reason."""

    function: str
    stage: DropStage
    reason: str


@dataclass(frozen=True, kw_only=True)
class ForgeReport:
    """How many of a repository's functions became tasks, and why the others did not.

    `functions` is the sum of `tasks`, `untried` and the counts in `fell`.
    """

    format: int = FORMAT
    functions: int
    tasks: int
    untried: int  # because there were enough tasks already
    fell: dict[DropStage, int]  # how many functions each stage dropped
    splits: dict[str, int]
    dropped: tuple[Dropped, ...]
    unread: dict[str, str]  # the files that were left out, and why
    seconds: float
    recipe: str | None  # None if there is no task


class UnitRejected(Exception):
    """A function cannot become a task. The message is the reason."""

    def __init__(self, stage: DropStage, reason: str) -> None:
        super().__init__(reason)
        self.stage = stage
