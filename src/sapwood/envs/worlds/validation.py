"""Mistakes in a world's definition, which are refused before anything is played."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

from sapwood.core.env import Tool
from sapwood.core.errors import InputError, suggest
from sapwood.envs.worlds.definitions import Claim, Template
from sapwood.envs.worlds.diff import tables
from sapwood.envs.worlds.filling import fillings, parsed
from sapwood.envs.worlds.goals import goal_of, sql_of
from sapwood.envs.worlds.images import Image, after, query


def validate(
    image: Image,
    tools: Sequence[Tool],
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
        _validate_template(template, image, tools, ignored)
    for claim in claims:
        _validate_claim(claim, image, tools)


def _validate_template(
    template: Template, image: Image, tools: Sequence[Tool], ignored: Collection[str]
) -> None:
    owner = f"template {template.name}"
    _require_list(template.solution, str, f"the solution of {owner}")
    _require_known(template.ignored, image, owner)
    if bool(template.required or template.answer) == bool(template.forbidden):
        raise InputError(f"In {owner}, give `required`, `answer` or both, or else `forbidden`.", "tasks")
    if template.most < 1:
        raise InputError(f"In {owner}, `most` is {template.most}. Give 1 or more.", "tasks")
    first = fillings(template, image)[0]
    first.task()
    goal_of(template, first.values, image, ignored)
    for line in filter(None, [*template.solution, template.forbidden]):
        first.call(line, tools)


def _validate_claim(claim: Claim, image: Image, tools: Sequence[Tool]) -> None:
    owner = f"the claim {claim.says!r}"
    _require_list(claim.actions, str, f"the actions of {owner}")
    if not (claim.refused or claim.holds or claim.never or claim.shows or claim.hides):
        raise InputError(
            f"Nothing can fail in {owner}. Give it `refused`, `holds`, `never`, `shows` or `hides`.", "tasks"
        )
    if (claim.shows or claim.hides) and not claim.actions:
        raise InputError(f"In {owner}, there is no result to look at. Give it `actions`.", "tasks")
    for line in claim.calls:
        parsed(line, tools, owner)
    with sql_of(owner, "setup"):
        start = after(image, claim.setup)
    for field in ("holds", "never", "shows", "hides"):
        with sql_of(owner, field):
            query(start, getattr(claim, field) or "SELECT 1")


def _require_known(ignored: Collection[str], image: Image, owner: str) -> None:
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
