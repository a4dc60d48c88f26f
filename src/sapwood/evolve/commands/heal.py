"""`sapwood train --heal`: at a fault, go back, and go on with a fix that passes the gate."""

import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sapwood.chat.response_cache import CALLS_FILE, ResponseCache
from sapwood.config.loader import amended, load_recipe, with_stored_tasks
from sapwood.config.settings import Recipe
from sapwood.core.errors import InputError, RunError
from sapwood.core.finding import Finding
from sapwood.doctor.live import LiveDoctor
from sapwood.evolve.collapse_monitor import CollapseMonitor, Undone
from sapwood.evolve.describe import describe_candidate
from sapwood.evolve.experiments.start_point import StartPoint
from sapwood.evolve.proposers.rules import has_fix
from sapwood.evolve.search import Search
from sapwood.runs.archive import Archive, Candidate
from sapwood.runs.folder import RunFolder
from sapwood.runs.records import Summary
from sapwood.train.progress import OnStep, Pause, StepReport
from sapwood.train.resume import check_folder

log = logging.getLogger(__name__)

PATIENCE = 3  # looks in a row with a critical finding: a sound run can have a bad step or two


@dataclass(frozen=True)
class Healing:
    summary: Summary
    changes: dict[str, Any]  # to the recipe, by dotted key
    candidates: tuple[Candidate, ...]
    rollouts: int  # of the search
    findings: tuple[Finding, ...]  # that still stand, by the training episodes alone


class Unhealed(RunError):
    """A critical finding stands, and no fix passed the gate."""


def heal(
    recipe: str | Path,
    *,
    overrides: Mapping[str, Any] | None = None,
    out: str | Path | None = None,
    resume: bool = False,
    on_step: OnStep | None = None,
) -> Healing:
    """Train as `sapwood.train.train` does, and mend the faults that the doctor finds on the way.

    Raises `InputError` for what cannot be run, and `RunError` for a critical fault that nothing mends.
    """
    started, settings = time.monotonic(), load_recipe(recipe, overrides)
    if not settings.evolve.trains_at_the_gate:
        raise InputError("--heal trains the model at the gate. Leave out evolve.frozen, and evolve.steps=0.")
    folder = RunFolder.named(out, Path(recipe).stem, resume=resume)
    settings = with_stored_tasks(settings, folder.recipe)
    check_folder(folder, _as_stored(settings, folder), resume=resume)
    with folder.locked(), ResponseCache(folder.path / CALLS_FILE, settings.evolve.spend).activated():
        search = Search(settings, folder.path)
        archive = search.archive
        watch = CollapseMonitor(search, folder)
        watch.finish_undoing()
        if not folder.summary():
            _take_up(search, folder)
        summary = _train_to_the_end(search, folder, watch, on_step)
        findings = tuple(LiveDoctor(folder, blind=True).findings())
    summary = replace(summary, seconds=time.monotonic() - started)
    return Healing(summary, archive.changes, tuple(archive.candidates), archive.rollouts, findings)


def _take_up(search: Search, folder: RunFolder) -> None:
    """The last search, if it has no winner yet. One that was over plays nothing."""
    for last in search.archive.rounds[-1:]:
        if any(candidate.verdict == "undone" for candidate in last.candidates):
            return
        origin = StartPoint.before(last.step + 1, folder)
        if last.parent == search.archive.winner and origin.step == last.step:
            search.run(origin, last.steps, LiveDoctor(folder, blind=True).findings())


def _train_to_the_end(
    search: Search, folder: RunFolder, watch: CollapseMonitor, on_step: OnStep | None
) -> Summary:
    archive, is_given_up = search.archive, False
    while True:
        recipe = search.winner
        if archive.lineage and not _has_the_winner(folder, archive):
            folder.roll_back(step := archive.lineage[-1][0].step, recipe)
            log.info("Going on from step %d with candidate %d.", step, archive.winner)
        monitor = _Monitor(folder, archive, on_step)
        try:
            if recipe.steps in folder.checkpoints() and not (is_given_up or folder.summary()):
                watch.check()
                monitor.look_back(recipe.steps)  # an interruption may have come after the last step
            return watch.train(recipe, on_step if is_given_up else monitor)
        except Undone:
            is_given_up = False
            continue
        except RunError as error:  # a run may also stop of itself, as when its gradients are not finite
            if not (
                isinstance(error, Pause) or (monitor.step < recipe.steps and _critical(monitor.findings))
            ):
                raise
        parent, findings = archive.winner, monitor.findings
        origin = StartPoint.before(onset := _onset(findings), folder)
        log.warning("Healing %s, from the weights of step %d.", findings[0].id, origin.step)
        search.run(origin, recipe.evolve.steps or origin.steps_past(onset, recipe.steps), findings)
        if (is_given_up := archive.winner == parent) and monitor.step < recipe.steps:
            raise _unhealed(findings, monitor.step, archive, folder)


class _Monitor:
    """Pauses the run for a critical finding that lasts, and at its last step for any that has a fix."""

    def __init__(self, folder: RunFolder, archive: Archive, on_step: OnStep | None) -> None:
        self._folder, self._on_step = folder, on_step
        self._watch: LiveDoctor | None = None
        self._treated = {name for one in archive.rounds for name in one.findings}
        # A fix has as long to work as it had at the gate.
        self._grace = max((one.step + one.steps for one, _ in archive.lineage[-1:]), default=0)
        self._streak, self.step, self.findings = 0, 0, list[Finding]()

    def __call__(self, report: StepReport) -> None:
        if self._on_step:
            self._on_step(report)
        if self._watch:
            self._watch.add(report.step, report.metrics)
        self._watch, self.step = self._watch or LiveDoctor(self._folder, blind=True), report.step
        if report.step == report.steps:
            self.look_back(report.step)
        elif (findings := self._watch.findings_if_due(report.step)) is not None:
            self.findings, self._streak = findings, self._streak + 1 if _critical(findings) else 0
            if self._streak >= PATIENCE and report.step > self._grace:
                self._folder.pin_checkpoint_before(_onset(findings))
                raise Pause

    def look_back(self, last: int) -> None:
        self.step, self.findings = last, (self._watch or LiveDoctor(self._folder, blind=True)).findings()
        if any(has_fix(finding) and finding.id not in self._treated for finding in self.findings):
            raise Pause


def _onset(findings: Sequence[Finding]) -> int:
    """Of the leading cause. That of another finding may lie in an early hard patch that passed."""
    urgent = [one for one in findings if one.severity == "critical"] or list(filter(has_fix, findings))
    cause = urgent[0].caused_by or urgent[0].id
    return next((one.onset_step or 1 for one in findings if one.id == cause), 1)


def _critical(findings: Sequence[Finding]) -> bool:
    return any(finding.severity == "critical" for finding in findings)


def _has_the_winner(folder: RunFolder, archive: Archive) -> bool:
    stored = load_recipe(folder.recipe)
    return all(amended(stored, winner.changes) == stored for _, winner in archive.lineage[-1:])


def _as_stored(settings: Recipe, folder: RunFolder) -> Recipe:
    """With the changes that the folder's recipe has. A kill may have come while that was to change."""
    if not (folder.holds_run and (archive := Archive.of(folder.path))):
        return settings
    if _has_the_winner(folder, archive):
        return archive.applied_to(settings)
    _, first_missing = (archive.being_undone or archive.lineage[-1:])[0]
    return archive.applied_to(settings, before=first_missing)


def _unhealed(findings: Sequence[Finding], step: int, archive: Archive, folder: RunFolder) -> Unhealed:
    cause, tried = findings[0], [one for one in archive.candidates if one.parent == archive.winner]
    lines = [
        f"Stopped after step {step} for {cause.id}: {cause.evidence} {cause.fix}",
        *(f"Earlier, at step {one.step}: {describe_candidate(adopted)}" for one, adopted in archive.lineage),
        "No fix passed the gate:"
        if tried
        else "No setting or layer was tried: none fits, or evolve.rollouts is too low.",
        *(f"  {describe_candidate(candidate)}" for candidate in tried),
        f"To go on all the same: sapwood train {folder.recipe} --out {folder.path} --resume",
    ]
    return Unhealed("\n".join(lines), cause.part)
