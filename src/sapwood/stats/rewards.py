"""Telling whether a group's rewards hold a learning signal."""

import math
from collections.abc import Sequence


def is_flat(rewards: Sequence[float]) -> bool:
    """Return whether the rewards differ by rounding at most, so that every advantage should be zero."""
    # Not an exact comparison: divided by its own deviation, a rounding error would look like a signal.
    return not rewards or math.isclose(min(rewards), max(rewards), rel_tol=1e-6, abs_tol=1e-9)
