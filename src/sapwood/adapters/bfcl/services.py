"""One copy of a task's services. A call goes straight to the method of its name."""

import copy
import json
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from sapwood.adapters.bfcl.package import service_class, tools_of
from sapwood.core.env import Step, ToolCall

# With a larger value for one of these, a call could compute for hours, and hold up every other episode.
_SIZE_PARAMETERS = ("exponent", "precision", "decimal_places")
MAX_SIZE = 1000
_PRECISION_LOCK = threading.Lock()  # the calculator keeps its precision in a module that all episodes share


class Services:
    """Instances of the package's service classes, and the results that their calls have given."""

    def __init__(self, names: Sequence[str], states: Mapping[str, Any], *, is_long: bool) -> None:
        self._instances = {name: service_class(name)() for name in names}
        for name, instance in self._instances.items():
            if hasattr(instance, "_load_scenario"):
                instance._load_scenario(copy.deepcopy(states.get(name, {})), long_context=is_long)
        self.results: list[str] = []

    def call(self, call: ToolCall) -> Step:
        owners = [instance for name, instance in self._instances.items() if call.name in tools_of(name)]
        if not owners:
            return Step(f"There is no tool {call.name}.", status="invalid")
        for name in _SIZE_PARAMETERS:
            if not _is_small(call.arguments.get(name, 0)):
                return Step(f"{name} must be a number from -{MAX_SIZE} to {MAX_SIZE}.", status="invalid")
        try:
            with _PRECISION_LOCK:
                result = getattr(owners[0], call.name)(**copy.deepcopy(dict(call.arguments)))
            text = _as_text(result)
        except Exception as error:
            text = f"Error during execution: {error}"
            self.results.append(text)
            return Step(text, status="tool_error")
        self.results.append(text)
        is_refusal = isinstance(result, dict) and "error" in result
        return Step(text, status="invalid" if is_refusal else "ok")

    def has_state_of(self, other: "Services") -> bool:
        """Return whether each service has the same public attributes as its counterpart."""
        return all(
            getattr(self._instances[name], key) == value
            for name, counterpart in other._instances.items()
            for key, value in vars(counterpart).items()
            if not key.startswith("_")
        )


def _is_small(value: object) -> bool:
    return isinstance(value, int | float) and abs(value) <= MAX_SIZE


def _as_text(result: object) -> str:
    try:
        return json.dumps(result) if isinstance(result, dict) else str(result)
    except TypeError:
        return str(result)
