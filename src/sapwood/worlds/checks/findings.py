"""A world's faults, as the findings of `check`."""

from collections.abc import Iterable

from sapwood.core.errors import Part
from sapwood.core.finding import Finding
from sapwood.envs.checks.checker import EnvChecker
from sapwood.worlds.checks.audit import Fault, WorldAudit

_MENDS: dict[str, tuple[Part, str]] = {
    "data": ("state", "Mend those rows, or the set-up that makes them."),
    "tool": ("state", "Mend the tool, or the claim if that is wrong."),
    "task text": (
        "tasks",
        "Say in the request what the goal needs, or narrow the template's `rows`.",
    ),
    "verifier": (
        "verifier",
        "Mend the template's goal, or its solution if that is wrong.",
    ),
}
_MEASURES = {
    "claims": ("claims", "the world has none"),
    "rules": ("rules enforced", "no claim has `refused`"),
    "views": ("coherent views", "no claim acts with one tool, and has `shows` or `hides` of another"),
    "workflows": ("earlier steps limit later ones", "in no claim do the actions decide what is refused"),
    "grading": ("grading from state", "no task has a solution that works"),
}


def add_findings(audit: WorldAudit, checker: EnvChecker) -> None:
    depth = audit.depth
    findings = as_findings(depth.faults, checker.label)
    # These say whose fault it is that a reference fails, and so take the place of the findings that it does.
    explained = {name for finding in findings for name in finding.tasks}
    checker.findings[:] = [
        finding
        for finding in checker.findings
        if finding.id not in ("broken_tasks", "broken_tool") or not set(finding.tasks) <= explained
    ] + findings
    for key, (check, lack) in _MEASURES.items():
        if not (share := getattr(depth, key)).of:
            checker.mark_skipped(check, lack)
        elif share.passed == share.of:
            checker.mark_passed(check)
    if audit.untried:
        checker.mark_skipped(f"the effect of {', '.join(audit.untried)}", "no solution or claim uses them")
    elif not depth.dead_tools and not depth.dead_parameters:
        checker.mark_passed("tools and parameters have effects")


def as_findings(faults: Iterable[Fault], label: str) -> list[Finding]:
    prefix, folder = (f"{label}: ", f"{label}/") if label else ("", "")
    return [
        Finding(
            _id_of(fault),
            _MENDS[fault.culprit][0],
            "critical" if fault.is_certain else "warning",
            f"{prefix}The {fault.culprit} is at fault. {fault.evidence.rstrip('.')}.",
            _MENDS[fault.culprit][1],
            tuple(folder + name for name in fault.tasks),
        )
        for fault in faults
    ]


def _id_of(fault: Fault) -> str:
    if fault.is_shallow:
        return "shallow_env"
    return "broken_tool" if fault.culprit == "tool" else "broken_tasks"
