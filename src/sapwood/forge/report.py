"""What came of a repository. docs/forge.md explains each stage."""

from dataclasses import dataclass
from typing import Literal

FORMAT = 1

Stage = Literal[
    "size", "import", "description", "inputs", "guessable", "mutants", "leak", "stub", "original", "solver"
]


@dataclass(frozen=True)
class Dropped:
    function: str
    stage: Stage
    reason: str


@dataclass(frozen=True, kw_only=True)
class ForgeReport:
    """`functions` is the sum of `tasks`, `untried` and all that `fell`."""

    format: int = FORMAT
    functions: int
    tasks: int
    untried: int  # as there were enough tasks
    fell: dict[Stage, int]
    splits: dict[str, int]
    dropped: tuple[Dropped, ...]
    unread: dict[str, str]  # the files that were left out, and why
    seconds: float
    recipe: str | None  # None without a task


class Unfit(Exception):
    """A function makes no task."""

    def __init__(self, stage: Stage, reason: str) -> None:
        super().__init__(reason)
        self.stage = stage
