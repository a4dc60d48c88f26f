"""The same detectors, after each step of a run."""

import logging
from collections.abc import Mapping

from sapwood.core.finding import Finding
from sapwood.doctor.diagnosis import examine
from sapwood.doctor.run_stats import RunStats
from sapwood.doctor.tallies.episodes import Tally
from sapwood.logs.episodes import read_episodes
from sapwood.logs.own import learner_reading, open_run
from sapwood.runs.folder import RunFolder

log = logging.getLogger(__name__)

LOOKS = 50  # after so many steps, it looks once in every fiftieth of the run so far


class LiveDoctor:
    """It reads the folder as `sapwood doctor` would, so the two cannot disagree."""

    def __init__(self, folder: RunFolder, *, blind: bool = False) -> None:
        """If `blind`, no finding owes anything to the held-out tasks."""
        self._blind = blind
        self._folder = folder
        self._log = open_run(folder.path)
        self._tally = Tally()
        self._readings = list(self._log.readings)
        for rollout in self._log.rollouts():  # of a run that is resumed
            self._tally.add(rollout)
        self._told: set[str] = set()
        self._next_look = 0

    def add(self, step: int, metrics: Mapping[str, float | None]) -> None:
        self._readings.append(learner_reading(step, metrics))
        for rollout in read_episodes(self._folder.episodes_path(step), self._log.notes):
            self._tally.add(rollout)

    def findings(self) -> list[Finding]:
        """Warnings and worse, the likeliest cause first."""
        chart = RunStats(self._readings, self._tally, self._log.success_channel)
        if self._blind:
            chart.curves.pop("held_out", None)
        return [finding for finding in examine(self._log, chart).findings if finding.severity != "info"]

    def findings_if_due(self, step: int) -> list[Finding] | None:
        """The findings, if it is time for that."""
        if step < self._next_look:
            return None
        self._next_look = step + 1 + step // LOOKS
        return self.findings()

    def warn(self, step: int) -> list[Finding]:
        """Of each finding once. Returns the new ones."""
        new = [finding for finding in self.findings_if_due(step) or () if finding.id not in self._told]
        for finding in new:
            self._told.add(finding.id)
            if finding.caused_by:
                log.warning("%s, from %s: %s", finding.id, finding.caused_by, finding.evidence)
            else:
                log.warning("%s (%s): %s %s", finding.id, finding.part, finding.evidence, finding.fix)
        return new
