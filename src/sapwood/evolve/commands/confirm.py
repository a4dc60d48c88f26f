"""`sapwood doctor --confirm`: go back to before the onset, and train with and without each leading fix."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from sapwood.core.errors import InputError
from sapwood.doctor import Diagnosis, diagnose
from sapwood.evolve.commands.gate import Changes, GateReport, gate_from
from sapwood.evolve.experiments.start_point import StartPoint
from sapwood.runs.archive import run_folder_in
from sapwood.runs.folder import RunFolder

log = logging.getLogger(__name__)

MAX_FIXES = 3


@dataclass(frozen=True)
class Confirmation:
    """A run's diagnosis, and the gate's decision on each fix that was tested."""

    diagnosis: Diagnosis
    fixes: dict[str, Changes]  # by the finding's id, or by the name that the user gave
    untested: tuple[str, ...]  # the causes whose fix is no setting
    from_step: int
    steps: int
    gate: GateReport | None  # None if there was nothing to test


def confirm(
    path: str | Path,
    *,
    fixes: Mapping[str, Changes] | None = None,
    overrides: Changes | None = None,
    steps: int | None = None,
    seeds: int | None = None,
    dry_run: bool = False,
) -> Confirmation:
    """Diagnose a Sapwood run, and test the fixes of its causes, and any `fixes` of your own, at the gate.

    `overrides` apply to every arm. Nothing is written, in the run's folder or elsewhere.
    """
    folder = RunFolder(run_folder_in(Path(path).expanduser()))
    diagnosis = diagnose(path)
    if not folder.holds_run:
        raise InputError(f"--confirm trains, so it needs the folder of a Sapwood run, which {path} is not.")
    if folder.manifest().attempts[-1].served:
        raise InputError(
            f"--confirm plays, and {path} was played by an outside agent. Name it in harness.function."
        )
    if steps is not None and steps < 1:
        raise InputError("--steps must be 1 or more.")

    # Fixing a cause should remove its effects, so only the causes are tested.
    causes = [
        finding for finding in diagnosis.findings if finding.severity != "info" and not finding.caused_by
    ]
    fixable = [finding for finding in causes if finding.settings][:MAX_FIXES]
    all_fixes = {finding.id: finding.settings for finding in fixable} | dict(fixes or {})

    # All fixes share one baseline, so they all start before the earliest onset.
    onset = min((finding.onset_step or 1 for finding in fixable or causes), default=1)
    start = StartPoint.before(onset, folder)
    steps = steps or start.steps_to_reproduce(onset, diagnosis.steps)

    report = None
    if all_fixes:
        _announce(all_fixes, start, steps, onset)
        report = gate_from(
            start,
            folder.recipe,
            all_fixes,
            overrides=overrides or {},
            steps=steps,
            budget=seeds,
            dry_run=dry_run,
        )
    return Confirmation(
        diagnosis=diagnosis,
        fixes=all_fixes,
        untested=tuple(finding.id for finding in causes if not finding.settings),
        from_step=start.step,
        steps=steps,
        gate=report,
    )


def _announce(fixes: Mapping[str, Changes], start: StartPoint, steps: int, onset: int) -> None:
    if start.step + steps < onset:
        log.warning(
            "The last checkpoint before the onset at step %d is of step %d, so %d steps will not reach it. "
            "Raise --steps.",
            onset,
            start.step,
            steps,
        )
    log.info("Testing %s for %d steps, from step %d.", ", ".join(fixes), steps, start.step)
