"""The templates, invariants and tools that `env.patches` give a world."""

import functools
from collections.abc import Sequence
from dataclasses import replace

from sapwood.config.patches import TemplatePatch
from sapwood.core.errors import InputError, suggest
from sapwood.envs.tools import ToolFunction, describe_tool
from sapwood.worlds.definitions import Claim, Template
from sapwood.worlds.sandbox_tools import tool_stubs


def patched_templates(patch: TemplatePatch, templates: Sequence[Template]) -> list[Template]:
    """Return the templates with one of them changed, or with a new one at the end."""
    fields = patch.model_dump(exclude_none=True)
    names = [template.name for template in templates]
    if patch.name in names:
        return [
            replace(template, **fields) if template.name == patch.name else template for template in templates
        ]
    if not (patch.rows and patch.request):
        hint = suggest(patch.name, names) if names else ""
        raise InputError(
            f"A patch names the template {patch.name!r:.60}. A new one needs `rows` and `request`. {hint}",
            "tasks",
        )
    return [*templates, Template(**fields)]


def find_invariant(says: str, claims: Sequence[Claim]) -> Claim:
    """Return the invariant that a patch's `enforce` names."""
    invariants = {claim.says: claim for claim in claims if claim.is_invariant}
    if says not in invariants:
        fix = suggest(says, invariants) if invariants else "Add a claim that has only `never`."
        raise InputError(f"A patch enforces {says!r:.80}, which is no invariant. {fix}", "tasks")
    return invariants[says]


@functools.lru_cache(maxsize=64)
def tools_in(code: str) -> dict[str, ToolFunction]:
    """Return the tools that a patch's code defines. They are cached, as every episode applies the patch."""
    return {stub.__name__: describe_tool(stub, is_method=True) for stub in tool_stubs(code)}
