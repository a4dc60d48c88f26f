"""Decides whose fault an exception in a tool is: the model's, or the tool's own."""

import ast
import dis
import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import TracebackType
from typing import Any, Literal

from sapwood.core.env import Step
from sapwood.core.user_code import is_user_file
from sapwood.envs.errors.provenance import ErrorSite, ToolArguments

# Invalid: the model called it wrongly. Failed: what the model asked for went wrong, as its program might.
ToolErrorKind = Literal["invalid", "failed", "bug"]

BUG_NOTE = "(a bug in the tool)"  # ends the result, where the model and the doctor read it

_MAX_MESSAGE = 500  # characters that are searched for a name
_REFUSALS = (ValueError, LookupError)
# Arguments are checked against their types first, so these come from the tool's own code.
_PROGRAMMING_ERRORS = (TypeError, AttributeError, NameError, ImportError, AssertionError, NotImplementedError)
# Functions that evaluate an argument, with the position of that argument.
_EVALUATED_ARGUMENT = {"eval": 0, "exec": 0, "literal_eval": 0, "getattr": 1}
_LOOKUP_METHODS = ("pop", "remove", "index")
# In the words of SQLite, PostgreSQL, MySQL, DuckDB and Python.
_UNKNOWN_NAME = re.compile(
    r"""(?:no such (?:table|column|function):|has no column named|Unknown column) '?([\w.]+)"""
    r"""|([\w.]+)["']? (?:does not exist|doesn't exist|is not defined)"""
)
_SYNTAX_ERROR = re.compile(r"""near ["'](\w+)""")
_QUOTED = re.compile(r"'([^']+)'|\"([^\"]+)\"")


@dataclass(frozen=True)
class ToolBugStep(Step):
    """The result of a call that met a bug. The episode is scored, and the call is not trained."""

    status: Literal["ok", "invalid", "tool_error"] = "tool_error"


def classify_tool_error(
    error: BaseException, tool: Callable[..., Any], model_arguments: Mapping[str, Any]
) -> ToolErrorKind:
    """Tell from the traceback whether the model's arguments or the tool's code caused `error`."""
    entries = _traceback_entries(error)
    if _is_explicit_raise(entries[-1], tool):
        return "invalid" if isinstance(error, _REFUSALS) else "bug"

    # Follow the arguments down the tool's own frames, to the innermost one.
    arguments = ToolArguments(model_arguments)
    site = None
    for entry in entries:
        if _is_tool_code(entry, tool):
            site = ErrorSite(entry, arguments, caller=site)

    if isinstance(error, _REFUSALS):
        return "invalid" if _is_refused_argument(error, site, arguments) else "bug"
    if site and _is_failed_request(error, site) and not _names_text_of_tool(error, arguments):
        return "failed"
    return "bug"


def _traceback_entries(error: BaseException) -> list[TracebackType]:
    entries = []
    entry = error.__traceback__
    while entry:
        entries.append(entry)
        entry = entry.tb_next
    return entries


def _package(module: object) -> str:
    return str(module).partition(".")[0]


def _is_tool_code(entry: TracebackType, tool: Callable[..., Any]) -> bool:
    """Whether that frame is code of the tool's author, and neither a library's nor the model's."""
    file = entry.tb_frame.f_code.co_filename
    if file.startswith("<"):  # compiled from a text, which is the model's unless the tool came from it too
        code = getattr(inspect.unwrap(tool), "__code__", None)
        return code is not None and file == code.co_filename
    package = _package(entry.tb_frame.f_globals.get("__name__"))
    return package == _package(tool.__module__) or is_user_file(file)


def _is_explicit_raise(innermost: TracebackType, tool: Callable[..., Any]) -> bool:
    """Whether it is a `raise` in the tool's code, or in a helper of ours such as `World.row`."""
    frame = innermost.tb_frame
    is_ours = _package(frame.f_globals.get("__name__")) == "sapwood"
    is_raise = frame.f_code.co_code[innermost.tb_lasti] == dis.opmap["RAISE_VARARGS"]
    return is_raise and (is_ours or _is_tool_code(innermost, tool))


def _is_refused_argument(error: BaseException, site: ErrorSite | None, arguments: ToolArguments) -> bool:
    """Whether a `ValueError` or a `LookupError` is about a value of the model's."""
    is_key_error = isinstance(error, KeyError)
    if site:
        node = site.node
        # A row that the model's argument picked out still has the tool's own keys.
        or_filtered = not is_key_error
        if isinstance(node, ast.Subscript):
            if site.is_from_model(node.slice) or site.is_from_model(node.value, or_filtered=or_filtered):
                return True
            if isinstance(node.slice, ast.Constant):
                return False
        if isinstance(node, ast.Call):
            operands = [node.func] if is_key_error else [node.func, *node.args, *node.keywords]
            if any(site.is_from_model(operand, or_filtered=or_filtered) for operand in operands):
                return True
        if isinstance(node, ast.Tuple | ast.List) and site.is_from_model(node):  # being unpacked
            return True
        if _has_only_own_operands(site):
            return False
    # The source did not decide it, so look for an argument in the message.
    if is_key_error:
        return bool(error.args) and arguments.contains(error.args[0])
    return any(arguments.contains(single or double) for single, double in _QUOTED.findall(str(error)))


def _has_only_own_operands(site: ErrorSite) -> bool:
    """Whether the failing expression has none of the model's values, even if its message quotes one."""
    node = site.node
    if isinstance(node, ast.Subscript):
        operands = [node.slice]
    elif isinstance(node, ast.Call) and (site.callee in _LOOKUP_METHODS or site.only_converts(node.func)):
        operands = [*node.args, *(keyword.value for keyword in node.keywords)]
    else:
        return False
    # An attribute may hold what an earlier call gave.
    return not any(
        isinstance(operand, ast.Attribute) or site.is_from_model(operand, loosely=True)
        for operand in operands
    )


def _names_text_of_tool(error: BaseException, arguments: ToolArguments) -> bool:
    """Whether a statement that holds the model's text failed on a part that the tool's author wrote."""
    if isinstance(error, OSError):  # a path is one name, whoever wrote its parts
        return False
    message = str(error)[:_MAX_MESSAGE]
    match = _UNKNOWN_NAME.search(message)
    if not match and arguments.are_plain:
        match = _SYNTAX_ERROR.search(message)
    if not match:
        return False
    words = re.findall(r"[^\W_]+", match[match.lastindex or 0])
    return bool(words) and not any(map(arguments.contains, words))


def _is_failed_request(error: BaseException, site: ErrorSite) -> bool:
    """Whether what failed is the model's own request, as with its zero divisor, SQL, pattern or path."""
    node = site.node
    if isinstance(node, ast.BinOp | ast.AugAssign) and isinstance(error, ArithmeticError):
        divisor = node.right if isinstance(node, ast.BinOp) else node.value
        return site.is_from_model(divisor if isinstance(error, ZeroDivisionError) else node)
    if not isinstance(node, ast.Call):
        return False
    if site.callee in _EVALUATED_ARGUMENT:
        position = _EVALUATED_ARGUMENT[site.callee]
        return position < len(node.args) and site.is_from_model(node.args[position])
    if isinstance(error, _PROGRAMMING_ERRORS):
        return False
    first_argument = (node.args or node.keywords)[:1]
    return any(map(site.is_from_model, [node.func, *first_argument]))
