"""Makes a `Score` of the values of all reward functions: the total, and which of them tells success."""

import functools
import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from sapwood.core.correctness import is_about_something_else, named_for_correctness
from sapwood.core.episode import Score
from sapwood.core.errors import InputError, suggest
from sapwood.envs.rewards.results import RewardValues
from sapwood.envs.rewards.stats import RewardStats, Scale, numbers_of, rewards_of

log = logging.getLogger(__name__)


class Scorer:
    """Sums the rewards, and picks the source of success: a function, or a key of the dict that it returns."""

    def __init__(
        self,
        stats: RewardStats,
        functions: Sequence[str],
        weights: Mapping[str, float],
        chosen: str | None = None,
        full_reward: float | None = None,
    ) -> None:
        self._stats = stats
        self._functions = functions
        self._weights = weights
        self._chosen = chosen
        self._full_reward = full_reward

    def check_choice(self) -> None:
        """Raise `InputError` if `env.success` names no source that has been seen."""
        known = [*self._functions, *self._stats.key_owners]
        if self._chosen and self._chosen not in known:
            raise InputError(
                f"env.success is {self._chosen}, which is no reward function, and no key that one returns. "
                + suggest(self._chosen, known),
                "verifier",
            )

    def score(self, values: RewardValues) -> Score:
        """The total is the weighted sum, as in TRL. Success is taken out of its function's channel."""
        rewards = rewards_of(values)
        shaping = {name: reward * self._weights.get(name, 1.0) for name, reward in rewards.items()}
        assertions: dict[str, bool] = {}
        returned_scores = [value.score for value in values.values() if value.score]
        for score in returned_scores:
            assertions.update(score.assertions)
            for name, reward in score.shaping.items():
                shaping[name] = shaping.get(name, 0.0) + reward * self._weights.get(name, 1.0)

        source = self._choose_source(values)
        success = self._success(source, values) if source else None
        if source and success is not None and self._function_of(source) in shaping:
            channel = self._function_of(source)
            shaping[channel] -= success
            if not shaping[channel]:
                del shaping[channel]
        judged_by = None if success is None else source
        extras = _extras(values)
        return Score(success, shaping, assertions, rewards=rewards, extras=extras, judged_by=judged_by)

    def _function_of(self, source: str) -> str:
        return source if source in self._functions else self._stats.key_owners[source]

    def _choose_source(self, values: RewardValues) -> str | None:
        stats = self._stats
        rewards = rewards_of(values)
        functions = [name for name in self._functions if name in rewards or name in stats.skip_bad_replies]
        keys = [key for key, owner in stats.key_owners.items() if owner in functions and key not in values]
        if self._chosen:
            return self._chosen if self._chosen in (*functions, *keys) else None
        # From the surest sign to the weakest.
        named = [*named_for_correctness(keys, surely=True), *named_for_correctness(functions)]
        candidates = [name for name in named if name not in stats.pay_wrong_answers]
        candidates += [name for name in functions if values[name].score]
        if self._full_reward and self._functions[0] in functions:
            candidates.append(self._functions[0])  # to give its scale is to choose it
        candidates += [name for name in rewards if self._judges_alone(name)]
        return candidates[0] if candidates else None

    def _judges_alone(self, function: str) -> bool:
        """Whether it is the only function on its tasks, and gives numbers from 0 to 1."""
        stats = self._stats
        if function in stats.scored_with_others or function in stats.pay_wrong_answers:
            return False
        # Where the function for correctness skips a task, the one for the format is left alone with it.
        if len(self._functions) > 1 and is_about_something_else(function):
            return False
        return stats.lowest[function] >= 0 and stats.highest[function] <= 1

    def _success(self, source: str, values: RewardValues) -> float | None:
        scale = self._scale(source)
        if scale is None:
            _warn_of_unknown_scale(source)
            return None
        # A function may return early without its key, or give None for a reply that it cannot read.
        # One that dispatches by task may return a plain number for some kinds.
        value = values[self._function_of(source)]
        fallback = 0.0 if value.keys or value.reward is None else value.reward
        number = numbers_of(values).get(source, fallback)
        return min(1.0, max(0.0, (number - scale.wrong) / (scale.right - scale.wrong)))

    def _scale(self, source: str) -> Scale | None:
        """What the source gives for no success and for full success, or None if that is not known."""
        if self._full_reward and source in (*self._functions, self._chosen):
            return Scale(right=self._full_reward)
        highest = self._stats.highest[source]
        scale = self._stats.scales.get(source)
        if scale is None:
            is_plain = highest <= 1 or len(self._stats.positive_values[source]) == 1
            return Scale() if is_plain else None
        # Below 1, what a right answer earned is full success only if nothing has earned more.
        is_of_correctness = source == self._chosen or named_for_correctness([source])
        is_weighted = is_of_correctness and highest == scale.right < 1
        return scale if scale.right > 1 or is_weighted else Scale()


@functools.cache
def _warn_of_unknown_scale(source: str) -> None:
    log.warning(
        "%s gives several marks, some above 1, and it is not known which of them a right reply earns. "
        "For a success rate, set env.full_reward to that.",
        source,
    )


def as_score(reward: float, success: float) -> Score:
    """The score of an environment that gives one total. What is not success goes to the channel `reward`."""
    success = min(1.0, max(0.0, success))
    return Score(success, {"reward": reward - success} if reward != success else {})


def _extras(values: RewardValues) -> dict[str, Any]:
    """What the functions logged or returned as keys. A name that several use gets its function's in front."""
    by_function = {function: {**value.logged, **value.keys} for function, value in values.items()}
    uses = Counter(name for extras in by_function.values() for name in extras)
    merged = {}
    for function, extras in by_function.items():
        for name, extra in extras.items():
            key = f"{function}/{name}" if uses[name] > 1 else name
            merged[key] = extra
    return merged
