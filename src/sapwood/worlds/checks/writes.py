"""Where a solution's changes differ from its goal, and no claim fails: signs that it is the tool's fault."""

import re
from collections.abc import Iterator, Sequence

from sapwood.worlds.checks.calls import Effect, value_pattern
from sapwood.worlds.checks.reference_runs import ReferenceRun
from sapwood.worlds.definitions import Claim
from sapwood.worlds.diff import Change, Changes


def wayward(walk: ReferenceRun, missing: Changes, stray: Changes, claims: Sequence[Claim]) -> Iterator[str]:
    for effect in walk.scene.work:
        name, places = effect.call.name, {change.place for change in effect.changes}
        for change in (change for change in stray if change.place in places):
            if any(_alters_its_argument(effect, change, wanted) for wanted in missing):
                yield f"{name} stores something else than it was given"
            elif change.key and change in effect.changes and not missing and not _names(effect, change):
                is_spilt = any(change.place == wanted.place for wanted in walk.goal.required)
                if is_spilt or not any(vouches(claim, name, change) for claim in claims):
                    yield f"{name} changes a row that neither its call nor its result names"


def _alters_its_argument(effect: Effect, made: Change, wanted: Change) -> bool:
    if (made.place, made.key) != (wanted.place, wanted.key):
        return False
    given = list(effect.call.arguments.values())
    pairs = [(got, due) for (_, got), (_, due) in zip(made.cells, wanted.cells, strict=True) if got != due]
    return made.kind == "insert" and all(due in given and got not in given for got, due in pairs)


def _names(effect: Effect, change: Change) -> bool:
    said = "\n".join(map(str, [*effect.call.arguments.values(), effect.result]))
    return all(value_pattern(cell).search(said) for _, cell in change.key)


def vouches(claim: Claim, tool: str, change: Change) -> bool:
    """Whether it calls the tool, and then looks at what the change is to."""
    names = [column for column, _ in change.cells] or [change.table]
    looks = " ".join([claim.holds, claim.never, claim.shows, claim.hides])
    calls = any(line.split()[0] == tool for line in claim.actions)
    return calls and all(re.search(rf"\b{re.escape(name)}\b", looks) for name in names)
