"""A patch's code as tools. Here it is only parsed: each call runs in the sandbox, on a copy of the state."""

import ast
import base64
import functools
import inspect
import json
import zlib
from collections.abc import Callable, Mapping
from importlib import resources
from typing import Any

from sapwood.core.env import Step
from sapwood.core.errors import InputError
from sapwood.envs.errors.tool_errors import BUG_NOTE, ToolBugStep
from sapwood.sandbox import Sandbox
from sapwood.worlds import images
from sapwood.worlds.images import BadSql, DbImage

_TYPES = {kind.__name__: kind for kind in (int, float, str, bool)}


def tool_stubs(code: str) -> list[Callable[..., Any]]:
    """Return a method for each public function of `code`, with its signature and docstring."""
    try:
        module = ast.parse(code)
        # This refuses half of a surrogate pair, which is text that no tokenizer takes.
        for node in ast.walk(module):
            str(getattr(node, "value", "")).encode()
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise InputError(f"A patch's `code` is no Python: {error}. Fix it.", "state") from None
    functions = [
        statement
        for statement in module.body
        if isinstance(statement, ast.FunctionDef) and not statement.name.startswith("_")
    ]
    if not functions:
        raise InputError("A patch's `code` has no tool. Write one as def name(self, book: int).", "state")
    return [_stub(function, code) for function in functions]


def call(
    sandbox: Sandbox, code: str, name: str, arguments: Mapping[str, Any], state: DbImage
) -> tuple[Any, DbImage]:
    """Run one tool of `code` in the sandbox, and return its result and the state after it."""
    packed_state = base64.b64encode(zlib.compress(state)).decode()
    request = json.dumps([code, name, arguments, packed_state])
    outcome = sandbox.python(f"{_guest_source()}\nmain({request!r})")
    # A model may have written the code, so nothing in the reply is trusted.
    try:
        status, result, packed_state = json.loads(outcome.output if outcome.ok else "")
        if status == "invalid":
            return Step(str(result), status="invalid"), state
        if status != "ok":
            return ToolBugStep(f"{result} {BUG_NOTE}"), state
        # The size is limited, since a few bytes can unpack to any length.
        new_state = zlib.decompressobj().decompress(base64.b64decode(packed_state), images.MAX_BYTES)
        if not images.query(new_state, "SELECT 1 FROM sqlite_master"):
            raise BadSql("it has no table")
    except (ValueError, TypeError, RecursionError, zlib.error, BadSql):
        return Step(f"The tool gave no result: {str(outcome)[-200:]}", status="tool_error"), state
    return result, new_state


def _stub(function: ast.FunctionDef, code: str) -> Callable[..., Any]:
    def method(self: Any, /, **arguments: Any) -> Any:
        return self._call_in_sandbox(code, function.name, arguments)

    try:
        parameters = _parameters(function)
        receiver = inspect.Parameter("self", inspect.Parameter.POSITIONAL_OR_KEYWORD)
        signature = inspect.Signature([receiver, *parameters])
    except (ValueError, KeyError, TypeError):
        raise InputError(
            f"In a patch's `code`, write the tool as def {function.name}(self, ...), with no decorator, "
            f"and give each parameter one of the types {', '.join(_TYPES)}.",
            "state",
        ) from None
    method.__name__ = method.__qualname__ = function.name
    method.__doc__ = ast.get_docstring(function)
    method.__dict__["__signature__"] = signature
    method.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return method


def _parameters(function: ast.FunctionDef) -> list[inspect.Parameter]:
    """Return the parameters after `self`, or raise unless each is plain and has one of the `_TYPES`."""
    arguments = function.args
    first, *named = arguments.args
    has_other_kinds = arguments.vararg or arguments.kwarg or arguments.kwonlyargs or arguments.posonlyargs
    if first.arg != "self" or has_other_kinds or function.decorator_list:
        raise ValueError("it is no plain method")
    # The defaults belong to the last parameters.
    defaults = [ast.literal_eval(default) for default in arguments.defaults]
    padded_defaults = [inspect.Parameter.empty] * len(named) + defaults
    return [
        inspect.Parameter(
            argument.arg,
            inspect.Parameter.POSITIONAL_OR_KEYWORD,
            default=default,
            annotation=_TYPES[getattr(argument.annotation, "id", "")],
        )
        for argument, default in zip(named, padded_defaults[len(defaults) :], strict=True)
    ]


@functools.cache
def _guest_source() -> str:
    return (resources.files("sapwood.worlds") / "guest.py").read_text(encoding="utf-8")
