"""Scoring an episode by the state that it leaves behind."""

from collections.abc import Mapping
from typing import Any

from sapwood.core.episode import Score

_ABSENT = object()


def state(actual: Mapping[str, Any], expected: Mapping[str, Any]) -> Score:
    """Score whether the final state equals the expected one, so that an unasked change fails too.

    Each key is an assertion.
    """
    keys = dict.fromkeys([*expected, *actual])
    assertions = {str(key): actual.get(key, _ABSENT) == expected.get(key, _ABSENT) for key in keys}
    return Score(float(all(assertions.values())), assertions=assertions)
