"""Turns typed Python functions into tools, and runs the model's calls of them."""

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
from sapwood.envs.errors.tool_errors import BUG_NOTE, ToolBugStep, classify_tool_error
from sapwood.envs.truncation import (
    MAX_RESULT,
    error_text,
    error_trace,
    refusal_text,
    shorten_messages,
    truncate,
    truncate_step,
)

log = logging.getLogger(__name__)

F = TypeVar("F", bound=Callable[..., Any])

_OPTIONS_ATTRIBUTE = "sapwood_tool"  # which `@tool` sets on a function
_MAX_SCHEMA_DEPTH = 40
_MAX_PROBLEMS = 3  # with a call's arguments, that the model is told of

_logged_bugs: set[tuple[Callable[..., Any], type]] = set()  # by tool and class of error


@dataclass(frozen=True)
class _ToolOptions:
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
        setattr(function, _OPTIONS_ATTRIBUTE, _ToolOptions(ends, multiline, irreversible))
        return function

    return mark(function) if function else mark


@dataclass(frozen=True)
class ToolFunction:
    """A function with its declaration as a tool, and the pydantic model that checks its arguments."""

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
        # Bases first, so that tools keep the order of their definition and an override takes the same place.
        members = {name: value for base in reversed(cls.__mro__) for name, value in vars(base).items()}
        methods = [member for member in members.values() if hasattr(member, _OPTIONS_ATTRIBUTE)]
        functions = [describe_tool(method, is_method=True) for method in methods]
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
            step = self._run(call)
            steps.append(step)
            if isinstance(step, Step) and step.done:
                break
        finished = [step for step in steps if isinstance(step, Step)]
        return join_steps(finished) if len(finished) == len(steps) else _join_when_done(steps)

    def _run(self, call: ToolCall) -> Step | Awaitable[Step]:
        function = self._functions[call.name]
        try:
            checked = function.arguments.model_validate(call.arguments)
        except ValidationError as error:
            return Step(_validation_message(error), status="invalid")
        fields = function.arguments.model_fields
        # Only what the model gave is passed, so that the function's own defaults apply.
        arguments = {str(fields[key].alias): getattr(checked, key) for key in checked.model_fields_set}
        instance = [self] if function.is_method else []
        try:
            result = self._invoke(lambda: function.call(*instance, **arguments))
        except Exception as error:
            return _error_step(error, function, arguments)
        if inspect.isawaitable(result):
            return _await_tool(result, function, arguments)
        return _result_step(result, function)

    def _invoke(self, function: Callable[[], Any]) -> Any:
        """Make the call. A world overrides this, to put a transaction around it."""
        return function()


def _validation_message(error: ValidationError) -> str:
    sentences = []
    for problem in error.errors()[:_MAX_PROBLEMS]:
        parameter = ".".join(map(str, problem["loc"]))
        sentences.append(f"{parameter}: {problem['msg']}.")
    return " ".join(sentences)


async def _await_tool(pending: Awaitable[Any], function: ToolFunction, arguments: Mapping[str, Any]) -> Step:
    try:
        result = await pending
    except Exception as error:
        return _error_step(error, function, arguments)
    return _result_step(result, function)


async def _join_when_done(steps: Sequence[Step | Awaitable[Step]]) -> Step:
    """Run the async calls of one reply side by side, and keep all results in the order of the calls."""
    pending = [step for step in steps if not isinstance(step, Step)]
    results = iter(await asyncio.gather(*pending))
    return join_steps([step if isinstance(step, Step) else next(results) for step in steps])


def _result_step(result: Any, function: ToolFunction) -> Step:
    """The step that shows the model what a tool returned."""
    ends = function.ends
    if isinstance(result, Step):
        return replace(truncate_step(result), done=result.done or ends)
    result = truncate(result, MAX_RESULT)
    parts = result if isinstance(result, list | tuple) else [result]
    if any(type(part).__module__.startswith("PIL.") for part in parts):
        raise InputError("A tool returned a Pillow image. Wrap it in sapwood.Image.of.", "state")
    images = [part for part in parts if isinstance(part, Image)]
    if images:
        texts = [str(part) for part in parts if not isinstance(part, Image)]
        return Step("\n".join(texts), done=ends, images=images)
    if result is None:
        return Step("" if ends else "Done.", done=ends)
    try:
        return Step(_as_text(result), done=ends)
    except (TypeError, ValueError, RecursionError) as error:
        return _bug_step(error, function)


def _as_text(result: Any) -> str:
    if isinstance(result, BaseModel):
        result = result.model_dump(mode="json")
    if isinstance(result, str):
        return result
    return json.dumps(result, ensure_ascii=False, default=lambda value: cut(str(value), MAX_RESULT))


def _error_step(error: Exception, function: ToolFunction, arguments: Mapping[str, Any]) -> Step:
    """Any error but an outage is scored: a model must not escape a low score by causing one."""
    while isinstance(error, ExceptionGroup):  # as from a task group
        error = error.exceptions[0]
    if is_outage(error):
        raise error
    shorten_messages(error)
    kind = classify_tool_error(error, function.call, arguments)
    if kind == "bug":
        return _bug_step(error, function)
    message = refusal_text(error)
    if type(error) is not ValueError:  # the message of a KeyError, for one, is only the key
        message = f"{type(error).__name__}: {message}"
    return Step(message, status="invalid" if kind == "invalid" else "tool_error")


def _bug_step(error: Exception, function: ToolFunction) -> ToolBugStep:
    bug = (function.call, type(error))
    if bug not in _logged_bugs:
        _logged_bugs.add(bug)
        log.warning(
            "The tool %s has a bug. Such calls are not trained, and their episodes are still scored. "
            "To refuse a call, raise ValueError. Only this first one is shown.\n%s",
            function.tool.name,
            error_trace(error),
        )
    message = " ".join(error_text(describe_error(error)).split())
    return ToolBugStep(f"{message} {BUG_NOTE}")


def join_steps(steps: Sequence[Step]) -> Step:
    """One step for the several calls of a reply, with an observation for each and the first bad status."""
    observations = [
        step.observation if isinstance(step.observation, str) else "\n".join(step.observation)
        for step in steps
    ]
    bad_statuses = [step.status for step in steps if step.status != "ok"]
    channels = {name for step in steps for name in step.shaping}
    step_class = ToolBugStep if any(isinstance(step, ToolBugStep) for step in steps) else Step
    return step_class(
        observations,
        done=any(step.done for step in steps),
        status=bad_statuses[0] if bad_statuses else "ok",
        shaping={name: sum(step.shaping.get(name, 0.0) for step in steps) for name in channels},
        images=[image for step in steps for image in step.images],
    )


def describe_tool(function: Callable[..., Any], *, is_method: bool) -> ToolFunction:
    """Declare a function as a tool, from its signature and its docstring."""
    options = getattr(function, _OPTIONS_ATTRIBUTE, _ToolOptions())
    name = function.__name__
    parameters = list(inspect.signature(function).parameters.values())
    if is_method:
        parameters = parameters[1:]
    fields = _pydantic_fields(function, parameters)
    try:
        arguments = create_model(name, __config__=ConfigDict(extra="forbid"), **fields)
        schema = arguments.model_json_schema()
    except PydanticUserError:
        raise InputError(f"The tool {name} takes a type that JSON cannot hold. Use a plainer one.") from None

    docstring = docstring_parser.parse(function.__doc__ or "")
    descriptions = {parameter.arg_name: parameter.description for parameter in docstring.params}
    schemas = {}
    for key, parameter_schema in schema["properties"].items():
        schemas[key] = _inline_references(parameter_schema, schema.get("$defs", {}))
        if descriptions.get(key):
            schemas[key]["description"] = descriptions[key]
    declaration = Tool(
        name=name,
        description=(docstring.description or "").strip(),
        parameters=schemas,
        optional=[parameter.name for parameter in parameters if parameter.default is not parameter.empty],
        multiline=options.multiline,
        irreversible=options.irreversible,
    )
    return ToolFunction(function, is_method, arguments, declaration, options.ends)


def _pydantic_fields(function: Callable[..., Any], parameters: Sequence[inspect.Parameter]) -> dict[str, Any]:
    hints = get_type_hints(function, include_extras=True)
    fields = {}
    for index, parameter in enumerate(parameters):
        if parameter.name not in hints or parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
            raise InputError(
                f"The tool {function.__qualname__} has no schema for {parameter.name}. "
                "Give it a type, such as str."
            )
        default = ... if parameter.default is parameter.empty else parameter.default
        # Under an alias, so that a parameter may be called `json` or `schema`.
        fields[f"field{index}"] = (hints[parameter.name], Field(default, alias=parameter.name))
    return fields


def tool_from_schema(name: str, description: str | None, schema: Mapping[str, Any]) -> Tool:
    """A tool as other standards describe one: with a JSON schema of all its arguments."""
    parameters = {
        key: _inline_references(inner if isinstance(inner, dict) else {}, schema.get("$defs", {}))
        for key, inner in schema.get("properties", {}).items()
    }
    optional = [key for key in parameters if key not in schema.get("required", ())]
    return Tool(name, description or "", parameters, optional)


def _inline_references(schema: Any, definitions: dict[str, Any], depth: int = 0) -> Any:
    """A copy of a schema without references and titles, which chat templates would show as they are."""
    if isinstance(schema, list):
        return [_inline_references(inner, definitions, depth + 1) for inner in schema]
    if not isinstance(schema, dict):
        return schema
    if depth > _MAX_SCHEMA_DEPTH:
        raise InputError("A tool takes a type that holds itself. Use a plainer one.")
    if "$ref" in schema:
        definition = definitions[schema["$ref"].rpartition("/")[2]]
        schema = definition | {key: inner for key, inner in schema.items() if key != "$ref"}
    return {
        key: _inline_references(inner, definitions, depth + 1)
        for key, inner in schema.items()
        if not (key == "title" and isinstance(inner, str))  # a property may be named `title` too
    }
