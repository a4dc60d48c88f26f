"""A tool's parameters, each as the kinds of value that its JSON schema allows."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from sapwood.proxy.grammar.limits import MAX_PARAMETERS, unenforceable
from sapwood.proxy.requests import FunctionDefinition, referred_to

MAX_SCHEMAS = 64  # that one parameter's references and unions are followed to. The rest allow any text.

_DEFINITIONS = ("$defs", "definitions")
_CONSTANTS_OF_TYPE: Mapping[str, list[Any]] = {"boolean": [True, False], "null": [None]}
_JSON_TYPES = ("integer", "number", "array", "object")


@dataclass(frozen=True)
class ParameterValues:
    """What a parameter may be given."""

    name: str
    is_optional: bool
    takes_any_text: bool
    constants: list[Any]
    schemas: list[dict[str, Any]]  # of its numbers, arrays and objects, each with a single type


def parameters_of(function: FunctionDefinition) -> list[ParameterValues]:
    tool = function.as_tool()
    if len(tool.parameters) > MAX_PARAMETERS:
        raise unenforceable(f"{tool.name} has over {MAX_PARAMETERS} parameters")
    definitions = {key: function.parameters[key] for key in _DEFINITIONS if key in function.parameters}
    parameters = []
    for name in tool.parameters:
        constants = []
        schemas = []
        takes_any_text = False
        for schema in _alternatives(tool.schema_of(name), definitions):
            if listed := _constants(schema):
                constants += listed
            elif schema.get("type") in _JSON_TYPES:
                schemas.append({**definitions, **schema})
            else:
                takes_any_text = True
        parameters.append(ParameterValues(name, name in tool.optional, takes_any_text, constants, schemas))
    return parameters


def _constants(schema: Mapping[str, Any]) -> list[Any]:
    if "const" in schema:
        return [schema["const"]]
    if isinstance(schema.get("enum"), list):
        return schema["enum"]
    return _CONSTANTS_OF_TYPE.get(str(schema.get("type")), [])


def _alternatives(whole: Mapping[str, Any], definitions: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """The schemas of which a value must fit one, with no reference or union at their top."""
    pending: list[Any] = [whole]
    for _ in range(MAX_SCHEMAS):
        schema = pending.pop(0)
        if not isinstance(schema, Mapping):
            yield {}
        elif "$ref" in schema:
            pending.append(referred_to(str(schema["$ref"]), definitions))
        elif isinstance(union := schema.get("anyOf") or schema.get("oneOf"), list) and union:
            pending += union
        elif isinstance(types := schema.get("type"), list) and types:
            pending += [{**schema, "type": name} for name in types]
        else:
            yield schema
        if not pending:
            return
    yield {}
