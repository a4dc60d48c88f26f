from dataclasses import dataclass
from typing import Literal

from sapwood.core.errors import Part

Severity = Literal["critical", "warning", "info"]


@dataclass(frozen=True)
class Finding:
    """A fault, the part that owns it, and what to do."""

    id: str
    part: Part
    severity: Severity
    evidence: str
    fix: str
    tasks: tuple[str, ...] = ()  # the ids of those that show it
