"""Recording an outside agent: a server of OpenAI's chat completions that keeps the exact tokens.

A request passes `routes`, `codec` turns its messages into the model's text, and `recorder` samples the reply
and records it as a turn. `sapwood serve` and `harness.function` are both built on these.
"""

from sapwood.core.extras import require


def require_server() -> None:
    """Raise `InputError` unless the extra is installed that `listener`, `routes` and `server` import."""
    for module in ("starlette", "uvicorn"):
        require(module, "serve")
