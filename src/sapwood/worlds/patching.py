"""The templates, invariants and tools that `env.patches` give a world."""

import functools
from collections.abc import Sequence
from dataclasses import replace

from sapwood.config.patches import TemplatePatch
from sapwood.core.errors import InputError, suggest
from sapwood.envs.tools import ToolFunction, describe_tool
from sapwood.worlds.definitions import Claim, Template
from sapwood.worlds.sandbox_tools import stand_ins


def patched_templates(changes: TemplatePatch, templates: Sequence[Template]) -> list[Template]:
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


def find_invariant(says: str, claims: Sequence[Claim]) -> Claim:
    invariants = {claim.says: claim for claim in claims if claim.is_invariant}
    if says not in invariants:
        mend = suggest(says, invariants) if invariants else "Add a claim that has only `never`."
        raise InputError(f"A patch enforces {says!r:.80}, which is no invariant. {mend}", "tasks")
    return invariants[says]


@functools.lru_cache(maxsize=64)
def tools_in(code: str) -> dict[str, ToolFunction]:
    return {method.__name__: describe_tool(method, is_method=True) for method in stand_ins(code)}
