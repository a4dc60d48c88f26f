"""In a search, an episode that a harness breaks gets the lowest score.

Left unscored, as it is in training, it would let a harness gain by failing on the hard tasks.
"""

from collections.abc import Sequence
from dataclasses import replace

from sapwood.core.episode import Episode, Score
from sapwood.eval.evaluator import play_watched
from sapwood.evolve.experiments.outcomes import measure_of, outcomes_of
from sapwood.rollout.outcomes import NothingScored
from sapwood.rollout.task_order import RolloutRequest
from sapwood.runtime.agent import Agent
from sapwood.stats.gate import floor_of

HARNESS_ERROR = "harness_error"  # the channel that holds such an episode's reward


def penalize_harness_failures(episodes: Sequence[Episode], floor: float = 0.0) -> list[Episode]:
    """Give each of the harness's failures the lowest score. Any other failure is an outage, and has none.

    `floor` is the lowest reward of the arms that these episodes are compared with.
    """
    floor = floor_of([floor, *outcomes_of(episodes)])
    # If another arm has scored below 0, it goes by reward, and a success of 0 would not be the lowest.
    goes_by_success = measure_of(episodes) == "success" and floor == 0
    lowest = Score(0.0) if goes_by_success else Score(None, {HARNESS_ERROR: floor})
    return [
        replace(episode, score=lowest) if _is_harness_failure(episode) else episode for episode in episodes
    ]


def play_with_penalty(
    agent: Agent, requests: Sequence[RolloutRequest], temperature: float, floor: float = 0.0
) -> list[Episode]:
    """Play the requests, and penalize the harness's failures."""
    finished: list[Episode] = []
    try:
        episodes = play_watched(agent, requests, temperature, finished)
    except NothingScored:
        # A harness that breaks every episode has earned its score. An outage still stops the search.
        if not all(episode.score or _is_harness_failure(episode) for episode in finished):
            raise
        episodes = finished
    return penalize_harness_failures(episodes, floor)


def _is_harness_failure(episode: Episode) -> bool:
    """Return whether the harness left it unscored, as by a time-out or a prompt that fills the context."""
    if episode.score:
        return False
    is_blamed = episode.failure is not None and episode.failure.part == "harness"
    return is_blamed or episode.ending == "context_limit"
