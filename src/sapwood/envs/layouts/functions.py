"""Coding tasks. One in prose, as MBPP's are, is given the form of HumanEval's: a stub to fill."""

import ast
import builtins
import re
import textwrap
import warnings
from collections.abc import Sequence
from typing import Any

from sapwood.envs.files.columns import ColumnValues, TaskTable, decoded

_PROMPTS = ("prompt", "text", "question", "problem", "instruction", "description")
_TESTS = ("test", "tests", "test_list", "assertion", "test_code", "unit_tests", "test_cases")
_SOLUTIONS = ("solution", "canonical_solution", "code", "reference_solution")
_SETUPS = ("test_imports", "test_setup_code")


def code_layout(table: TaskTable) -> dict[str, ColumnValues]:
    prompts = table.find("prompt", _PROMPTS)
    functions = table.find("entry_point", ("entry_point", "function", "function_name", "fn_name"))
    # Without a function's name, it has to be told from asserts that call it.
    tests = table.find("test", _TESTS if functions else ("test_list", *_TESTS))
    solutions = table.find("solution", _SOLUTIONS)
    if not prompts or not tests:
        named = {"prompt": prompts, "test": tests}
        return {name: found for name, found in named.items() if found}
    setups = table.each(_SETUPS)
    further = [] if "test" in table.mapping or tests.name != "test_list" else table.each(["test"])
    further = [found for found in further if found.mostly(lambda test: "assert" in str(test))]  # as MBPP+ has
    visible = table.find("visible_tests", ["visible_tests"])
    columns: dict[str, list[Any]] = {name: [] for name in ("prompt", "entry_point", "test", "visible_tests")}
    for row in range(len(table.rows)):
        task = _task(
            prompt=prompts.values[row],
            function=functions.values[row] if functions else None,
            tests=[test for found in (tests, *further) for test in _texts(found.values[row])],
            setup="\n".join(line for found in setups for line in _texts(found.values[row])),
            solution=str((solutions.values[row] if solutions else None) or ""),
        )
        if visible and visible.values[row] is not None:
            task["visible_tests"] = _texts(visible.values[row])
        for name, values in columns.items():
            values.append(task.get(name))
    test_sources = (*tests.sources, *(found.name for found in (*further, *setups)))
    found = {
        "prompt": ColumnValues(columns["prompt"], prompts.sources),
        "test": ColumnValues(columns["test"], test_sources),
    }
    if any(columns["entry_point"]):
        found["entry_point"] = ColumnValues(columns["entry_point"], (functions or tests).sources)
    if any(columns["visible_tests"]):
        found["visible_tests"] = ColumnValues(columns["visible_tests"], (visible or tests).sources)
    return found | ({"solution": solutions} if solutions else {})


def _task(prompt: Any, function: Any, tests: Sequence[str], setup: str, solution: str) -> dict[str, Any]:
    if prompt is None or not tests:
        return {"prompt": prompt, "entry_point": function, "test": list(tests) or None}
    prompt, reference = str(prompt), _parsed(solution)
    function = function or _function(prompt, tests, reference)
    is_told = function and re.search(
        rf"\b{re.escape(str(function))}\s*\(|`{re.escape(str(function))}`", prompt
    )
    task = {
        "prompt": prompt,
        "entry_point": function,
        "test": [f"{setup}\n{test}".lstrip() for test in tests],
    }
    if is_told or not str(function).isidentifier() or function is None:
        return task
    # One test shows what the function takes and gives. The others stay hidden, or copying them would pass.
    shown = [test.strip() for test in tests[:1] if len(tests) > 1 and test.lstrip().startswith("assert")]
    helpers = _helpers(reference, function, _parsed("\n".join([setup, *tests])))
    task["prompt"] = _stub(prompt, function, reference, [*helpers, *_imports(setup)], shown)
    if shown:
        task["visible_tests"] = task["test"][:1]
    return task


def _texts(value: Any) -> list[str]:
    listed = decoded(value)
    return [str(text) for text in (listed if isinstance(listed, list) else [value]) if text]


def _parsed(code: str) -> ast.Module:
    """Empty if it is not Python."""
    try:
        with warnings.catch_warnings(action="ignore"):  # of escapes in other people's strings
            return ast.parse(code)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return ast.Module([], [])


def _function(prompt: str, tests: Sequence[str], reference: ast.Module) -> str | None:
    """The outermost that the tests call, of those that the task defines or else that Python does not."""
    nodes = ast.walk(_parsed("\n".join(tests)))
    called = [
        node.func.id for node in nodes if isinstance(node, ast.Call) and isinstance(node.func, ast.Name)
    ]
    defined = [node.name for node in reference.body if isinstance(node, ast.FunctionDef)]
    stubs = re.findall(r"^def +(\w+)", prompt, re.M)
    if known := [name for name in called if name in (*defined, *stubs)]:
        return known[0]
    if stubs:  # HumanEval's tests call it by the name `candidate`
        return stubs[-1]
    return next((name for name in called if not hasattr(builtins, name) and name != "candidate"), None)


def _helpers(reference: ast.Module, function: str, tests: ast.Module) -> list[str]:
    """The imports and classes of the solution that the tests use too, and that the task so has to give."""
    used = {node.id for node in ast.walk(tests) if isinstance(node, ast.Name)} - {function}
    given = []
    for node in reference.body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            is_used = any((alias.asname or alias.name) in used for alias in node.names)
        else:
            is_used = isinstance(node, ast.ClassDef) and node.name in used
        if is_used:
            given.append(ast.unparse(node))
    return given


def _imports(setup: str) -> list[str]:
    return [
        ast.unparse(node) for node in _parsed(setup).body if isinstance(node, ast.Import | ast.ImportFrom)
    ]


def _stub(text: str, function: str, reference: ast.Module, above: Sequence[str], shown: Sequence[str]) -> str:
    definitions = [
        node for node in reference.body if isinstance(node, ast.FunctionDef) and node.name == function
    ]
    parameters = _parameters(definitions[-1].args) if definitions else "*args"
    docstring = "\n\n".join([text.strip(), *shown]).replace('"""', "'''")
    prefix = "r" if "\\" in docstring else ""
    body = textwrap.indent(f'{prefix}"""{docstring}\n"""', "    ")
    return "\n\n".join([*dict.fromkeys(above), f"def {function}({parameters}):\n{body}\n"])


def _parameters(arguments: ast.arguments) -> str:
    """Without annotations, and defaults that name something, since the stub lacks the solution's imports."""
    bare = _parsed(f"def f({ast.unparse(arguments)}): pass").body[0]
    assert isinstance(bare, ast.FunctionDef)
    for node in ast.walk(bare.args):
        if isinstance(node, ast.arg):
            node.annotation = None
    for defaults in (bare.args.defaults, bare.args.kw_defaults):
        for index, default in enumerate(defaults):
            if default and any(isinstance(node, ast.Name) for node in ast.walk(default)):
                defaults[index] = ast.Constant(None)
    return ast.unparse(bare.args)
