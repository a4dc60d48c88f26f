"""One copy of a task's services. A call goes straight to the method of its name."""

import copy
import json
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from sapwood.adapters.bfcl.package import service_class, tools_of
from sapwood.core.env import Step, ToolCall

# With more, one call could compute for hours, and hold up every other episode.
_SIZES = ("exponent", "precision", "decimal_places")
MAX_SIZE = 1000
_PRECISION = threading.Lock()  # the calculator keeps its own in a module that all episodes share


class Services:
    def __init__(self, names: Sequence[str], states: Mapping[str, Any], *, is_long: bool) -> None:
        self._instances = {name: service_class(name)() for name in names}
        for name, instance in self._instances.items():
            if hasattr(instance, "_load_scenario"):
                instance._load_scenario(copy.deepcopy(states.get(name, {})), long_context=is_long)
        self.results: list[str] = []

    def call(self, call: ToolCall) -> Step:
        owner = next((one for name, one in self._instances.items() if call.name in tools_of(name)), None)
        if owner is None:
            return Step(f"There is no tool {call.name}.", status="invalid")
        if large := [name for name in _SIZES if not _is_small(call.arguments.get(name, 0))]:
            return Step(f"{large[0]} must be a number from -{MAX_SIZE} to {MAX_SIZE}.", status="invalid")
        try:
            with _PRECISION:
                result = getattr(owner, call.name)(**copy.deepcopy(dict(call.arguments)))
            self.results.append(_as_text(result))
        except Exception as error:
            self.results.append(f"Error during execution: {error}")
            return Step(self.results[-1], status="tool_error")
        return Step(
            self.results[-1], status="invalid" if isinstance(result, dict) and "error" in result else "ok"
        )

    def has_state_of(self, other: "Services") -> bool:
        return all(
            getattr(self._instances[name], key) == value
            for name, theirs in other._instances.items()
            for key, value in vars(theirs).items()
            if not key.startswith("_")
        )


def _is_small(value: object) -> bool:
    return isinstance(value, int | float) and abs(value) <= MAX_SIZE


def _as_text(result: object) -> str:
    try:
        return json.dumps(result) if isinstance(result, dict) else str(result)
    except TypeError:
        return str(result)
