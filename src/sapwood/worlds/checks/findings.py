"""A world's faults, as the findings of `check`."""

from collections.abc import Iterable

from sapwood.core.errors import Part
from sapwood.core.finding import Finding
from sapwood.envs.checks.checker import EnvChecker
from sapwood.worlds.checks.audit import Fault, WorldAudit

# For each culprit, the part of a run that it belongs to, and what to do.
_FIXES: dict[str, tuple[Part, str]] = {
    "data": ("state", "Fix those rows, or the set-up that makes them."),
    "tool": ("state", "Fix the tool, or the claim if that is wrong."),
    "task text": ("tasks", "Say in the request what the goal needs, or narrow the template's `rows`."),
    "verifier": ("verifier", "Fix the template's goal, or its solution if that is wrong."),
}
# For each share of `Depth`, the name of its check, and the reason to skip it if there is nothing to count.
_CHECKS = {
    "claims": ("claims", "the world has none"),
    "rules": ("rules enforced", "no claim has `refused`"),
    "views": ("coherent views", "no claim acts with one tool, and has `shows` or `hides` of another"),
    "workflows": ("earlier steps limit later ones", "in no claim do the actions decide what is refused"),
    "grading": ("grading from state", "no task has a solution that works"),
}


def add_findings(audit: WorldAudit, checker: EnvChecker) -> None:
    """Add the audit's faults to the checker's findings, and mark its checks as passed or skipped."""
    depth = audit.depth
    findings = as_findings(depth.faults, checker.label)
    explained_tasks = {task_id for finding in findings for task_id in finding.tasks}

    def is_superseded(finding: Finding) -> bool:
        """Return whether it only says that a reference fails, where the audit says whose fault that is."""
        return finding.id in ("broken_tasks", "broken_tool") and set(finding.tasks) <= explained_tasks

    kept = [finding for finding in checker.findings if not is_superseded(finding)]
    checker.findings[:] = kept + findings

    for field, (check, reason_to_skip) in _CHECKS.items():
        share = getattr(depth, field)
        if not share.of:
            checker.mark_skipped(check, reason_to_skip)
        elif share.passed == share.of:
            checker.mark_passed(check)
    if audit.untried:
        checker.mark_skipped(f"the effect of {', '.join(audit.untried)}", "no solution or claim uses them")
    elif not depth.dead_tools and not depth.dead_parameters:
        checker.mark_passed("tools and parameters have effects")


def as_findings(faults: Iterable[Fault], label: str) -> list[Finding]:
    """Turn faults into findings. `label` names the world in a mix, and is otherwise empty."""
    evidence_prefix = f"{label}: " if label else ""
    task_prefix = f"{label}/" if label else ""
    findings = []
    for fault in faults:
        part, fix = _FIXES[fault.culprit]
        findings.append(
            Finding(
                id=_id_of(fault),
                part=part,
                severity="critical" if fault.is_certain else "warning",
                evidence=f"{evidence_prefix}The {fault.culprit} is at fault. {fault.evidence.rstrip('.')}.",
                fix=fix,
                tasks=tuple(task_prefix + task_id for task_id in fault.tasks),
            )
        )
    return findings


def _id_of(fault: Fault) -> str:
    if fault.is_shallow:
        return "shallow_env"
    return "broken_tool" if fault.culprit == "tool" else "broken_tasks"
