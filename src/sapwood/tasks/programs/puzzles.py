"""A program with its inputs: reading one from a reply, and running it in the sandbox."""

import ast
import json
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Any

from sapwood.sandbox import Sandbox
from sapwood.verifiers.blocks import unfenced

MAX_CHARACTERS = 10_000
MAX_INPUTS = 10
_SOURCE = "<puzzle>"
_UNREADABLE = (SyntaxError, ValueError, TypeError, ArithmeticError, MemoryError, RecursionError)
# The rest of the library has clocks, chance and files in it.
_MAY_IMPORT = {"bisect", "collections", "functools", "heapq", "itertools", "math", "operator", "re", "string"}

Call = tuple[str, str]  # a program that defines `f`, and the arguments as text

MAX_CACHED_RESULTS = 50_000
_RESULTS: dict[Call, str | None] = {}


@dataclass(frozen=True)
class Puzzle:
    """A program that defines `f`, with the arguments of some calls of it, each as text."""

    program: str = ""
    inputs: tuple[str, ...] = ()
    hint: str = ""

    def __str__(self) -> str:
        lines = []
        if self.hint:
            lines.append(f"# {self.hint}")
        if self.program:
            lines.append(self.program)
        lines += [f"f({arguments})" for arguments in self.inputs]
        return "\n".join(lines)


def read_puzzle(reply: str) -> Puzzle:
    """Read a puzzle from a reply, or return an empty one if the reply is no code.

    Its calls of `f` are the inputs, and an opening comment is the hint.
    """
    code = unfenced(reply)
    program_lines = []
    inputs = []
    try:
        module = _parse(code, "exec")
        for statement in module.body:
            arguments = _arguments(statement)
            if arguments is None:
                program_lines.append(ast.unparse(statement))
            else:
                inputs.append(arguments)
    except _UNREADABLE:
        return Puzzle()
    comment = re.match(r"# *(.*)", code)
    return Puzzle(
        program="\n".join(program_lines) if _imports_are_allowed(module) else "",
        inputs=tuple(dict.fromkeys(inputs))[:MAX_INPUTS],
        hint=comment[1] if comment else "",
    )


def same_value(first: str | None, second: str | None) -> bool:
    """Return whether both texts are literals with the same type and value."""
    try:
        first_value = ast.literal_eval(_parse(first or "", "eval"))
        second_value = ast.literal_eval(_parse(second or "", "eval"))
    except _UNREADABLE:
        return False
    return type(first_value) is type(second_value) and first_value == second_value


def cached_results(calls: Sequence[Call], box: Sandbox) -> list[str | None]:
    """Return `results_of` the calls, from a cache where possible, since a model repeats itself."""
    known = {call: result for call in calls if (result := _RESULTS.get(call))}
    new = [call for call in calls if call not in known]
    results = dict(zip(new, results_of(new, box), strict=True))
    if len(_RESULTS) > MAX_CACHED_RESULTS:
        _RESULTS.clear()
    _RESULTS.update(results)
    return [known.get(call) or results[call] for call in calls]


def results_of(calls: Sequence[Call], box: Sandbox) -> list[str | None]:
    """Run the calls in the sandbox, and return the `repr` of each result, or None for a call that fails."""
    distinct = list(dict.fromkeys(calls))
    if not distinct:
        return []
    guest = (resources.files(__package__) / "guest.py").read_text(encoding="utf-8")
    outcome = box.run(["python", "-I", "-S", "-c", guest], json.dumps(distinct))
    try:
        known = dict(zip(distinct, json.loads(outcome.output), strict=True))
    except (ValueError, TypeError):
        if len(calls) == 1:
            return [None]
        # One program has broken the whole batch, so each call runs again by itself.
        return [results_of([call], box)[0] for call in calls]
    return [known[call] if isinstance(known[call], str) else None for call in calls]


def _parse(code: str, mode: str) -> Any:
    warnings.filterwarnings("ignore", module=_SOURCE)  # warnings about a model's code are not for our user
    return ast.parse(code[:MAX_CHARACTERS], _SOURCE, mode)


def _arguments(statement: ast.stmt) -> str | None:
    """Return the arguments of `f(...)` or `print(f(...))` as text. It raises unless they are literals."""
    match statement:
        case ast.Expr(ast.Call(ast.Name("print"), [inner], [])):
            return _arguments(ast.Expr(inner))
        case ast.Expr(ast.Call(ast.Name("f"), arguments, [])):
            return ", ".join(repr(ast.literal_eval(argument)) for argument in arguments)
    return None


def _imports_are_allowed(module: ast.Module) -> bool:
    nodes = list(ast.walk(module))
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)]
    return all(name.partition(".")[0] in _MAY_IMPORT for name in names)
