"""The sizes past which a grammar is refused. No other request is served while one is compiled."""

from collections.abc import Iterator, Mapping
from typing import Any

from sapwood.proxy.requests import MAX_ERROR_CHARACTERS, ApiError

MAX_GRAMMAR_CHARACTERS = 500_000
MAX_SCHEMA_KEYS = 4000
# llguidance recurses along schemas and rules. Some 2,000 levels overflow its stack, which ends the process.
MAX_SCHEMA_LEVELS = 600
MAX_PARAMETERS = 256


def check_size(schema: Mapping[str, Any]) -> None:
    objects = list(_objects_in(schema, 1))
    if sum(len(each) for each, _ in objects) > MAX_SCHEMA_KEYS:
        raise unenforceable(f"it has over {MAX_SCHEMA_KEYS:,} keys")
    # Each reference is followed once, and may lead down through all levels again.
    references = {str(each["$ref"]) for each, _ in objects if "$ref" in each}
    depth = max(level for _, level in objects)
    if depth * (len(references) + 1) > MAX_SCHEMA_LEVELS:
        raise unenforceable(f"its references could nest it over {MAX_SCHEMA_LEVELS} levels deep")


def unenforceable(cause: str) -> ApiError:
    problem = f"The schema of the reply or of a tool cannot be enforced, so simplify it: {cause}"
    return ApiError(400, "invalid_json_schema", f"{problem[:MAX_ERROR_CHARACTERS]}.")


def _objects_in(value: Any, level: int) -> Iterator[tuple[Mapping[str, Any], int]]:
    if isinstance(value, Mapping):
        yield value, level
        for child in value.values():
            yield from _objects_in(child, level + 1)
    elif isinstance(value, list):
        for child in value:
            yield from _objects_in(child, level)
