"""Inferring success in the logs of other frameworks, which do not keep it apart from the reward."""

import re
from collections.abc import Callable, Collection, Iterable

from sapwood.logs.records import Rollout

FORMAT_REWARD = 0.2  # the most that a grader with few values gives a wrong answer in the right form
FEW_VALUES = 3
_BEST_FIRST = "success accuracy acc correctness correct solved exact passed pass answer judge".split()
_OTHER_THINGS = re.compile(
    "format|tool|call|len|penal|count|xml|tag|style|parse|token|turn|repet|lang|incorrect|wrong|error|fail",
    re.I,
)


def success_channel(names: Collection[str], *, are_rewards: bool) -> str | None:
    """Return the name that stands for success, if any does.

    That is one with a word such as `accuracy` in it. Among names that surely `are_rewards`, it may also be
    the only one that is not about format, length or the like.
    """
    words = {name: re.split("[^a-z]+", name.lower()) for name in names if not _OTHER_THINGS.search(name)}
    candidates = sorted(words, key=len)
    for word in _BEST_FIRST:
        for name in candidates:
            if word in words[name]:
                return name
    if are_rewards and len(candidates) == 1:
        return candidates[0]
    return None


def success_rule(sample: Iterable[Rollout], channel: str | None) -> Callable[[Rollout], float | None]:
    """Return a function from a rollout to its success, or to None if the scale does not show that.

    The scale is that of `channel` in `sample`, or without a channel that of the reward.
    """

    def value_of(rollout: Rollout) -> float | None:
        return rollout.channels.get(channel) if channel else rollout.reward

    values = {value for value in map(value_of, sample) if value is not None}
    low = min(values, default=0)
    top = max(values, default=0)
    is_discrete = len(values) <= FEW_VALUES
    highest_failure = FORMAT_REWARD if is_discrete else 0

    def success(rollout: Rollout) -> float | None:
        value = value_of(rollout)
        if value is None or value > max(1, top):  # beyond the scale that the sample showed
            return None
        if low >= 0 and top <= 1:
            return 0.0 if value <= highest_failure else value
        if is_discrete and low < top and top >= 1:  # such as -1 and 1, or 0 and 2
            return float(value == top)
        is_constant_penalty = value == low == top < 0
        return 0.0 if is_constant_penalty else None

    return success
