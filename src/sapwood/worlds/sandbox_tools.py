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


def stand_ins(code: str) -> list[Callable[..., Any]]:
    """A method for each function whose name has no leading underscore, with its signature and docstring."""
    try:
        statements = (tree := ast.parse(code)).body
        for node in ast.walk(tree):  # half of a surrogate pair is text that no tokenizer takes
            str(getattr(node, "value", "")).encode()
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise InputError(f"A patch's `code` is no Python: {error}. Mend it.", "state") from None
    functions = [one for one in statements if isinstance(one, ast.FunctionDef) and one.name[0] != "_"]
    if not functions:
        raise InputError("A patch's `code` has no tool. Write one as def name(self, book: int).", "state")
    return [_stand_in(function, code) for function in functions]


def call(
    sandbox: Sandbox, code: str, name: str, arguments: Mapping[str, Any], state: DbImage
) -> tuple[Any, DbImage]:
    """The result, and the state after it."""
    request = json.dumps([code, name, arguments, base64.b64encode(zlib.compress(state)).decode()])
    outcome = sandbox.python(f"{_guest()}\nmain({request!r})")
    try:
        status, result, packed = json.loads(outcome.output if outcome.ok else "")
        if status == "invalid":
            return Step(str(result), status="invalid"), state
        if status != "ok":
            return ToolBugStep(f"{result} {BUG_NOTE}"), state
        image = zlib.decompressobj().decompress(base64.b64decode(packed), images.MAX_BYTES)
        if not images.query(image, "SELECT 1 FROM sqlite_master"):
            raise BadSql("it has no table")
    except (ValueError, TypeError, RecursionError, zlib.error, BadSql):
        return Step(f"The tool gave no result: {str(outcome)[-200:]}", status="tool_error"), state
    return result, image


def _stand_in(function: ast.FunctionDef, code: str) -> Callable[..., Any]:
    def method(self: Any, /, **arguments: Any) -> Any:
        return self._in_the_sandbox(code, function.name, arguments)

    signature = _signature(function)
    method.__name__ = method.__qualname__ = function.name
    method.__doc__, method.__dict__["__signature__"] = ast.get_docstring(function), signature
    method.__annotations__ = {p.name: p.annotation for p in list(signature.parameters.values())[1:]}
    return method


def _signature(function: ast.FunctionDef) -> inspect.Signature:
    given, kind = function.args, inspect.Parameter.POSITIONAL_OR_KEYWORD
    try:
        (first, *named), others = (
            given.args,
            [given.vararg, given.kwarg, *given.kwonlyargs, *given.posonlyargs],
        )
        if first.arg != "self" or any(others) or function.decorator_list:
            raise ValueError
        defaults = [inspect.Parameter.empty] * len(named) + [*map(ast.literal_eval, given.defaults)]
        parameters = [
            inspect.Parameter(
                one.arg, kind, default=default, annotation=_TYPES[getattr(one.annotation, "id", "")]
            )
            for one, default in zip(named, defaults[len(given.defaults) :], strict=True)
        ]
        return inspect.Signature([inspect.Parameter("self", kind), *parameters])
    except (ValueError, KeyError, TypeError):
        raise InputError(
            f"In a patch's `code`, write the tool as def {function.name}(self, ...), with no decorator, "
            f"and give each parameter one of the types {', '.join(_TYPES)}.",
            "state",
        ) from None


@functools.cache
def _guest() -> str:
    return (resources.files("sapwood.worlds") / "guest.py").read_text(encoding="utf-8")
