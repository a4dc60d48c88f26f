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
from sapwood.worlds.goals import Goal, goal_of, reporting_bad_sql, start_of
from sapwood.worlds.images import DbImage, query, run_script
from sapwood.worlds.instances import instantiate, parse_call

_RECENT = timedelta(minutes=1)
_UNITS_PER_SECOND = (1, 1000)  # a timestamp may count seconds or milliseconds
_TYPE_ERRORS = ("_type", "_parsing", "_from_float")  # how the names of pydantic's errors of type end


def validate(
    image: DbImage,
    functions: Mapping[str, ToolFunction],
    templates: Sequence[Template],
    claims: Sequence[Claim],
    ignored: Collection[str],
) -> None:
    """Raise `InputError` for the first mistake in a world's templates, claims or `ignored`."""
    _require_list(templates, Template, "templates")
    _require_list(claims, Claim, "claims")
    _require_known(ignored, image, "the world")
    _require_unique([template.name for template in templates])
    _require_unique([claim.says for claim in claims])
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
    instances = instantiate(template, image)
    if instances != instantiate(template, image):
        raise InputError(f"In {owner}, `rows` differs each time. Work it out from the tables.", "tasks")

    # The first row stands for all the others.
    first = instances[0]
    first.task()  # raises if the request cannot be filled
    start = start_of(template, first.values, image)
    goal = goal_of(template, first.values, start, ignored)
    repeated_goal = goal_of(template, first.values, start, ignored)
    _require_deterministic(goal, repeated_goal, owner)
    tools = [function.tool for function in functions.values()]
    for line in [*template.solution, template.forbidden]:
        if line:
            _require_types(first.call(line, tools), functions, owner)


def _require_deterministic(goal: Goal, repeated_goal: Goal, owner: str) -> None:
    """Refuse a goal that no agent could meet, since its call comes at another time than the goal's SQL."""
    by_clock = [change for change in goal.required if any(_is_now(cell) for _, cell in change.cells)]
    by_chance = list(goal.required - repeated_goal.required)
    varying = by_clock + by_chance
    if varying:
        raise InputError(
            f"In {owner}, `{str(varying[0])[:160]}` depends on the clock or on chance. "
            "List that column in `ignored`.",
            "tasks",
        )


def _is_now(cell: Any) -> bool:
    """Return whether a cell holds the present time, as a timestamp or as text."""
    if isinstance(cell, int | float):
        return any(abs(cell / units - time.time()) < _RECENT.total_seconds() for units in _UNITS_PER_SECOND)
    try:
        moment = datetime.fromisoformat(cell)
    except (ValueError, TypeError):
        return False
    if ":" not in cell:  # a date without a time
        return False
    zones = [moment.tzinfo] if moment.tzinfo else [UTC, _local_zone()]
    return any(abs(moment.replace(tzinfo=zone) - datetime.now(UTC)) < _RECENT for zone in zones)


def _local_zone() -> tzinfo | None:
    return datetime.now().astimezone().tzinfo


def _require_types(call: ToolCall, functions: Mapping[str, ToolFunction], owner: str) -> None:
    """Refuse an argument of the wrong type, whose refusal would pass for a rule that the tool enforces."""
    try:
        functions[call.name].arguments.model_validate(call.arguments)
    except ValidationError as error:
        for problem in error.errors():
            if problem["type"].endswith(_TYPE_ERRORS) and problem["input"] is not None:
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
    tools = [function.tool for function in functions.values()]
    for line in claim.calls:
        _require_types(parse_call(line, tools, owner), functions, owner)
    with reporting_bad_sql(owner, "setup"):
        start = run_script(image, claim.setup)
    for field in ("holds", "never", "shows", "hides"):
        sql = getattr(claim, field)
        if sql:
            with reporting_bad_sql(owner, field):
                query(start, sql)


def _require_unique(names: Sequence[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise InputError(f"The world has {name!r:.80} twice. Give each its own name.", "tasks")


def _require_known(ignored: Collection[str], image: DbImage, owner: str) -> None:
    _require_list(ignored, str, f"`ignored` of {owner}")
    known = []
    for table in tables(image):
        known.append(table.name)
        known += [f"{table.name}.{column}" for column in table.columns]
    for name in ignored:
        if name not in known:
            raise InputError(
                f"In {owner}, `ignored` has {name}, which is no table or column. {suggest(name, known)}",
                "tasks",
            )


def _require_list(value: Any, kind: type, what: str) -> None:
    is_list = isinstance(value, Collection) and not isinstance(value, str)
    if not (is_list and all(isinstance(item, kind) for item in value)):
        raise InputError(f"Give {what} as a list of {kind.__name__}, and not {value!r:.60}.", "tasks")
