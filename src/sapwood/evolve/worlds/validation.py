"""Whether one version of a world is a repair of another.

A repair changes only a part that is at fault. Claims, solutions and forbidden calls are the witnesses of
what the world was meant to be, so it changes none of them.
"""

import itertools
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import fields

from sapwood.core.errors import InputError
from sapwood.core.task import Task
from sapwood.evolve.worlds.inspection import Inspection
from sapwood.worlds.checks.attribution import Culprit
from sapwood.worlds.checks.calls import value_pattern
from sapwood.worlds.definitions import Template
from sapwood.worlds.diff import Changes, tables
from sapwood.worlds.goals import Goal
from sapwood.worlds.instances import instantiate

OPEN_FIELDS: Mapping[Culprit, tuple[str, ...]] = {
    "data": ("rows", "setup"),
    "task text": ("rows", "request"),
    "verifier": ("rows", "required", "allowed", "ignored", "answer"),
}


def why_not_a_repair(old: Inspection, new: Inspection) -> str | None:
    """Whether enough claims pass is asked once, of all a round's repairs together."""
    checks = (_beyond_the_fault, _regressions, _weakenings, _new_faults)
    if found := next(itertools.chain.from_iterable(check(old, new) for check in checks), None):
        return found
    sizes = [(len(one.failing), len(one.suspects), len(one.depth.faults)) for one in (new, old)]
    return None if sizes[0] < sizes[1] else "It mends nothing."


def _beyond_the_fault(old: Inspection, new: Inspection) -> Iterator[str]:
    was, now, culprits = old.world, new.world, {fault.culprit for fault in old.depth.faults}
    has_grown = [*was.claims] != [*now.claims] or len(was.templates) != len(now.templates)
    if has_grown or was.instructions != now.instructions:
        yield "A repair leaves the instructions as they are, and adds no claim or template."
    rewritten = [name for name, one in now._functions.items() if one is not was._functions.get(name)]
    if (rewritten or [*was._enforced] != [*now._enforced]) and "tool" not in culprits:
        yield "It changes the tools, and none is at fault."
    if unproven := [name for name in rewritten if name in new.untried]:
        yield f"No claim or solution shows that its {unproven[0]} works."
    if was._image != now._image and not culprits & {"data", "tool"}:
        yield "It changes the database, which is not at fault."
    if dropped := sorted(_parts(old) - _parts(new)):
        yield f"It drops {dropped[0]}."
    for first, second in zip(was.templates, now.templates, strict=True):
        free = {name for culprit in old.culprits_of(first.name) for name in OPEN_FIELDS.get(culprit, ())}
        for name in (one.name for one in fields(Template) if one.name not in free):
            if _plain(getattr(first, name)) != _plain(getattr(second, name)):
                yield f"It changes `{name}` of {first.name!r}, which is not what is at fault."
        if first.rows != second.rows and not _rows(second, new) <= _rows(first, new):
            yield f"A repair may only leave out rows of {first.name!r}, with the same columns."


def _regressions(old: Inspection, new: Inspection) -> Iterator[str]:
    return (f"The claim {says!r} fails with it." for says in new.failing if says not in old.failing)


def _weakenings(old: Inspection, new: Inspection) -> Iterator[str]:
    rows = {one.name: _rows(one, new) for one in new.world.templates}
    suspects = old.suspects
    for name, task in old.tasks.items():
        template, problem = str(task.data["template"]), None
        if name in new.tasks:
            problem = _weakened(name, suspects.get(name) == "verifier", old, new)
        elif task.data.get("row") not in rows[template] and suspects.get(name) not in OPEN_FIELDS:
            problem = "a sound task is lost"
        if problem:
            yield f"It weakens a goal of {template!r}: {problem}."


def _weakened(name: str, was_wrong: bool, old: Inspection, new: Inspection) -> str | None:
    if not (was := old.goal(name)) or not (now := new.goal(name)):
        return None  # if it is `new` that has none, that is a new fault
    first, second = (one.world._template_instance(one.tasks[name]).template for one in (old, new))
    # What is asked for may change in a goal that was wrong, or with the rows that it is worked out from.
    is_free = was_wrong or (first.required, first.answer) == (second.required, second.answer)
    if now.required.total() < was.required.total() or (not is_free and was.required - now.required):
        return "it no longer requires all that it did"
    if _columns(now.allowed) - _columns(was.allowed) or set(now.ignored) - set(was.ignored):
        return "it lets more changes pass"
    if was.answer is not None and (now.answer is None or (not is_free and now.answer != was.answer)):
        return "it no longer asks for its answer"
    if _tells(new.tasks[name], now) and not _tells(old.tasks[name], was):
        return "its request gives the answer away"
    return None


def _new_faults(old: Inspection, new: Inspection) -> Iterator[str]:
    suspects = old.suspects
    for name, culprit in new.suspects.items():
        template = str(new.tasks[name].data["template"])
        if name not in suspects and (name in old.tasks or culprit not in old.culprits_of(template)):
            yield f"It spoils a task of {template!r}, by a fault of the {culprit}."


def _parts(found: Inspection) -> set[str]:
    own = tables(found.world._image)
    columns = {f"the column {table.name}.{column}" for table in own for column in table.columns}
    return columns | {f"the foreign key {table.name}.{column}" for table in own for column in table.parents}


def _rows(template: Template, found: Inspection) -> set[str]:
    """All, and not only those that `most` lets become tasks."""
    try:
        return {one.row for one in instantiate(template, found.world._image)}
    except InputError:
        return set()


def _plain(value: object) -> object:
    return list(value) if isinstance(value, Collection) and not isinstance(value, str) else value


def _columns(changes: Changes) -> Counter[tuple[str, ...]]:
    return Counter(one.place for one in changes.elements())


def _tells(task: Task, goal: Goal) -> bool:
    return goal.answer is not None and bool(value_pattern(goal.answer).search(task.data["request"]))
