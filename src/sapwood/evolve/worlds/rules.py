"""The repairs that need no language model."""

import re
from collections.abc import Iterator

from sapwood.config.patches import Patch, TemplatePatch
from sapwood.evolve.worlds.inspection import Inspection
from sapwood.worlds.checks.audit import Fault
from sapwood.worlds.definitions import Template


def mends(fault: Fault, found: Inspection) -> Iterator[tuple[str, Patch]]:
    """Each with its reason."""
    world, template = found.world, template_of(fault, found)
    if fault.culprit == "tool":
        if loose := [one.says for one in world.claims if one.is_invariant and one not in world._enforced]:
            yield "Refuse any call that breaks an invariant.", Patch(enforce=tuple(loose))
    elif template and fault.culprit == "verifier" and (template.allowed or template.ignored):
        strict = TemplatePatch(name=template.name, allowed="", ignored=())
        yield f"Let no other change pass in {template.name!r}.", Patch(templates=(strict,))
    elif template and fault.culprit == "task text":
        used = re.findall(r"\{(\w+)\}", " ".join([*template.solution, template.forbidden]))
        untold = list(dict.fromkeys(name for name in used if f"{{{name}}}" not in template.request))
        for columns in [*([name] for name in untold), *[untold] * (len(untold) > 1)]:
            request = template.request + "".join(f" The {name} is {{{name}}}." for name in columns)
            reason = f"Tell the {' and the '.join(columns)} in the request of {template.name!r}."
            yield reason, Patch(templates=(TemplatePatch(name=template.name, request=request),))


def template_of(fault: Fault, found: Inspection) -> Template | None:
    names = [found.tasks[name].data["template"] for name in fault.tasks[:1]]
    return next((template for template in found.world.templates if template.name in names), None)
