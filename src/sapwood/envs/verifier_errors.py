"""A verifier that raises on a reply. To leave such episodes out would leave out the wrong answers."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from sapwood.core.episode import Episode, Score

VERIFIER_ERROR = "verifier_error"  # the channel that holds such an episode's reward

# By name, as each HTTP library has its own.
_OF_A_SERVICE = {"OSError", "HTTPError", "APIError", "ClientError", "SystemExit", "ImportError"}
# Code raises these for a bad reply and for a service that is down alike.
_UNTELLING = {"Exception", "RuntimeError"}


def is_of_reply(kinds: Sequence[str], *, is_outage: bool) -> bool:
    """Whether the reply brought an exception about. `kinds` are the names of its class and their bases."""
    if is_outage or not kinds:
        return False
    return kinds[0] not in _UNTELLING and not _OF_A_SERVICE.intersection(kinds)


def count_as_failed(episodes: Sequence[Episode]) -> list[Episode]:
    """Give each episode that the verifier raised on the lowest reward of the others, and at most 0.

    Where it scored no other, it may be broken altogether, so they all stay unscored.
    """
    scored: dict[str, list[Episode]] = {}
    for episode in episodes:
        if episode.score and episode.kind == "play":
            scored.setdefault(episode.env, []).append(episode)
    counted = list(episodes)
    for index, episode in enumerate(episodes):
        raised = episode.failure is not None and episode.failure.is_of_reply
        if raised and episode.score is None and episode.env in scored:
            counted[index] = _failed(episode, scored[episode.env])
    return counted


def _failed(episode: Episode, others: Collection[Episode]) -> Episode:
    scores = [other.score for other in others if other.score]
    lowest = min(0.0, *(other.reward or 0.0 for other in others))
    earned_on_the_way = sum(value for turn in episode.turns for value in turn.shaping.values())
    rest = lowest - earned_on_the_way
    by_function: dict[str, float] = {}
    for score in scores:
        for name, value in score.rewards.items():
            by_function[name] = min(value, by_function.get(name, 0.0))
    has_success = any(score.success is not None for score in scores)
    failed = Score(
        success=0.0 if has_success else None,
        shaping={VERIFIER_ERROR: rest} if rest else {},
        rewards=by_function,
    )
    return replace(episode, score=failed)
