"""Watching a run's steps for what wastes it without raising an error."""

import logging
from collections.abc import Sequence

from sapwood.core.episode import LIMITS, Episode
from sapwood.core.errors import RunError, suggest
from sapwood.recipes.settings import EnvSettings
from sapwood.train.progress import Metrics

log = logging.getLogger(__name__)

MAX_UNSCORED_STEPS = 3
MAX_FLAT_STEPS = 5
MAX_CONSTANT_STEPS = 5
TRUNCATED_SHARE = 0.5
LOGPROB_GAP = 0.1
_SETTING = dict(zip(LIMITS, ("max_turn_tokens", "max_turns", "max_context_tokens"), strict=True))


class NothingScored(RunError):
    def __init__(self, episodes: Sequence[Episode], where: str) -> None:
        failure = next(episode.failure for episode in reversed(episodes) if episode.failure)
        how_many = "Too few episodes" if any(episode.score for episode in episodes) else "No episode"
        super().__init__(
            f"{how_many} {where} could be scored. The last failed in the {failure.part}: {failure.summary}. "
            "Mend that. A training run then goes on with --resume.",
            failure.part,
        )


class Guards:
    def __init__(self, env: EnvSettings) -> None:
        self._weighed = {name for member in env.members.values() for name in member.channels}
        self._first_channels: list[dict[str, float]] = []
        self._scored_steps = 0
        self._warned: set[str] = set()
        self._unscored_steps = 0
        self._flat_steps = 0
        self._idle_steps = 0

    def check(self, episodes: Sequence[Episode], metrics: Metrics, *, lost: bool) -> None:
        self._unscored_steps = self._unscored_steps + 1 if lost else 0
        if self._unscored_steps == MAX_UNSCORED_STEPS:
            raise NothingScored(episodes, f"in {MAX_UNSCORED_STEPS} steps")
        for limit, setting in _SETTING.items():
            if (share := metrics[f"ended/{limit}"] or 0) >= TRUNCATED_SHARE:
                self._warn_once(
                    limit,
                    f"{share:.0%} of step {metrics['step']}'s episodes were cut short by harness.{setting}. "
                    "Cut episodes tend to tie, and ties teach nothing. If this lasts, raise it.",
                )
        self._flat_steps = self._flat_steps + 1 if metrics["groups/flat"] == 1 else 0
        if self._flat_steps == MAX_FLAT_STEPS and not metrics["groups/all_pass"]:
            self._warn_once(
                "flat",
                f"For {MAX_FLAT_STEPS} steps every group's rewards have tied, so nothing is being learnt. "
                "Add easier tasks or worked examples, or raise algorithm.group_size.",
            )
        idle = not (metrics["update/count"] or metrics["groups/flat"] == 1 or "critic/loss" in metrics)
        self._idle_steps = self._idle_steps + 1 if idle else 0
        if self._idle_steps == MAX_FLAT_STEPS:
            self._warn_once(
                "idle",
                f"For {MAX_FLAT_STEPS} steps nothing has reached an update. "
                "Some plans and credit rules read success alone, and need some. Try algorithm.name=grpo.",
            )
        if metrics.get("auxiliary/loss", 0) is None:
            self._warn_once(
                "auxiliary", "The auxiliary objective found nothing to predict in a step's episodes."
            )
        self._check_channels(episodes)
        if (gap := metrics["logprob_gap/mean"] or 0) > LOGPROB_GAP:
            self._warn_once(
                "gap",
                f"The sampler's and the learner's log-probs differ by {gap:.2f} on average. "
                "Try model.dtype=float32 or model.layout=flat.",
            )
        if metrics["update/skipped"]:
            log.warning("Step %s's gradient was not finite, so its update was skipped.", metrics["step"])

    def _check_channels(self, episodes: Sequence[Episode]) -> None:
        scored = [channels for episode in episodes if (channels := episode.channels)]
        if not scored or self._scored_steps == MAX_CONSTANT_STEPS:
            return
        self._first_channels += scored
        self._scored_steps += 1
        if self._scored_steps < MAX_CONSTANT_STEPS:
            return
        seen = set[str]().union(*self._first_channels)
        for name in sorted(self._weighed - seen):
            log.warning("env.channels weighs %s, which no episode has had yet. %s", name, suggest(name, seen))
        for name in sorted(seen - {"success"}):
            if len(values := {channels.get(name, 0.0) for channels in self._first_channels}) == 1:
                log.warning(
                    "The reward channel %s has been %g in every episode for %d steps, so it teaches nothing. "
                    "Check that the model can change it.",
                    *(name, *values, MAX_CONSTANT_STEPS),
                )

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            log.warning("%s", message)
