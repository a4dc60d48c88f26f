"""Claims that must be true of every state."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sapwood.worlds.definitions import Claim
from sapwood.worlds.goals import sql_of
from sapwood.worlds.images import DbImage, Row, query

FOREIGN_KEYS = Claim("Every foreign key has its row", never="PRAGMA foreign_key_check")


@dataclass(frozen=True)
class Violation:
    invariant: str
    row: tuple[tuple[str, Any], ...]

    def __str__(self) -> str:
        cells = ", ".join(f"{name}={value!r:.40}" for name, value in self.row)
        return f"{self.invariant!r} is false at {cells}"


@dataclass(frozen=True)
class Invariants:
    claims: Sequence[Claim]

    def violations(self, state: DbImage) -> list[Violation]:
        return [
            Violation(claim.says, tuple(row.items()))
            for claim in self.claims
            for row in asked(claim, "never", state)
        ]

    def broken_between(self, before: DbImage, after: DbImage) -> Violation | None:
        if before == after or not (found := self.violations(after)):
            return None
        known = set(self.violations(before))
        return next((violation for violation in found if violation not in known), None)


def asked(claim: Claim, field: str, state: DbImage) -> list[Row]:
    with sql_of(f"the claim {claim.says!r}", field):
        return query(state, getattr(claim, field))
