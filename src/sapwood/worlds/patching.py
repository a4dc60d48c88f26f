"""Applying `env.patches` to a world that has just been made."""

import functools
from collections.abc import Sequence
from dataclasses import replace

from sapwood.config.patches import Patch, TemplatePatch
from sapwood.core.errors import InputError, suggest
from sapwood.envs.tools import ToolFunction, describe_tool
from sapwood.worlds.definitions import Claim, Template
from sapwood.worlds.sandbox_tools import stand_ins
from sapwood.worlds.world import World, refuse_taken_names


def apply(patches: Sequence[Patch], world: World) -> None:
    world._patches = patches
    for patch in patches:
        world.instructions = patch.instructions or world.instructions
        world.claims = [*world.claims, *(Claim(**dict(claim)) for claim in patch.claims)]
        for changes in patch.templates:
            world.templates = _with(changes, world.templates)
        if patch.code:
            world._functions = {**world._functions, **_tools_of(patch.code)}
            world.tools = [function.tool for function in world._functions.values()]
        world._enforced = [*world._enforced, *(_invariant(says, world.claims) for says in patch.enforce)]


def _with(changes: TemplatePatch, templates: Sequence[Template]) -> list[Template]:
    fields = changes.model_dump(exclude_none=True)
    names = [one.name for one in templates]
    if changes.name in names:
        return [replace(one, **fields) if one.name == changes.name else one for one in templates]
    if not (changes.rows and changes.request):
        raise InputError(
            f"A patch names the template {changes.name!r:.60}. A new one needs `rows` and `request`. "
            + suggest(changes.name, names) * bool(names),
            "tasks",
        )
    return [*templates, Template(**fields)]


def _invariant(says: str, claims: Sequence[Claim]) -> Claim:
    invariants = {claim.says: claim for claim in claims if claim.is_invariant}
    if says not in invariants:
        mend = suggest(says, invariants) if invariants else "Add a claim that has only `never`."
        raise InputError(f"A patch enforces {says!r:.80}, which is no invariant. {mend}", "tasks")
    return invariants[says]


@functools.lru_cache(maxsize=64)
def _tools_of(code: str) -> dict[str, ToolFunction]:
    tools = {method.__name__: describe_tool(method, is_method=True) for method in stand_ins(code)}
    refuse_taken_names(tools)
    return tools
