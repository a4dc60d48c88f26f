"""The repairs of a world that need no language model."""

import re
from collections.abc import Iterator

from sapwood.config.patches import Patch, TemplatePatch
from sapwood.evolve.worlds.inspection import Inspection
from sapwood.worlds.checks.audit import Fault
from sapwood.worlds.definitions import Template


def rule_based_patches(fault: Fault, inspection: Inspection) -> Iterator[tuple[str, Patch]]:
    """Yield the patches that might repair a fault, each after its reason."""
    world = inspection.world
    template = inspection.template_of(fault)
    if fault.culprit == "tool":
        invariants = [claim for claim in world.claims if claim.is_invariant]
        unenforced = tuple(claim.says for claim in invariants if claim not in world._enforced)
        if unenforced:
            yield "Refuse any call that breaks an invariant.", Patch(enforce=unenforced)
    elif template and fault.culprit == "verifier" and (template.allowed or template.ignored):
        strict = TemplatePatch(name=template.name, allowed="", ignored=())
        yield f"Let no other change pass in {template.name!r}.", Patch(templates=(strict,))
    elif template and fault.culprit == "task text":
        yield from _fuller_requests(template)


def _fuller_requests(template: Template) -> Iterator[tuple[str, Patch]]:
    """Add to the request the columns that its calls need and that it does not mention."""
    used = re.findall(r"\{(\w+)\}", " ".join([*template.solution, template.forbidden]))
    missing = list(dict.fromkeys(name for name in used if f"{{{name}}}" not in template.request))
    # Each is tried alone first, so that the request gives away no more than it must.
    choices = [[name] for name in missing]
    if len(missing) > 1:
        choices.append(missing)
    for columns in choices:
        request = template.request + "".join(f" The {name} is {{{name}}}." for name in columns)
        reason = f"Tell the {' and the '.join(columns)} in the request of {template.name!r}."
        yield reason, Patch(templates=(TemplatePatch(name=template.name, request=request),))
