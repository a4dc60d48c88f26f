"""Mistakes in a world's definition, which are refused before anything is played."""

import time
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from datetime import UTC, datetime, timedelta, tzinfo
from typing import Any

from pydantic import ValidationError

from sapwood.core.env import ToolCall
from sapwood.core.errors import InputError, suggest
from sapwood.envs.tools import ToolFunction
from sapwood.worlds.definitions import Claim, Template
from sapwood.worlds.diff import tables
from sapwood.worlds.goals import Goal, goal_of, sql_of, start_of
from sapwood.worlds.images import DbImage, after, query
from sapwood.worlds.instances import instantiate, parsed


def validate(
    image: DbImage,
    functions: Mapping[str, ToolFunction],
    templates: Sequence[Template],
    claims: Sequence[Claim],
    ignored: Collection[str],
) -> None:
    _require_list(templates, Template, "templates")
    _require_list(claims, Claim, "claims")
    _require_known(ignored, image, "the world")
    for names in ([template.name for template in templates], [claim.says for claim in claims]):
        if twice := [name for name, count in Counter(names).items() if count > 1]:
            raise InputError(f"The world has {twice[0]!r:.80} twice. Give each its own name.", "tasks")
    for template in templates:
        _validate_template(template, image, functions, ignored)
    for claim in claims:
        _validate_claim(claim, image, functions)


def _validate_template(
    template: Template, image: DbImage, functions: Mapping[str, ToolFunction], ignored: Collection[str]
) -> None:
    owner = f"template {template.name}"
    _require_list(template.solution, str, f"the solution of {owner}")
    _require_known(template.ignored, image, owner)
    if bool(template.required or template.answer) == bool(template.forbidden):
        raise InputError(f"In {owner}, give `required`, `answer` or both, or else `forbidden`.", "tasks")
    if template.most < 1:
        raise InputError(f"In {owner}, `most` is {template.most}. Give 1 or more.", "tasks")
    first = (rows := instantiate(template, image))[0]
    if rows != instantiate(template, image):
        raise InputError(f"In {owner}, `rows` differs each time. Work it out from the tables.", "tasks")
    first.task()
    start = start_of(template, first.values, image)
    goal, again = (goal_of(template, first.values, start, ignored) for _ in range(2))
    _require_steady(goal, again, owner)
    for line in filter(None, [*template.solution, template.forbidden]):
        _require_types(first.call(line, [one.tool for one in functions.values()]), functions, owner)


def _require_steady(goal: Goal, again: Goal, owner: str) -> None:
    """The agent's call comes at another time than the goal's SQL runs."""
    drawn = list(goal.required - again.required)
    timed = [change for change in goal.required if any(_is_now(cell) for _, cell in change.cells)]
    if unsteady := timed + drawn:
        raise InputError(
            f"In {owner}, `{str(unsteady[0])[:160]}` depends on the clock or on chance. "
            "List that column in `ignored`.",
            "tasks",
        )


def _is_now(cell: Any) -> bool:
    if isinstance(cell, int | float):
        return any(abs(cell / unit - time.time()) < 60 for unit in (1, 1000))
    try:
        moment = datetime.fromisoformat(cell)
    except (ValueError, TypeError):
        return False
    readings = [moment] if moment.tzinfo else [moment.replace(tzinfo=zone) for zone in (UTC, _local_zone())]
    return ":" in cell and any(abs(one - datetime.now(UTC)) < timedelta(minutes=1) for one in readings)


def _local_zone() -> tzinfo | None:
    return datetime.now().astimezone().tzinfo


def _require_types(call: ToolCall, functions: Mapping[str, ToolFunction], owner: str) -> None:
    """Such a call is refused before its tool sees it, and would pass for a rule that is enforced."""
    try:
        functions[call.name].arguments.model_validate(call.arguments)
    except ValidationError as error:
        for problem in error.errors():
            if (
                problem["type"].endswith(("_type", "_parsing", "_from_float"))
                and problem["input"] is not None
            ):
                raise InputError(
                    f"In {owner}, {call.name} gets the {problem['loc'][0]} {problem['input']!r:.60}. "
                    f"{problem['msg']}.",
                    "tasks",
                ) from None


def _validate_claim(claim: Claim, image: DbImage, functions: Mapping[str, ToolFunction]) -> None:
    owner = f"the claim {claim.says!r}"
    _require_list(claim.actions, str, f"the actions of {owner}")
    if not (claim.refused or claim.holds or claim.never or claim.shows or claim.hides):
        raise InputError(
            f"Nothing can fail in {owner}. Give it `refused`, `holds`, `never`, `shows` or `hides`.", "tasks"
        )
    if (claim.shows or claim.hides) and not claim.actions:
        raise InputError(f"In {owner}, there is no result to look at. Give it `actions`.", "tasks")
    for line in claim.calls:
        _require_types(parsed(line, [one.tool for one in functions.values()], owner), functions, owner)
    with sql_of(owner, "setup"):
        start = after(image, claim.setup)
    for field in ("holds", "never", "shows", "hides"):
        with sql_of(owner, field):
            query(start, getattr(claim, field) or "SELECT 1")


def _require_known(ignored: Collection[str], image: DbImage, owner: str) -> None:
    _require_list(ignored, str, f"`ignored` of {owner}")
    known = [name for t in tables(image) for name in (t.name, *(f"{t.name}.{c}" for c in t.columns))]
    if unknown := [name for name in ignored if name not in known]:
        raise InputError(
            f"In {owner}, `ignored` has {unknown[0]}, which is no table or column. "
            f"{suggest(unknown[0], known)}",
            "tasks",
        )


def _require_list(given: Any, kind: type, what: str) -> None:
    if (
        isinstance(given, str)
        or not isinstance(given, Collection)
        or not all(isinstance(x, kind) for x in given)
    ):
        raise InputError(f"Give {what} as a list of {kind.__name__}, and not {given!r:.60}.", "tasks")
