"""The serving side of OpenAI's chat completions."""

from sapwood.core.extras import require


def require_server() -> None:
    """Call it before importing `listener` or `routes`."""
    for module in ("starlette", "uvicorn"):
        require(module, "serve")
