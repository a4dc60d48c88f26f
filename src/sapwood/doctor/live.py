"""The doctor during training: the same detectors, after each step."""

import logging
from collections.abc import Mapping

from sapwood.core.finding import Finding
from sapwood.doctor.diagnosis import examine
from sapwood.doctor.run_stats import RunStats
from sapwood.doctor.tallies.episodes import EpisodeTally
from sapwood.logs.episodes import read_episodes
from sapwood.logs.own_runs import learner_metrics, open_run_log
from sapwood.runs.folder import RunFolder

log = logging.getLogger(__name__)

# A check takes longer as the run grows. After so many steps, it waits for a fiftieth of the run so far.
CHECKED_EVERY_STEP = 50


class LiveDoctor:
    """Diagnoses a run as it grows. It reads the folder as `sapwood doctor` does, so the two agree."""

    def __init__(self, folder: RunFolder, *, blind: bool = False) -> None:
        """Take up the run in `folder`. If `blind`, no finding owes anything to the held-out tasks."""
        self._blind = blind
        self._folder = folder
        self._log = open_run_log(folder.path)
        self._metrics = list(self._log.metrics)
        self._tally = EpisodeTally()
        for rollout in self._log.rollouts():  # of a run that is resumed
            self._tally.add(rollout)
        self._warned: set[str] = set()
        self._next_check = 0

    def add(self, step: int, metrics: Mapping[str, float | None]) -> None:
        """Take in a step that has been written to the folder."""
        self._metrics.append(learner_metrics(step, metrics))
        for rollout in read_episodes(self._folder.episodes_path(step), self._log.notes):
            self._tally.add(rollout)

    def findings(self) -> list[Finding]:
        """Return the warnings and critical findings, the likeliest cause first."""
        stats = RunStats(self._metrics, self._tally, self._log.success_channel)
        if self._blind:
            stats.curves.pop("held_out", None)
        return [finding for finding in examine(self._log, stats).findings if finding.severity != "info"]

    def findings_if_due(self, step: int) -> list[Finding] | None:
        """Return the findings, or None if it is too soon after the last check."""
        if step < self._next_check:
            return None
        self._next_check = step + 1 + step // CHECKED_EVERY_STEP
        return self.findings()

    def warn(self, step: int) -> list[Finding]:
        """Log each finding the first time that it is made, and return those."""
        new = [finding for finding in self.findings_if_due(step) or () if finding.id not in self._warned]
        for finding in new:
            self._warned.add(finding.id)
            if finding.caused_by:
                log.warning("%s, from %s: %s", finding.id, finding.caused_by, finding.evidence)
            else:
                log.warning("%s (%s): %s %s", finding.id, finding.part, finding.evidence, finding.fix)
        return new
