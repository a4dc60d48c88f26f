"""`harness.function`: a user's agent, found and checked before any model loads."""

import inspect
from typing import TYPE_CHECKING, Any

from sapwood.core.errors import InputError
from sapwood.core.user_code import import_named, named_digest, named_parameters, requested_names
from sapwood.proxy import require_server

if TYPE_CHECKING:
    from sapwood.proxy.server import Switchboard

OFFERED = ("client", "env", "task")


class HarnessFunction:
    def __init__(self, name: str) -> None:
        require_server()
        self.name, self._function = name, import_named(name)
        self.digest = named_digest(name)
        self._switchboard: Switchboard | None = None
        if not inspect.iscoroutinefunction(self._function):
            raise InputError(f"harness.function: {name} is not async. Write `async def`.", "harness")
        parameters = named_parameters(self._function).values()
        self.reads = requested_names(parameters, OFFERED, f"harness.function: {name}", "harness")
        if "client" not in self.reads:
            raise InputError(
                f"harness.function: give {name} the parameter client, to reach the model.", "harness"
            )

    async def __call__(self, **offered: Any) -> Any:
        return await self._function(**{key: offered[key] for key in self.reads})

    @property
    def switchboard(self) -> "Switchboard":
        """Opened on first use, on the episodes' event loop."""
        from sapwood.proxy.server import Switchboard  # needs the extra

        self._switchboard = self._switchboard or Switchboard()
        return self._switchboard

    async def close(self) -> None:
        if self._switchboard:
            await self._switchboard.close()
