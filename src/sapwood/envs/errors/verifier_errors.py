"""A verifier that raises on a reply. To leave such episodes out would leave out the wrong answers."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from sapwood.core.episode import Episode, Score

VERIFIER_ERROR = "verifier_error"  # the channel that holds such an episode's reward
TOTAL_KEYS = ("score", "overall", "reward")  # of the reward in a dict: verl's, EasyR1's, and a usual one

# By name, as each HTTP library has its own.
_OF_A_SERVICE = {"HTTPError", "APIError", "ClientError", "RequestException", "gaierror", "ImportError"}
# Code raises these for a bad reply and for a service that is down alike, so their message decides.
_UNTELLING = {"Exception", "RuntimeError", "OSError"}
_SOUNDS_LIKE_AN_OUTAGE = re.compile(
    r"\b(down|outage|offline|unreachable|judge|server|service|api|quota|cuda|429|50[0234])\b|unavailable"
    r"|connect|time[d ]*out|rate.?limit|overloaded|http|out of memory|no space|too many open|thread",
    re.IGNORECASE,
)


def is_of_reply(kinds: Sequence[str], trace: str, *, is_outage: bool) -> bool:
    """Whether the reply brought an exception about. `kinds` are the names of its class and their bases."""
    if is_outage or not kinds or _OF_A_SERVICE.intersection(kinds):
        return False
    # The lines that name it and the exceptions that led to it.
    messages = [line for line in trace.splitlines() if not line.startswith(" ")]
    return kinds[0] not in _UNTELLING or not any(map(_SOUNDS_LIKE_AN_OUTAGE.search, messages))


def count_as_failed(episodes: Sequence[Episode], known: Mapping[str, Sequence[Score]]) -> list[Episode]:
    """Give each episode that the verifier raised on the lowest reward of the others, and at most 0.

    `known` has further scores of wrong replies, by environment: the others may all be right.
    Where the verifier scored no other episode, it may be broken altogether, so they all stay unscored.
    """
    scored: dict[str, list[Episode]] = {}
    for episode in episodes:
        if episode.score and episode.kind == "play":
            scored.setdefault(episode.env, []).append(episode)
    counted = list(episodes)
    for index, episode in enumerate(episodes):
        raised = episode.failure is not None and episode.failure.is_of_reply
        if raised and episode.score is None and episode.env in scored:
            counted[index] = _failed(episode, scored[episode.env], known.get(episode.env, ()))
    return counted


def _failed(episode: Episode, others: Collection[Episode], wrong: Sequence[Score]) -> Episode:
    scores = [other.score for other in others if other.score]
    lowest = min(0.0, *(other.reward or 0.0 for other in others), *(score.total for score in wrong))
    earned_on_the_way = sum(value for turn in episode.turns for value in turn.shaping.values())
    rest = lowest - earned_on_the_way
    by_function: dict[str, float] = {}
    for score in (*scores, *wrong):
        for name, value in score.rewards.items():
            by_function[name] = min(value, by_function.get(name, 0.0))
    # The keys of a dict that stand for success or the reward must not look better for its absence.
    extras: dict[str, float] = {}
    for score in (*scores, *wrong):
        for key in {score.judged_by, *TOTAL_KEYS}.intersection(score.extras):
            if key and isinstance(value := score.extras[key], int | float):
                extras[key] = min(value, extras.get(key, 0.0))
    has_success = any(score.success is not None for score in scores)
    failed = Score(
        success=0.0 if has_success else None,
        shaping={VERIFIER_ERROR: rest} if rest else {},
        rewards=by_function,
        extras=extras,
    )
    return replace(episode, score=failed)
