"""In a search, a harness's own failures score the least. Left unscored, they would let it drop hard tasks."""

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
    """Any other failure is an outage, and stays unscored. `floor` is the lowest reward of its rivals."""
    floor = floor_of([floor, *outcomes_of(episodes)])
    has_success = measure_of(episodes) == "success" and not floor
    least = Score(0.0) if has_success else Score(None, {HARNESS_ERROR: floor})
    return [replace(one, score=least) if _is_own_doing(one) else one for one in episodes]


def play_with_penalty(
    agent: Agent, plan: Sequence[RolloutRequest], temperature: float, floor: float = 0.0
) -> list[Episode]:
    finished = list[Episode]()
    try:
        return penalize_harness_failures(play_watched(agent, plan, temperature, finished), floor)
    except NothingScored:
        if not all(one.score for one in penalize_harness_failures(finished)):
            raise
    return penalize_harness_failures(finished, floor)


def _is_own_doing(episode: Episode) -> bool:
    """As to run out of time, or to fill the context with the prompt."""
    return not episode.score and (
        episode.ending == "context_limit"
        or (episode.failure is not None and episode.failure.part == "harness")
    )
