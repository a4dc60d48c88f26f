"""The model as the judge of its own attempt."""

import logging
import re
from dataclasses import dataclass

from sapwood.harness.history import History
from sapwood.harness.parts.auxiliary_calls import AuxiliaryCalls, mark_last_turn_invalid
from sapwood.harness.trace import Trace

log = logging.getLogger(__name__)

TOP_RATING = 9
UNRATED = 0.5  # for a reply without a digit, which says nothing either way
_DIGITS = [str(digit) for digit in range(TOP_RATING + 1)]
_SCALE = re.compile(r"\b0\b(?: \(not\))? ?(?:to|-) ?9\b|(?:/|out of) ?\d+")  # as in "0 to 9" or "out of 10"
_RATING = re.compile(r"\b(?:10|[0-9])\b")


@dataclass
class Rater:
    """Asks the model how likely an attempt is to succeed."""

    calls: AuxiliaryCalls
    _has_warned: bool = False

    async def rate(self, history: History, trace: Trace) -> float:
        """The model's rating of the attempt so far, from 0 to 1."""
        if not history.transitions:
            return 0.0
        reply = await self.calls.ask("rating", history.as_text(), trace, choices=_DIGITS)
        rating = parse_rating(reply)
        if rating is not None:
            return rating
        mark_last_turn_invalid(trace)
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                "The model rated an attempt with no digit, so the search cannot tell it from others. "
                "Show it examples in harness.prompts.rating, or raise harness.aside_tokens."
            )
        return UNRATED


def parse_rating(reply: str) -> float | None:
    """The reply's first number that does not name the scale, as a share of the top rating."""
    number = _RATING.search(_SCALE.sub("", reply))
    if number is None:
        return None
    return min(int(number[0]), TOP_RATING) / TOP_RATING
