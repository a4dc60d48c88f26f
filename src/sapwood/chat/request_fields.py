"""The fields of a request that a hosted model may not take. Its refusals tell which, as its name does not."""

import logging
import re
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeVar

from sapwood.chat.endpoint_errors import CapSpent, Rejected
from sapwood.chat.openai_client import OPENAI_HOST

log = logging.getLogger(__name__)

T = TypeVar("T")

_OLD_CAP = "max_tokens"
_NEW_CAP = "max_completion_tokens"
# In the order in which they are given up. Claude takes either of `top_p` and `temperature`, and names both.
_OPTIONAL = ("top_p", "seed", "temperature")


class RequestFields:
    """Fits requests to one model, by what it has refused so far."""

    def __init__(self, name: str, url: str) -> None:
        self.cap = _NEW_CAP if OPENAI_HOST in url else _OLD_CAP  # the field to try first
        self._name = name
        self._refused: set[str] = set()

    async def send(self, request: Mapping[str, Any], send: Callable[[Mapping[str, Any]], Awaitable[T]]) -> T:
        """Send the request, and again without each field that the server objects to."""
        refused = {field for field in request if _label(field, request) in self._refused}
        while True:
            fitted = _without(refused, request)
            try:
                result = await send(fitted)
            except Rejected as error:
                field = _blamed(error.reason, fitted)
                if field is None:
                    raise
                refused.add(field)
                continue
            except CapSpent:
                self._remember(refused, request)
                raise
            # Only now, as an error about something else may quote the whole request.
            self._remember(refused, request)
            return result

    def _remember(self, fields: set[str], request: Mapping[str, Any]) -> None:
        for field in sorted(fields):
            label = _label(field, request)
            if label in self._refused:
                continue
            self._refused.add(label)
            if field == _OLD_CAP:
                log.info("%s takes %s in the place of %s.", self._name, _NEW_CAP, _OLD_CAP)
            else:
                log.warning("%s does not take %s, so its own default applies.", self._name, label)


def _label(field: str, request: Mapping[str, Any]) -> str:
    """What a refusal is remembered by. A model that refuses one temperature may take another."""
    return f"{field}={request[field]:g}" if field == "temperature" else field


def _without(refused: set[str], request: Mapping[str, Any]) -> dict[str, Any]:
    fitted = {field: value for field, value in request.items() if field not in refused}
    if _OLD_CAP in refused:
        fitted[_NEW_CAP] = request[_OLD_CAP]
    return fitted


def _blamed(reason: str, request: Mapping[str, Any]) -> str | None:
    words = set(re.findall(r"\w+", reason.lower()))
    if _OLD_CAP in request and _NEW_CAP in words:
        return _OLD_CAP
    return next((field for field in _OPTIONAL if field in request and field in words), None)
