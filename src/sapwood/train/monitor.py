"""Watching a run's steps for what wastes it without raising an error."""

import logging
from collections.abc import Sequence

from sapwood.config.settings import Recipe
from sapwood.core.episode import Episode
from sapwood.core.errors import RunError, suggest
from sapwood.core.metrics import Metrics
from sapwood.doctor.live import LiveDoctor
from sapwood.rollout.outcomes import NothingScored
from sapwood.runs.folder import RunFolder

log = logging.getLogger(__name__)

MAX_UNSCORED_STEPS = 3
MAX_IDLE_STEPS = 5
CHANNEL_STEPS = 5


class RunMonitor:
    """The doctor, and what only the recipe can show."""

    def __init__(self, recipe: Recipe, folder: RunFolder) -> None:
        self._settings, self._folder = recipe.doctor, folder
        self._watch = LiveDoctor(folder) if recipe.doctor.live else None
        self._weighed = {name for member in recipe.env.members.values() for name in member.channels}
        self._channels: set[str] = set()
        self._scored_steps = self._unscored_steps = self._idle_steps = self._starved_steps = 0
        self._warned: set[str] = set()

    def check(self, step: int, episodes: Sequence[Episode], metrics: Metrics, *, lost: bool) -> None:
        self._unscored_steps = self._unscored_steps + 1 if lost else 0
        if self._unscored_steps == MAX_UNSCORED_STEPS:
            raise NothingScored(episodes, f"in {MAX_UNSCORED_STEPS} steps")
        self._consult(step, metrics)
        self._check_signal(metrics)
        self._check_channels(episodes)
        if metrics.get("auxiliary/loss", 0) is None:
            self._warn_once("The auxiliary objective found nothing to predict in a step's episodes.")
        if metrics["update/skipped"]:
            log.warning("Step %d's gradient was not finite, so its update was skipped.", step)

    def _consult(self, step: int, metrics: Metrics) -> None:
        if not self._watch:
            return
        try:
            self._watch.add(step, metrics)
            for finding in self._watch.warn(step):
                self._folder.pin_checkpoint_before(finding.onset_step or 0)
        except Exception as error:  # a fault in the doctor must not cost the run
            log.warning("The doctor failed at step %d, and watches no more: %r", step, error)
            self._watch = None

    def _check_signal(self, metrics: Metrics) -> None:
        tied, has_critic = metrics["groups/flat"] == 1, "critic/loss" in metrics
        idle = not (metrics["update/count"] or tied or has_critic)
        self._idle_steps = self._idle_steps + 1 if idle else 0
        if self._idle_steps == MAX_IDLE_STEPS:
            self._warn_once(
                f"For {MAX_IDLE_STEPS} steps nothing has reached an update. "
                "Some plans and credit rules read success alone, and need some. Try algorithm.name=grpo."
            )
        self._starved_steps = 0 if metrics["episodes/with_signal"] else self._starved_steps + 1
        if self._starved_steps == self._settings.stop_after:
            causes = (self._watch or LiveDoctor(self._folder)).findings()[:1]
            raise RunError(
                f"No episode has had an advantage for {self._starved_steps} steps (doctor.stop_after). "
                + "".join(f"{cause.id}: {cause.evidence} {cause.fix} " for cause in causes)
                + f"`sapwood doctor {self._folder.path}` says more.",
                causes[0].part if causes else "algorithm",
            )

    def _check_channels(self, episodes: Sequence[Episode]) -> None:
        if scored := [channels for episode in episodes if (channels := episode.channels)]:
            self._channels.update(*scored)
            self._scored_steps += 1
            if self._scored_steps == CHANNEL_STEPS:
                for name in sorted(self._weighed - self._channels):
                    nearest = suggest(name, self._channels)
                    log.warning("env.channels weighs %s, which no episode has had yet. %s", name, nearest)

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning("%s", message)
