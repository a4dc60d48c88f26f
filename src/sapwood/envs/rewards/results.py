"""Checks what a reward function returned, and makes it one value for each reply."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

from pydantic_core import to_jsonable_python

from sapwood.core.episode import Failure, Score
from sapwood.envs.errors.verifier_errors import TOTAL_KEYS
from sapwood.envs.rewards.signatures import TrlLog


class BadResult(Exception):
    """A function returned something that is no reward. The message goes on from the function's name."""


@dataclass(frozen=True)
class RewardValue:
    """What one function gave for one reply."""

    reward: float | None  # None if the function does not apply to the task
    keys: Mapping[str, Any] = field(default_factory=dict)  # of a dict that it returned
    logged: Mapping[str, Any] = field(default_factory=dict)
    score: Score | None = None  # if it returned one


RewardValues = Mapping[str, RewardValue]  # of one reply, by function
ReplyResult = RewardValues | Failure


def values_of_batch(result: Any, count: int, logged: TrlLog) -> list[RewardValue]:
    """The values in the result of a function that was given `count` replies."""
    if isinstance(result, Iterator):
        result = list(itertools.islice(result, count + 1))  # it may have no end
    is_list = hasattr(result, "__len__") and not isinstance(result, str | Mapping)
    if not is_list or len(result) != count:
        replies = "one reply" if count == 1 else f"{count} replies"
        raise BadResult(f"gave {result!r:.80} for {replies}; give a list with a reward for each")
    metrics = {name: fmean(values) for name, values in logged.metrics.items()}
    values = []
    for index, item in enumerate(result):
        columns = {name: column[index] for name, column in logged.columns.items() if index < len(column)}
        values.append(replace(value_of(item), logged=_plain(columns | metrics)))
    return values


def value_of(result: Any) -> RewardValue:
    """The value of a number, a `Score`, a dict with the reward in it, or a sequence that starts with it."""
    if isinstance(result, Score):
        return _of_score(result)
    if isinstance(result, Mapping):
        for key in TOTAL_KEYS:
            if key in result:
                return RewardValue(_number(result[key]), keys=_plain(result))
        raise BadResult(f"gave {result!r:.80}; give the reward under the key score")
    if isinstance(result, Sequence) and not isinstance(result, str) and result:
        return RewardValue(_number(result[0]))  # as verl takes a verdict that comes with its details
    return RewardValue(_number(result))


def _of_score(score: Score) -> RewardValue:
    success = _number(score.success)
    if success is None or not 0 <= success <= 1:
        raise BadResult(f"gave the success {score.success!r:.80}; give a number from 0 to 1")
    shaping = {}
    for name, reward in score.shaping.items():
        value = _number(reward)
        if name == "success" or value is None:
            raise BadResult(f"gave the shaping {name}={reward!r:.80}; give a number, under another name")
        shaping[str(name)] = value
    assertions = {str(name): bool(passed) for name, passed in score.assertions.items()}
    return RewardValue(success, score=Score(success, shaping, assertions))


def _number(result: Any) -> float | None:
    """The result as a finite number, or None for no reward. To TRL, NaN means the same as None."""
    if result is None:
        return None
    try:
        number = math.inf if isinstance(result, str) else float(result)
    except (TypeError, ValueError):
        number = math.inf
    if math.isinf(number):
        raise BadResult(f"gave {result!r:.80}; give a finite number")
    return None if math.isnan(number) else number


def _plain(values: Mapping[Any, Any]) -> dict[str, Any]:
    """The values as JSON can hold them, since they are stored with the episode."""
    named = {str(name): value for name, value in values.items()}
    return to_jsonable_python(named, inf_nan_mode="null", bytes_mode="base64", fallback=_of_another_type)


def _of_another_type(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
