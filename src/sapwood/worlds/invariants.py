"""Claims that must be true of every state."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sapwood.worlds.definitions import Claim
from sapwood.worlds.goals import reporting_bad_sql
from sapwood.worlds.images import DbImage, Row, query

FOREIGN_KEYS = Claim("Every foreign key has its row", never="PRAGMA foreign_key_check")


@dataclass(frozen=True)
class Violation:
    """A row that an invariant's query should not have given."""

    invariant: str
    row: tuple[tuple[str, Any], ...]

    def __str__(self) -> str:
        cells = ", ".join(f"{name}={value!r:.40}" for name, value in self.row)
        return f"{self.invariant!r} is false at {cells}"


@dataclass(frozen=True)
class Invariants:
    """Checks states against claims that must always hold."""

    claims: Sequence[Claim]

    def violations(self, state: DbImage) -> list[Violation]:
        return [
            Violation(claim.says, tuple(row.items()))
            for claim in self.claims
            for row in query_claim(claim, "never", state)
        ]

    def broken_between(self, before: DbImage, after: DbImage) -> Violation | None:
        """Return the first violation that `after` has and `before` does not."""
        if before == after:
            return None
        violations = self.violations(after)
        if not violations:
            return None
        known = set(self.violations(before))
        new = [violation for violation in violations if violation not in known]
        return new[0] if new else None


def query_claim(claim: Claim, field: str, state: DbImage) -> list[Row]:
    """Run the query that a claim has in `field`."""
    with reporting_bad_sql(f"the claim {claim.says!r}", field):
        return query(state, getattr(claim, field))
