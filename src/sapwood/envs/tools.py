"""Typed Python functions as tools."""

import asyncio
import inspect
import json
import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, TypeVar, get_type_hints, overload

import docstring_parser
from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model
from pydantic.errors import PydanticUserError

from sapwood.core.env import Action, Env, Step, Tool, ToolCall
from sapwood.core.errors import InputError
from sapwood.core.image import Image
from sapwood.core.text import cut
from sapwood.core.user_code import describe_error
from sapwood.envs.errors.outages import is_outage
from sapwood.envs.errors.tool_errors import BUG_NOTE, ToolBugStep, blame
from sapwood.envs.truncation import (
    MAX_RESULT,
    bounded,
    error_text,
    pruned,
    refusal_text,
    shorten_messages,
    trace_of,
)

log = logging.getLogger(__name__)

F = TypeVar("F", bound=Callable[..., Any])

_MARK = "sapwood_tool"
_shown: set[tuple[Callable[..., Any], type]] = set()
_MAX_SCHEMA_DEPTH = 40


@dataclass(frozen=True)
class _Marks:
    ends: bool = False
    multiline: bool = False
    irreversible: bool = False


@overload
def tool(function: F, /) -> F: ...
@overload
def tool(*, ends: bool = False, multiline: bool = False, irreversible: bool = False) -> Callable[[F], F]: ...
def tool(
    function: Any = None, /, *, ends: bool = False, multiline: bool = False, irreversible: bool = False
) -> Any:
    """Offer a method of a `ToolEnv` to the model. With `ends`, a good call of it ends the episode."""

    def mark(function: F) -> F:
        setattr(function, _MARK, _Marks(ends, multiline, irreversible))
        return function

    return mark(function) if function else mark


@dataclass(frozen=True)
class ToolFunction:
    call: Callable[..., Any]
    is_method: bool
    arguments: type[BaseModel]
    tool: Tool
    ends: bool


class ToolEnv(Env):
    """An environment whose tools are its `@tool` methods, and any plain `functions`.

    A tool refuses a call by raising `ValueError` or `LookupError`, and the model is told why.
    """

    functions: ClassVar[Sequence[Callable[..., Any]]] = ()
    final_reply = ""
    _functions: Mapping[str, ToolFunction] = {}

    def __init_subclass__(cls) -> None:
        members = {name: value for base in reversed(cls.__mro__) for name, value in vars(base).items()}
        functions = [
            describe_tool(value, is_method=True) for value in members.values() if hasattr(value, _MARK)
        ]
        functions += [describe_tool(function, is_method=False) for function in cls.functions]
        cls._functions = {function.tool.name: function for function in functions}
        cls.tools = [function.tool for function in functions]

    def on_text(self, text: str) -> Step | Awaitable[Step]:
        """With `accepts_text`, answer a reply that calls no tool. By default it is the final one."""
        self.final_reply = text
        return Step(done=True)

    def step(self, action: Action) -> Step | Awaitable[Step]:
        if not action.calls:
            return self.on_text(action.text)
        steps = []
        for call in action.calls:
            steps.append(step := self._run(call))
            if isinstance(step, Step) and step.done:
                break
        finished = [step for step in steps if isinstance(step, Step)]
        return join_steps(finished) if len(finished) == len(steps) else _awaited(steps)

    def _run(self, call: ToolCall) -> Step | Awaitable[Step]:
        function = self._functions[call.name]
        try:
            checked = function.arguments.model_validate(call.arguments)
        except ValidationError as error:
            problems = [f"{'.'.join(map(str, p['loc']))}: {p['msg']}." for p in error.errors()[:3]]
            return Step(" ".join(problems), status="invalid")
        fields = function.arguments.model_fields
        arguments = {str(fields[key].alias): getattr(checked, key) for key in checked.model_fields_set}
        try:
            result = self._invoke(lambda: function.call(*[self] * function.is_method, **arguments))
        except Exception as error:
            return _failed(error, function, arguments)
        if inspect.isawaitable(result):
            return _finish(result, function, arguments)
        return _observed(result, function)

    def _invoke(self, function: Callable[[], Any]) -> Any:
        return function()


async def _finish(pending: Awaitable[Any], function: ToolFunction, arguments: Mapping[str, Any]) -> Step:
    try:
        result = await pending
    except Exception as error:
        return _failed(error, function, arguments)
    return _observed(result, function)


async def _awaited(steps: Sequence[Step | Awaitable[Step]]) -> Step:
    waited = iter(await asyncio.gather(*(step for step in steps if not isinstance(step, Step))))
    return join_steps([step if isinstance(step, Step) else next(waited) for step in steps])


def _observed(result: Any, function: ToolFunction) -> Step:
    ends = function.ends
    if isinstance(result, Step):
        return replace(bounded(result), done=result.done or ends)
    result = pruned(result, MAX_RESULT)
    parts = result if isinstance(result, list | tuple) else [result]
    if any(type(part).__module__.startswith("PIL.") for part in parts):
        raise InputError("A tool returned a Pillow image. Wrap it in sapwood.Image.of.", "state")
    if images := [part for part in parts if isinstance(part, Image)]:
        texts = [str(part) for part in parts if not isinstance(part, Image)]
        return Step("\n".join(texts), ends, images=images)
    if result is None:
        return Step("" if ends else "Done.", done=ends)
    try:
        return Step(_as_text(result), done=ends)
    except (TypeError, ValueError, RecursionError) as error:
        return _bug(error, function)


def _as_text(result: Any) -> str:
    if isinstance(result, BaseModel):
        result = result.model_dump(mode="json")
    if isinstance(result, str):
        return result
    return json.dumps(result, ensure_ascii=False, default=lambda value: cut(str(value), MAX_RESULT))


def _failed(error: Exception, function: ToolFunction, arguments: Mapping[str, Any]) -> Step:
    """Any error but an outage is scored: a model must not escape a low score by causing one."""
    while isinstance(error, ExceptionGroup):  # as from a task group
        error = error.exceptions[0]
    if is_outage(error):
        raise error
    shorten_messages(error)
    fault = blame(error, function.call, arguments)
    if fault == "bug":
        return _bug(error, function)
    message = refusal_text(error)
    if type(error) is not ValueError:
        message = f"{type(error).__name__}: {message}"
    return Step(message, status="invalid" if fault == "invalid" else "tool_error")


def _bug(error: Exception, function: ToolFunction) -> ToolBugStep:
    if (kind := (function.call, type(error))) not in _shown:
        _shown.add(kind)
        log.warning(
            "The tool %s has a bug. Such calls are not trained, and their episodes are still scored. "
            "To refuse a call, raise ValueError. Only this first one is shown.\n%s",
            function.tool.name,
            trace_of(error),
        )
    message = " ".join(error_text(describe_error(error)).split())
    return ToolBugStep(f"{message} {BUG_NOTE}")


def join_steps(steps: Sequence[Step]) -> Step:
    names = {name for step in steps for name in step.shaping}
    kind = ToolBugStep if any(isinstance(step, ToolBugStep) for step in steps) else Step
    return kind(
        [s.observation if isinstance(s.observation, str) else "\n".join(s.observation) for s in steps],
        done=any(step.done for step in steps),
        status=next((step.status for step in steps if step.status != "ok"), "ok"),
        shaping={name: sum(step.shaping.get(name, 0.0) for step in steps) for name in names},
        images=[image for step in steps for image in step.images],
    )


def describe_tool(function: Callable[..., Any], *, is_method: bool) -> ToolFunction:
    marks, name = getattr(function, _MARK, _Marks()), function.__name__
    parameters = list(inspect.signature(function).parameters.values())[is_method:]
    hints = get_type_hints(function, include_extras=True)
    doc = docstring_parser.parse(function.__doc__ or "")
    if odd := [
        p.name for p in parameters if p.name not in hints or p.kind in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
    ]:
        raise InputError(
            f"The tool {function.__qualname__} has no schema for {odd[0]}. Give it a type, such as str."
        )
    explained = {parameter.arg_name: parameter.description for parameter in doc.params}
    # Under aliases, so that a parameter may be called `json` or `schema`.
    fields: dict[str, Any] = {
        f"field{index}": (hints[p.name], Field(... if p.default is p.empty else p.default, alias=p.name))
        for index, p in enumerate(parameters)
    }
    try:
        arguments = create_model(name, __config__=ConfigDict(extra="forbid"), **fields)
        schema = arguments.model_json_schema()
    except PydanticUserError:
        raise InputError(f"The tool {name} takes a type that JSON cannot hold. Use a plainer one.") from None
    schemas = {
        key: inlined(value, schema.get("$defs", {}))
        | ({"description": text} if (text := explained.get(key)) else {})
        for key, value in schema["properties"].items()
    }
    optional = [p.name for p in parameters if p.default is not p.empty]
    declared = Tool(
        name, (doc.description or "").strip(), schemas, optional, marks.multiline, marks.irreversible
    )
    return ToolFunction(function, is_method, arguments, declared, marks.ends)


def tool_from_schema(name: str, description: str | None, schema: Mapping[str, Any]) -> Tool:
    """A tool as other standards describe one: with a JSON schema of all its arguments."""
    parameters = {
        key: inlined(inner if isinstance(inner, dict) else {}, schema.get("$defs", {}))
        for key, inner in schema.get("properties", {}).items()
    }
    optional = [key for key in parameters if key not in schema.get("required", ())]
    return Tool(name, description or "", parameters, optional)


def inlined(schema: Any, definitions: dict[str, Any], depth: int = 0) -> Any:
    """Without references and titles, which chat templates would show as they are."""
    if isinstance(schema, list):
        return [inlined(inner, definitions, depth + 1) for inner in schema]
    if not isinstance(schema, dict):
        return schema
    if depth > _MAX_SCHEMA_DEPTH:
        raise InputError("A tool takes a type that holds itself. Use a plainer one.")
    if "$ref" in schema:
        schema = definitions[schema["$ref"].rpartition("/")[2]] | {
            k: v for k, v in schema.items() if k != "$ref"
        }
    return {
        key: inlined(inner, definitions, depth + 1)
        for key, inner in schema.items()
        if not (key == "title" and isinstance(inner, str))
    }
