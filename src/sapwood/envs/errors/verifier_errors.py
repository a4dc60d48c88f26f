"""Scores episodes on whose reply the verifier raised. To leave them out would leave out wrong answers."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from sapwood.core.episode import Episode, Score

VERIFIER_ERROR = "verifier_error"  # the channel that holds such an episode's reward
TOTAL_KEYS = ("score", "overall", "reward")  # of the reward in a dict: verl's, EasyR1's, and a usual one

# By name, as each HTTP library has its own.
_SERVICE_ERRORS = {"HTTPError", "APIError", "ClientError", "RequestException", "gaierror", "ImportError"}
# Code raises these for a bad reply and for a service that is down alike, so their message decides.
_GENERIC_ERRORS = {"Exception", "RuntimeError", "OSError"}
_OUTAGE_MESSAGE = re.compile(
    r"\b(down|outage|offline|unreachable|judge|server|service|api|quota|cuda|429|50[0234])\b|unavailable"
    r"|connect|time[d ]*out|rate.?limit|overloaded|http|out of memory|no space|too many open|thread",
    re.IGNORECASE,
)


def is_caused_by_reply(class_names: Sequence[str], trace: str, *, is_outage: bool) -> bool:
    """Whether the model's reply brought about an exception, given its class names and its traceback."""
    if is_outage or not class_names or _SERVICE_ERRORS.intersection(class_names):
        return False
    if class_names[0] not in _GENERIC_ERRORS:
        return True
    # The lines that are not indented name the exception and those that led to it.
    messages = [line for line in trace.splitlines() if not line.startswith(" ")]
    return not any(map(_OUTAGE_MESSAGE.search, messages))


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
            score = _lowest_score(episode, scored[episode.env], known.get(episode.env, ()))
            counted[index] = replace(episode, score=score)
    return counted


def _lowest_score(episode: Episode, others: Collection[Episode], wrong: Sequence[Score]) -> Score:
    scores = [other.score for other in others if other.score]
    lowest = min(0.0, *(other.reward or 0.0 for other in others), *(score.total for score in wrong))
    # The episode's reward includes what its turns earned, so the score makes up only the difference.
    turn_rewards = sum(value for turn in episode.turns for value in turn.shaping.values())
    penalty = lowest - turn_rewards
    by_function: dict[str, float] = {}
    extras: dict[str, float] = {}
    for score in (*scores, *wrong):
        for name, reward in score.rewards.items():
            by_function[name] = min(reward, by_function.get(name, 0.0))
        # The keys of a dict that stand for success or the reward must not look better for its absence.
        for key in {score.judged_by, *TOTAL_KEYS}.intersection(score.extras):
            if key and isinstance(score.extras[key], int | float):
                extras[key] = min(score.extras[key], extras.get(key, 0.0))
    has_success = any(score.success is not None for score in scores)
    return Score(
        success=0.0 if has_success else None,
        shaping={VERIFIER_ERROR: penalty} if penalty else {},
        rewards=by_function,
        extras=extras,
    )
