"""The tasks and tool descriptions that come with the package `bfcl-eval`."""

import ast
import functools
import importlib
import json
from collections.abc import Iterator, Mapping
from importlib import resources
from typing import Any

from sapwood.core.env import Tool, ToolCall

_BACKENDS = "bfcl_eval.constants.executable_backend_config"
_TYPES = {"dict": "object", "float": "number"}
SERVICES = (
    *("GorillaFileSystem", "MathAPI", "MessageAPI", "TwitterAPI"),
    *("TicketAPI", "TradingBot", "TravelAPI", "VehicleControlAPI"),
)


def entries(category: str) -> Iterator[tuple[dict[str, Any], list[list[str]]]]:
    """Yield each task, with the reference calls for each of its user's turns."""
    name = f"BFCL_v4_multi_turn_{category}.json"
    answers = {line["id"]: line["ground_truth"] for line in _lines(f"possible_answer/{name}")}
    return ((entry, answers[entry["id"]]) for entry in _lines(name))


@functools.cache
def tools_of(service: str) -> Mapping[str, Tool]:
    file = importlib.import_module(_BACKENDS).MULTI_TURN_FUNC_DOC_FILE_MAPPING[service]
    return {line["name"]: _tool(line) for line in _lines(f"multi_turn_func_doc/{file}")}


def service_class(service: str) -> Any:
    module = importlib.import_module(_BACKENDS).CLASS_FILE_PATH_MAPPING[service]
    return getattr(importlib.import_module(module), service)


def read_call(text: str) -> ToolCall:
    """Read a reference call, which is written as Python. It is parsed, and never run as code."""
    call = ast.parse(text, mode="eval").body
    assert isinstance(call, ast.Call) and isinstance(call.func, ast.Name)
    tool = next(tools[call.func.id] for tools in map(tools_of, SERVICES) if call.func.id in tools)
    arguments = dict(zip(tool.parameters, call.args, strict=False))
    arguments |= {str(keyword.arg): keyword.value for keyword in call.keywords}
    return ToolCall(tool.name, {name: ast.literal_eval(node) for name, node in arguments.items()})


def _lines(name: str) -> list[dict[str, Any]]:
    text = resources.files("bfcl_eval").joinpath(f"data/{name}").read_text(encoding="utf-8")
    return [json.loads(line) for line in text.splitlines() if line.strip()]


def _tool(description: Mapping[str, Any]) -> Tool:
    schema = _as_json_schema(description["parameters"])
    optional = [name for name in schema["properties"] if name not in schema["required"]]
    return Tool(description["name"], description["description"], schema["properties"], optional)


def _as_json_schema(schema: Mapping[str, Any]) -> dict[str, Any]:
    """Replace the package's Python type names by those of JSON Schema."""
    converted = {**schema, "type": _TYPES.get(schema["type"], schema["type"])}
    if "items" in schema:
        converted["items"] = _as_json_schema(schema["items"])
    if "properties" in schema:
        converted["properties"] = {
            name: _as_json_schema(inner) for name, inner in schema["properties"].items()
        }
    return converted
