"""What an endpoint's error means: whether the request, the content, the account or the moment is at fault."""

import contextlib
import math
import re
import time
from collections.abc import Mapping
from email.utils import parsedate_to_datetime
from http import HTTPStatus

from sapwood.chat.response_cache import FailedRequest

# Servers differ in the shape of an error, and routers wrap one in another, so these are sought in its text.
_TOO_LONG = re.compile(
    r"context[ _](length|size|window)|max-model-len|prompt is too long|exceeds the maximum number of tokens"
)
_FILTERED = re.compile(r"content_filter|content_policy_violation|invalid_prompt|requires moderation")
_CAP_SPENT = re.compile(r"model output limit was reached")
_CAP = re.compile(r"max_(\w+_)?tokens")
_NO_CREDIT = re.compile(r"insufficient_quota")
_ABOVE_THE_RATE = re.compile(r"request too large")  # one request has more tokens than a minute allows
_RETRY_DELAY = re.compile(r"retryDelay\W+(\d+(?:\.\d+)?)s")  # Gemini has no header for it

_ABOUT_THE_REQUEST = (HTTPStatus.BAD_REQUEST, HTTPStatus.UNPROCESSABLE_ENTITY)
_PASSING = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.CONFLICT)


class ContextTooLong(FailedRequest):
    """The messages do not fit into the model's context."""


class Rejected(FailedRequest):
    """The server does not take such a request."""

    reason = ""  # the server's, in full

    @property
    def names_the_cap(self) -> bool:
        """Whether it may be for a cap above the whole context, which vLLM and SGLang refuse by name."""
        return bool(_CAP.search(self.reason))


class CapSpent(FailedRequest):
    """The model used all its tokens for reasoning, which OpenAI may report as an error."""


class Filtered(FailedRequest):
    """A content filter turned the prompt down, or withheld the reply or part of it."""


class NoCredit(FailedRequest):
    """The account has used up its credit or its quota, which waiting does not mend."""


class Transient(FailedRequest):
    """A failure that may pass: a time-out, a server's error, or a reply that it broke off."""

    retry_after = 0.0  # the seconds that the server asks for


class RateLimited(Transient):
    """The server takes no more requests for now."""


def classify_status(status: int, body: str) -> type[FailedRequest]:
    """The kind of failure that an error's status and body stand for."""
    text = body.lower()
    if status == HTTPStatus.PAYMENT_REQUIRED or _NO_CREDIT.search(text):
        return NoCredit
    if status == HTTPStatus.TOO_MANY_REQUESTS:
        return FailedRequest if _ABOVE_THE_RATE.search(text) else RateLimited
    if _TOO_LONG.search(text):
        return ContextTooLong
    if status in _PASSING or status >= HTTPStatus.INTERNAL_SERVER_ERROR:
        return Transient
    if _FILTERED.search(text):
        return Filtered
    if _CAP_SPENT.search(text):
        return CapSpent
    return Rejected if status in _ABOUT_THE_REQUEST else FailedRequest


def retry_after(headers: Mapping[str, str], body: str) -> float:
    """The seconds for which the server asks to be left alone, or 0 if it does not say."""
    in_body = _RETRY_DELAY.search(body)
    seconds = float(in_body[1]) if in_body else 0.0
    # From the least exact form to the most, so that the best of those given counts.
    with contextlib.suppress(KeyError, ValueError, OverflowError):
        seconds = parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time()
    with contextlib.suppress(KeyError, ValueError):
        seconds = float(headers["retry-after"])
    with contextlib.suppress(KeyError, ValueError):
        seconds = float(headers["retry-after-ms"]) / 1000
    return max(0.0, seconds) if math.isfinite(seconds) else 0.0
