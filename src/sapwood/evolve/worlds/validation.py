"""Whether one version of a world is a repair of another.

A repair changes only a part that is at fault. Claims, solutions and forbidden calls are the specification
of the world, so it changes none of them.
"""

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

# The fields of a template that a repair may change, by the part that is at fault.
EDITABLE_FIELDS: Mapping[Culprit, tuple[str, ...]] = {
    "data": ("rows", "setup"),
    "task text": ("rows", "request"),
    "verifier": ("rows", "required", "allowed", "ignored", "answer"),
}


def why_not_a_repair(old: Inspection, new: Inspection) -> str | None:
    """Return a sentence that says why `new` is no repair of `old`, or None if it is one.

    Whether enough claims pass is not asked here, but once of all a round's repairs together.
    """
    for check in (
        _world_edits_out_of_scope,
        _template_edits_out_of_scope,
        _broken_claims,
        _weakened_goals,
        _new_faults,
    ):
        for problem in check(old, new):
            return problem
    # Tuples compare in order, so fewer failing claims count for more than any number of faulty tasks.
    if _fault_counts(new) < _fault_counts(old):
        return None
    return "It mends nothing."


def _fault_counts(inspection: Inspection) -> tuple[int, int, int]:
    """Count what is wrong with a world, the gravest kind first."""
    return len(inspection.failing_claims), len(inspection.faulty_tasks), len(inspection.depth.faults)


def _world_edits_out_of_scope(old: Inspection, new: Inspection) -> Iterator[str]:
    before = old.world
    after = new.world
    culprits = {fault.culprit for fault in old.depth.faults}

    has_grown = list(before.claims) != list(after.claims) or len(before.templates) != len(after.templates)
    if has_grown or before.instructions != after.instructions:
        yield "A repair leaves the instructions as they are, and adds no claim or template."

    rewritten = [name for name, tool in after._functions.items() if tool is not before._functions.get(name)]
    changes_tools = rewritten or list(before._enforced) != list(after._enforced)
    if changes_tools and "tool" not in culprits:
        yield "It changes the tools, and none is at fault."
    for name in rewritten:
        if name in new.untried:
            yield f"No claim or solution shows that its {name} works."

    if before._image != after._image and not culprits & {"data", "tool"}:
        yield "It changes the database, which is not at fault."
    for part in sorted(_schema_parts(old) - _schema_parts(new)):
        yield f"It drops {part}."


def _template_edits_out_of_scope(old: Inspection, new: Inspection) -> Iterator[str]:
    for before, after in zip(old.world.templates, new.world.templates, strict=True):
        culprits = old.culprits_of(before.name)
        editable = {name for culprit in culprits for name in EDITABLE_FIELDS.get(culprit, ())}
        for field in fields(Template):
            has_changed = _comparable(getattr(before, field.name)) != _comparable(getattr(after, field.name))
            if has_changed and field.name not in editable:
                yield f"It changes `{field.name}` of {before.name!r}, which is not what is at fault."
        if before.rows != after.rows and not _all_rows(after, new) <= _all_rows(before, new):
            yield f"A repair may only leave out rows of {before.name!r}, with the same columns."


def _broken_claims(old: Inspection, new: Inspection) -> Iterator[str]:
    for claim in new.failing_claims:
        if claim not in old.failing_claims:
            yield f"The claim {claim!r} fails with it."


def _weakened_goals(old: Inspection, new: Inspection) -> Iterator[str]:
    """A patch could make every check pass by asking less of the agent, or by dropping tasks."""
    new_rows = {template.name: _all_rows(template, new) for template in new.world.templates}
    faulty_tasks = old.faulty_tasks
    for task_id, task in old.tasks.items():
        template = str(task.data["template"])
        culprit = faulty_tasks.get(task_id)
        problem = None
        if task_id in new.tasks:
            problem = _how_goal_is_weaker(task_id, old, new, was_wrong=culprit == "verifier")
        elif task.data.get("row") not in new_rows[template] and culprit not in EDITABLE_FIELDS:
            problem = "a sound task is lost"
        if problem:
            yield f"It weakens a goal of {template!r}: {problem}."


def _how_goal_is_weaker(task_id: str, old: Inspection, new: Inspection, *, was_wrong: bool) -> str | None:
    before = old.goal(task_id)
    after = new.goal(task_id) if before else None
    if not before or not after:
        return None  # if it is `new` that has none, that is a new fault
    old_template = old.world._template_instance(old.tasks[task_id]).template
    new_template = new.world._template_instance(new.tasks[task_id]).template

    # What is asked for may change in a goal that was wrong, or with the rows that it is worked out from.
    has_same_sql = (old_template.required, old_template.answer) == (
        new_template.required,
        new_template.answer,
    )
    may_differ = was_wrong or has_same_sql

    requires_fewer = after.required.total() < before.required.total()
    if requires_fewer or (not may_differ and before.required - after.required):
        return "it no longer requires all that it did"
    if _places(after.allowed) - _places(before.allowed) or set(after.ignored) - set(before.ignored):
        return "it lets more changes pass"
    if before.answer is not None and (
        after.answer is None or (not may_differ and after.answer != before.answer)
    ):
        return "it no longer asks for its answer"
    if _reveals_answer(new.tasks[task_id], after) and not _reveals_answer(old.tasks[task_id], before):
        return "its request gives the answer away"
    return None


def _new_faults(old: Inspection, new: Inspection) -> Iterator[str]:
    already_faulty = old.faulty_tasks
    for task_id, culprit in new.faulty_tasks.items():
        template = str(new.tasks[task_id].data["template"])
        # A task that takes the place of one that was left out may show a fault that its template had.
        is_known_fault = task_id not in old.tasks and culprit in old.culprits_of(template)
        if task_id not in already_faulty and not is_known_fault:
            yield f"It spoils a task of {template!r}, by a fault of the {culprit}."


def _schema_parts(inspection: Inspection) -> set[str]:
    parts = set()
    for table in tables(inspection.world._image):
        parts |= {f"the column {table.name}.{column}" for column in table.columns}
        parts |= {f"the foreign key {table.name}.{column}" for column in table.parents}
    return parts


def _all_rows(template: Template, inspection: Inspection) -> set[str]:
    """Return every row of a template's query, and not only those that `most` lets become tasks."""
    try:
        return {instance.row for instance in instantiate(template, inspection.world._image)}
    except InputError:
        return set()


def _comparable(value: object) -> object:
    """Let a tuple equal a list with the same items."""
    return list(value) if isinstance(value, Collection) and not isinstance(value, str) else value


def _places(changes: Changes) -> Counter[tuple[str, ...]]:
    return Counter(change.place for change in changes.elements())


def _reveals_answer(task: Task, goal: Goal) -> bool:
    return goal.answer is not None and bool(value_pattern(goal.answer).search(task.data["request"]))
