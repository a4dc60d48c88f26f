"""Signs that a tool is at fault, where a solution's changes differ from its goal and no claim fails."""

import re
from collections.abc import Sequence

from sapwood.worlds.checks.calls import Effect, value_pattern
from sapwood.worlds.checks.reference_runs import ReferenceRun
from sapwood.worlds.definitions import Claim
from sapwood.worlds.diff import Change, Changes


def find_wrong_write(
    run: ReferenceRun, missing: Changes, stray: Changes, claims: Sequence[Claim]
) -> str | None:
    """Describe the first stray change that looks like a tool's mistake, and not like the goal's."""
    for effect in run.trace.work:
        tool = effect.call.name
        places = {change.place for change in effect.changes}
        for change in stray:
            if change.place not in places:
                continue
            if any(_alters_its_argument(effect, change, required) for required in missing):
                return f"{tool} stores something else than it was given"
            is_side_effect = change.key and change in effect.changes and not _names_the_row(effect, change)
            if missing or not is_side_effect:
                continue
            # A claim may show that a side effect is meant, unless it is the required change in another row.
            repeats_required = any(change.place == required.place for required in run.goal.required)
            if repeats_required or not any(claim_covers(claim, tool, change) for claim in claims):
                return f"{tool} changes a row that neither its call nor its result names"
    return None


def claim_covers(claim: Claim, tool: str, change: Change) -> bool:
    """Return whether the claim calls the tool, and then queries the columns or the table that changed."""
    names = [column for column, _ in change.cells] or [change.table]
    queries = " ".join([claim.holds, claim.never, claim.shows, claim.hides])
    calls_tool = any(line.split()[0] == tool for line in claim.actions)
    return calls_tool and all(re.search(rf"\b{re.escape(name)}\b", queries) for name in names)


def _alters_its_argument(effect: Effect, made: Change, required: Change) -> bool:
    """Return whether a new row differs from the required one only where it should hold an argument."""
    if made.kind != "insert" or made.place != required.place or made.key != required.key:
        return False
    arguments = list(effect.call.arguments.values())
    return all(
        expected in arguments and stored not in arguments
        for (_, stored), (_, expected) in zip(made.cells, required.cells, strict=True)
        if stored != expected
    )


def _names_the_row(effect: Effect, change: Change) -> bool:
    text = "\n".join(map(str, [*effect.call.arguments.values(), effect.result]))
    return all(value_pattern(cell).search(text) for _, cell in change.key)
