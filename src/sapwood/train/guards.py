"""Watching a run's steps for what wastes it without raising an error."""

import logging
from collections.abc import Sequence

from sapwood.core.episode import LIMITS, Episode
from sapwood.core.errors import RunError
from sapwood.train.metrics import Metrics

log = logging.getLogger(__name__)

MAX_UNSCORED_STEPS = 3
MAX_FLAT_STEPS = 5
TRUNCATED_SHARE = 0.5
LOGPROB_GAP = 0.1
_SETTING = dict(zip(LIMITS, ("max_turn_tokens", "max_turns", "max_context_tokens"), strict=True))


class NothingScored(RunError):
    def __init__(self, episodes: Sequence[Episode], where: str) -> None:
        failure = episodes[-1].failure
        assert failure is not None
        super().__init__(
            f"No episode {where} could be scored. The last failed in the {failure.part}: {failure.summary}. "
            "Mend that, then pass --resume.",
            failure.part,
        )


class Guards:
    def __init__(self) -> None:
        self._warned: set[str] = set()
        self._unscored_steps = 0
        self._flat_steps = 0

    def check(self, episodes: Sequence[Episode], metrics: Metrics) -> None:
        self._unscored_steps = 0 if any(episode.score for episode in episodes) else self._unscored_steps + 1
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
        if (gap := metrics["logprob_gap/mean"] or 0) > LOGPROB_GAP:
            self._warn_once(
                "gap",
                f"The sampler's and the learner's log-probs differ by {gap:.2f} on average. "
                "Try model.dtype=float32 or model.layout=flat.",
            )
        if metrics["update/skipped"]:
            log.warning("Step %s's gradient was not finite, so its update was skipped.", metrics["step"])

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            log.warning("%s", message)
