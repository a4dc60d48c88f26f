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

MAX_RECALLED = 50_000
_RESULTS: dict[Call, str | None] = {}


@dataclass(frozen=True)
class Puzzle:
    program: str = ""
    inputs: tuple[str, ...] = ()
    hint: str = ""

    def __str__(self) -> str:
        hint = f"# {self.hint}" * bool(self.hint)
        return "\n".join(filter(None, [hint, self.program, *(f"f({one})" for one in self.inputs)]))


def read_puzzle(reply: str) -> Puzzle:
    """Its calls of `f` are the inputs, and an opening comment is the hint. Empty if it is no code."""
    code = unfenced(reply)
    try:
        module = _parsed(code, "exec")
        calls = {id(one): arguments for one in module.body if (arguments := _arguments(one)) is not None}
        program = "\n".join(ast.unparse(one) for one in module.body if id(one) not in calls)
    except _UNREADABLE:
        return Puzzle()
    hint = re.match(r"# *(.*)", code)
    inputs = tuple(dict.fromkeys(calls.values()))[:MAX_INPUTS]
    return Puzzle(program if _imports_are_allowed(module) else "", inputs, hint[1] if hint else "")


def same_value(first: str | None, second: str | None) -> bool:
    """False unless both are literals."""
    try:
        ours, theirs = (ast.literal_eval(_parsed(text or "", "eval")) for text in (first, second))
    except _UNREADABLE:
        return False
    return type(ours) is type(theirs) and ours == theirs


def recalled_results(calls: Sequence[Call], box: Sandbox) -> list[str | None]:
    """As `results_of`. A model repeats itself, and a call that has run before needs no sandbox."""
    known = {call: result for call in calls if (result := _RESULTS.get(call))}
    new = [call for call in calls if call not in known]
    results = dict(zip(new, results_of(new, box), strict=True))
    if len(_RESULTS) > MAX_RECALLED:
        _RESULTS.clear()
    _RESULTS.update(results)
    return [known.get(call) or results[call] for call in calls]


def results_of(calls: Sequence[Call], box: Sandbox) -> list[str | None]:
    """The `repr` of each, or None if it fails."""
    if not (distinct := list(dict.fromkeys(calls))):
        return []
    guest = (resources.files(__package__) / "guest.py").read_text(encoding="utf-8")
    outcome = box.run(["python", "-I", "-S", "-c", guest], json.dumps(distinct))
    try:
        known = dict(zip(distinct, json.loads(outcome.output), strict=True))
    except (ValueError, TypeError):  # a program has taken the others down with it
        return [None] if len(calls) == 1 else [results_of([call], box)[0] for call in calls]
    return [known[call] if isinstance(known[call], str) else None for call in calls]


def _parsed(code: str, mode: str) -> Any:
    warnings.filterwarnings("ignore", module=_SOURCE)  # a model's odd syntax is no news for our user
    return ast.parse(code[:MAX_CHARACTERS], _SOURCE, mode)


def _arguments(statement: ast.stmt) -> str | None:
    """Of `f(...)` or `print(f(...))`, if they are literals."""
    match statement:
        case ast.Expr(ast.Call(ast.Name("print"), [inner], [])):
            return _arguments(ast.Expr(inner))
        case ast.Expr(ast.Call(ast.Name("f"), arguments, [])):
            return ", ".join(repr(ast.literal_eval(one)) for one in arguments)
    return None


def _imports_are_allowed(module: ast.Module) -> bool:
    nodes = list(ast.walk(module))
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)]
    return all(name.partition(".")[0] in _MAY_IMPORT for name in names)
