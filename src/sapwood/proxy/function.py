"""`harness.function`: a user's agent, found and checked before any model loads."""

import inspect
from typing import TYPE_CHECKING, Any

from sapwood.core.errors import InputError
from sapwood.core.user_code import import_named, named_digest, named_parameters, requested_names
from sapwood.proxy import require_server

if TYPE_CHECKING:
    from sapwood.proxy.server import ProxyServer

OFFERED_PARAMETERS = ("client", "env", "task")


class HarnessFunction:
    """The user's async function, with the server through which it reaches the model."""

    def __init__(self, name: str) -> None:
        require_server()
        self.name = name
        self._function = import_named(name)
        self.digest = named_digest(name)
        self._server: ProxyServer | None = None
        if not inspect.iscoroutinefunction(self._function):
            raise InputError(f"harness.function: {name} is not async. Write `async def`.", "harness")
        parameters = named_parameters(self._function).values()
        self.reads = requested_names(parameters, OFFERED_PARAMETERS, f"harness.function: {name}", "harness")
        if "client" not in self.reads:
            raise InputError(
                f"harness.function: give {name} the parameter client, to reach the model.", "harness"
            )

    async def __call__(self, **offered: Any) -> Any:
        """Call the function with those of the `offered` arguments that it names."""
        arguments = {name: offered[name] for name in self.reads}
        return await self._function(**arguments)

    @property
    def server(self) -> "ProxyServer":
        """The proxy. It is started on first use, as it must run on the episodes' event loop."""
        from sapwood.proxy.server import ProxyServer  # needs the extra

        if self._server is None:
            self._server = ProxyServer()
        return self._server

    async def close(self) -> None:
        if self._server:
            await self._server.close()
