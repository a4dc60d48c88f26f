"""What `sapwood doctor` and `sapwood check` report."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from sapwood.core.errors import Part
from sapwood.core.redaction import redact_error

Severity = Literal["critical", "warning", "info"]


@dataclass(frozen=True)
class Example:
    """An episode that shows a fault, with its place in the log and an excerpt."""

    place: str  # its file and line
    step: int | None
    task: str
    reward: float | None
    excerpt: str

    def __post_init__(self) -> None:
        object.__setattr__(self, "excerpt", redact_error(self.excerpt))


@dataclass(frozen=True)
class Finding:
    """A fault in a run or a task, with the part that owns it, its evidence and its fix."""

    id: str
    part: Part
    severity: Severity
    evidence: str
    fix: str
    tasks: tuple[str, ...] = ()  # the ids of those that show it
    onset_step: int | None = None
    numbers: Mapping[str, float] = field(default_factory=dict)  # those that the evidence rests on
    examples: tuple[Example, ...] = ()
    settings: Mapping[str, Any] = field(default_factory=dict)  # the fix, in the framework's own names
    caused_by: str | None = None  # the id of another finding

    def __post_init__(self) -> None:
        # It may quote an error from a log that another program wrote.
        object.__setattr__(self, "evidence", redact_error(self.evidence))
