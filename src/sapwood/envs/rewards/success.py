"""From the values of all reward functions to a `Score`: the total, and which of them tells success."""

import functools
import logging
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sapwood.core.correctness import is_about_something_else, named_for_correctness
from sapwood.core.episode import Score
from sapwood.core.errors import InputError, suggest
from sapwood.envs.rewards.results import Value

log = logging.getLogger(__name__)

Values = Mapping[str, Value]  # of one reply, by function


@dataclass(frozen=True)
class Scale:
    """What a wrong answer earns, and what a right one does."""

    wrong: float = 0.0
    right: float = 1.0


class Scorer:
    """A source of success is a function, or a key of the dict that one returns."""

    def __init__(
        self,
        functions: Sequence[str],
        weights: Mapping[str, float],
        chosen: str | None = None,
        full_reward: float | None = None,
    ) -> None:
        self._functions = functions
        self._weights = weights
        self._chosen = chosen
        self._full_reward = full_reward
        self._key_owners: dict[str, str] = {}
        self._lowest: dict[str, float] = {}
        self._highest: dict[str, float] = {}
        self._marks: dict[str, set[float]] = {}  # those above 0, up to two
        self._scales: dict[str, Scale] = {}

    def observe(self, batch: Iterable[Values]) -> None:
        """Learn the keys that the functions return, and the range of each source."""
        for values in batch:
            for name, number in _numbers(values).items():
                self._lowest[name] = min(number, self._lowest.get(name, number))
                self._highest[name] = max(number, self._highest.get(name, number))
                marks = self._marks.setdefault(name, set())
                if number > 0 and len(marks) < 2:
                    marks.add(number)
            for function, value in values.items():
                for key in _numeric(value.keys):
                    self._key_owners.setdefault(key, function)

    def set_scales(self, right: Sequence[Values], wrong: Sequence[Values]) -> None:
        """Once and for all, so that every evaluation of every run measures success alike."""
        for name in self._highest:
            for_right = [numbers[name] for numbers in map(_numbers, right) if name in numbers]
            for_wrong = [numbers[name] for numbers in map(_numbers, wrong) if name in numbers]
            top = max(for_right, default=0.0)
            floor = max(0.0, min(for_wrong, default=0.0))
            if top > floor:
                self._scales[name] = Scale(floor, top) if top > 1 else Scale()

    def check_choice(self) -> None:
        known = [*self._functions, *self._key_owners]
        if self._chosen and self._chosen not in known:
            raise InputError(
                f"env.success is {self._chosen}, which is no reward function, and no key that one returns. "
                + suggest(self._chosen, known),
                "verifier",
            )

    def score(self, values: Values) -> Score:
        """The total is the weighted sum, as in TRL. Success is taken out of its function's channel."""
        rewards = _rewards(values)
        shaping = {name: reward * self._weights.get(name, 1.0) for name, reward in rewards.items()}
        assertions: dict[str, bool] = {}
        for own in (value.score for value in values.values() if value.score):
            assertions.update(own.assertions)
            for name, reward in own.shaping.items():
                shaping[name] = shaping.get(name, 0.0) + reward * self._weights.get(name, 1.0)

        source = self._source(values)
        success = self._success(source, values) if source else None
        if source and success is not None:
            function = self._function_of(source)
            shaping[function] -= success
            if not shaping[function]:
                del shaping[function]
        judged_by = None if success is None else source
        return Score(
            success, shaping, assertions, rewards=rewards, extras=_extras(values), judged_by=judged_by
        )

    def _function_of(self, source: str) -> str:
        return source if source in self._functions else self._key_owners[source]

    def _source(self, values: Values) -> str | None:
        functions = list(_rewards(values))
        keys = [key for key, function in self._key_owners.items() if function in functions]
        keys = [key for key in keys if key not in self._functions]
        if self._chosen:
            return self._chosen if self._chosen in (*functions, *keys) else None
        candidates = [
            *named_for_correctness(keys, surely=True),
            *named_for_correctness(functions),
            *(name for name in functions if values[name].score),
        ]
        if self._full_reward and self._functions[0] in functions:
            candidates.append(self._functions[0])  # to give its scale is to choose it
        if len(functions) == 1 and self._judges_alone(functions[0]):
            candidates.append(functions[0])
        return next(iter(candidates), None)

    def _judges_alone(self, function: str) -> bool:
        # Where the function for correctness skips a task, the one for the format is left alone with it.
        if len(self._functions) > 1 and is_about_something_else(function):
            return False
        return self._lowest[function] >= 0 and self._highest[function] <= 1

    def _success(self, source: str, values: Values) -> float | None:
        if (scale := self._scale(source)) is None:
            _warn_of_unknown_scale(source)
            return None
        numbers = _numbers(values)
        # A function may return early, without its key.
        number = numbers.get(source, numbers[self._function_of(source)])
        return min(1.0, max(0.0, (number - scale.wrong) / (scale.right - scale.wrong)))

    def _scale(self, source: str) -> Scale | None:
        if self._full_reward and source in (*self._functions, self._chosen):
            return Scale(right=self._full_reward)
        if source in self._scales:
            return self._scales[source]
        is_plain = self._highest[source] <= 1 or len(self._marks[source]) == 1
        return Scale() if is_plain else None


@functools.cache
def _warn_of_unknown_scale(source: str) -> None:
    log.warning(
        "%s gives several marks, some above 1, and it is not known which of them a right reply earns. "
        "For a success rate, set env.full_reward to that.",
        source,
    )


def as_score(reward: float, success: float) -> Score:
    """Of an environment that gives one total. What is not success goes to the channel `reward`."""
    success = min(1.0, max(0.0, success))
    return Score(success, {"reward": reward - success} if reward != success else {})


def _rewards(values: Values) -> dict[str, float]:
    return {name: value.reward for name, value in values.items() if value.reward is not None}


def _numeric(keys: Mapping[str, Any]) -> dict[str, float]:
    return {key: float(value) for key, value in keys.items() if isinstance(value, int | float)}


def _numbers(values: Values) -> dict[str, float]:
    """Of every possible source. A function wins over a key of its name."""
    numbers: dict[str, float] = {}
    for value in values.values():
        numbers = _numeric(value.keys) | numbers
    return numbers | _rewards(values)


def _extras(values: Values) -> dict[str, Any]:
    """A name that several functions use gets its function's name before it."""
    given = {function: {**value.logged, **value.keys} for function, value in values.items()}
    uses = Counter(name for own in given.values() for name in own)
    return {
        f"{function}/{name}" if uses[name] > 1 else name: extra
        for function, own in given.items()
        for name, extra in own.items()
    }
