"""The model as the judge of its own attempt."""

import logging
import re
from dataclasses import dataclass, replace

from sapwood.harness.history import History
from sapwood.harness.parts.auxiliary_calls import AuxiliaryCalls
from sapwood.harness.trace import Trace

log = logging.getLogger(__name__)

TOP = 9
UNRATED = 0.5
_DIGITS = [str(digit) for digit in range(TOP + 1)]
_SCALE = re.compile(r"\b0\b(?: \(not\))? ?(?:to|-) ?9\b|(?:/|out of) ?\d+")


@dataclass
class Rater:
    asides: AuxiliaryCalls
    _has_warned: bool = False

    async def rate(self, course: History, trace: Trace) -> float:
        """From 0 to 1."""
        if not course.moves:
            return 0.0
        reply = await self.asides.say("rating", course.story(), trace, choices=_DIGITS)
        if (rating := rating_in(reply)) is not None:
            return rating
        trace.turns[-1] = replace(trace.turns[-1], status="invalid")
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                "The model rated an attempt with no digit, so the search cannot tell it from others. "
                "Show it examples in harness.prompts.rating, or raise harness.aside_tokens."
            )
        return UNRATED


def rating_in(reply: str) -> float | None:
    """Its first number that does not name the scale."""
    number = re.search(r"\b(?:10|[0-9])\b", _SCALE.sub("", reply))
    return min(int(number[0]), TOP) / TOP if number else None
