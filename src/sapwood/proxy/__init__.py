"""Recording an outside agent: a server of OpenAI's and Anthropic's APIs that keeps the exact tokens.

A request passes `routes`, one of `apis` reads it, `codec` turns its messages into the model's text, and
`recorder` samples the reply and records it as a turn. If the reply must be a call or JSON, `grammar` holds
it to that. `sapwood serve` and `harness.function` are built on these.
"""

from sapwood.core.extras import require


def require_server() -> None:
    """Raise `InputError` unless the extra is installed whose packages the server imports."""
    for module in ("starlette", "uvicorn", "llguidance"):
        require(module, "serve")
