"""The layout of coding tasks. One in prose, as MBPP's are, gets the form of HumanEval's: a stub to fill."""

import ast
import builtins
import re
import textwrap
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sapwood.envs.files.columns import ColumnValues, TaskTable, decoded

_PROMPTS = ("prompt", "text", "question", "problem", "instruction", "description")
_TESTS = ("test", "tests", "test_list", "assertion", "test_code", "unit_tests", "test_cases")
_SOLUTIONS = ("solution", "canonical_solution", "code", "reference_solution")
_SETUPS = ("test_imports", "test_setup_code")


@dataclass
class _CodingTask:
    """The values of one row, each None if the row lacks it."""

    prompt: Any
    entry_point: Any
    tests: list[str] | None
    visible_tests: list[str] | None = None


def code_layout(table: TaskTable) -> dict[str, ColumnValues]:
    """The columns `prompt`, `test`, `entry_point`, `visible_tests` and `solution`, where they are found."""
    prompts = table.find("prompt", _PROMPTS)
    functions = table.find("entry_point", ("entry_point", "function", "function_name", "fn_name"))
    # Without a function's name, it has to be told from asserts that call it.
    tests = table.find("test", _TESTS if functions else ("test_list", *_TESTS))
    solutions = table.find("solution", _SOLUTIONS)
    if not prompts or not tests:
        return {name: column for name, column in [("prompt", prompts), ("test", tests)] if column}
    setups = table.each(_SETUPS)
    test_columns = [tests, *_further_tests(table, tests)]
    visible = table.find("visible_tests", ["visible_tests"])

    tasks = []
    for row in range(len(table.rows)):
        solution = solutions.values[row] if solutions else None
        task = _task(
            prompt=prompts.values[row],
            function=functions.values[row] if functions else None,
            tests=[test for column in test_columns for test in _texts(column.values[row])],
            setup="\n".join(line for column in setups for line in _texts(column.values[row])),
            solution=str(solution or ""),
        )
        if visible and visible.values[row] is not None:
            task.visible_tests = _texts(visible.values[row])
        tasks.append(task)

    test_sources = tuple(column.name for column in (*test_columns, *setups))
    columns = {
        "prompt": ColumnValues([task.prompt for task in tasks], prompts.sources),
        "test": ColumnValues([task.tests for task in tasks], test_sources),
    }
    entry_points = [task.entry_point for task in tasks]
    if any(entry_points):
        columns["entry_point"] = ColumnValues(entry_points, (functions or tests).sources)
    visible_tests = [task.visible_tests for task in tasks]
    if any(visible_tests):
        columns["visible_tests"] = ColumnValues(visible_tests, (visible or tests).sources)
    if solutions:
        columns["solution"] = solutions
    return columns


def _further_tests(table: TaskTable, tests: ColumnValues) -> list[ColumnValues]:
    """The column `test`, if it has more tests beside those of `test_list`, as in MBPP+."""
    if "test" in table.mapping or tests.name != "test_list":
        return []
    return [column for column in table.each(["test"]) if column.mostly(lambda test: "assert" in str(test))]


def _task(prompt: Any, function: Any, tests: Sequence[str], setup: str, solution: str) -> _CodingTask:
    if prompt is None or not tests:
        return _CodingTask(prompt, function, list(tests) or None)
    prompt = str(prompt)
    reference = _parsed(solution)
    function = function or _tested_function(prompt, tests, reference)
    full_tests = [f"{setup}\n{test}".lstrip() for test in tests]
    if function is None or not str(function).isidentifier() or _names_function(prompt, str(function)):
        return _CodingTask(prompt, function, full_tests)

    # One test shows what the function takes and gives. The others stay hidden, or copying them would pass.
    shows_a_test = len(tests) > 1 and tests[0].lstrip().startswith("assert")
    shown = [tests[0].strip()] if shows_a_test else []
    helpers = _helpers(reference, function, _parsed("\n".join([setup, *tests])))
    stub = _stub(prompt, function, reference, [*helpers, *_imports(setup)], shown)
    return _CodingTask(stub, function, full_tests, visible_tests=full_tests[:1] if shows_a_test else None)


def _names_function(prompt: str, function: str) -> bool:
    name = re.escape(function)
    return bool(re.search(rf"\b{name}\s*\(|`{name}`", prompt))


def _texts(value: Any) -> list[str]:
    parsed = decoded(value)
    texts = parsed if isinstance(parsed, list) else [value]
    return [str(text) for text in texts if text]


def _parsed(code: str) -> ast.Module:
    """The code's syntax tree, which is empty if it is not Python."""
    try:
        with warnings.catch_warnings(action="ignore"):  # of escapes in other people's strings
            return ast.parse(code)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return ast.Module([], [])


def _tested_function(prompt: str, tests: Sequence[str], reference: ast.Module) -> str | None:
    """The outermost function that the tests call, of those that the task defines or else Python does not."""
    nodes = ast.walk(_parsed("\n".join(tests)))
    called = [
        node.func.id for node in nodes if isinstance(node, ast.Call) and isinstance(node.func, ast.Name)
    ]
    defined = [node.name for node in reference.body if isinstance(node, ast.FunctionDef)]
    stubs = re.findall(r"^def +(\w+)", prompt, re.M)
    for name in called:
        if name in (*defined, *stubs):
            return name
    if stubs:  # HumanEval's tests call it by the name `candidate`
        return stubs[-1]
    for name in called:
        if not hasattr(builtins, name) and name != "candidate":
            return name
    return None


def _helpers(reference: ast.Module, function: str, tests: ast.Module) -> list[str]:
    """The imports and classes of the solution that the tests use too, and that the task so has to give."""
    used = {node.id for node in ast.walk(tests) if isinstance(node, ast.Name)} - {function}
    helpers = []
    for node in reference.body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            is_used = any((alias.asname or alias.name) in used for alias in node.names)
        else:
            is_used = isinstance(node, ast.ClassDef) and node.name in used
        if is_used:
            helpers.append(ast.unparse(node))
    return helpers


def _imports(setup: str) -> list[str]:
    return [
        ast.unparse(node) for node in _parsed(setup).body if isinstance(node, ast.Import | ast.ImportFrom)
    ]


def _stub(text: str, function: str, reference: ast.Module, above: Sequence[str], shown: Sequence[str]) -> str:
    """The function's first line, under the code `above`, with the task and the `shown` tests as docstring."""
    definitions = [
        node for node in reference.body if isinstance(node, ast.FunctionDef) and node.name == function
    ]
    parameters = _parameters(definitions[-1].args) if definitions else "*args"
    docstring = "\n\n".join([text.strip(), *shown]).replace('"""', "'''")
    prefix = "r" if "\\" in docstring else ""
    body = textwrap.indent(f'{prefix}"""{docstring}\n"""', "    ")
    return "\n\n".join([*dict.fromkeys(above), f"def {function}({parameters}):\n{body}\n"])


def _parameters(arguments: ast.arguments) -> str:
    """The parameters without annotations and defaults that name something, as the stub has no imports."""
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
