"""Whose fault an exception in a tool is: the model's, or the tool's own."""

import ast
import dis
import inspect
import re
import sysconfig
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import TracebackType
from typing import Any, Literal

from sapwood.core.env import Step
from sapwood.envs.errors.provenance import Arguments, Site

# Invalid: the model called it wrongly. Failed: what the model asked for went wrong, as its program might.
Blame = Literal["invalid", "failed", "bug"]

BUG_NOTE = "(a bug in the tool)"  # ends the result, where the model and the doctor read it

_MAX_MESSAGE = 500  # characters that are searched for a name
_REFUSALS = (ValueError, LookupError)
# Arguments are checked against their types first, so these come from the tool's own code.
_SLIPS = (TypeError, AttributeError, NameError, ImportError, AssertionError, NotImplementedError)
_RUNS_ITS_ARGUMENT = ("eval", "exec", "getattr", "literal_eval")
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_LOOKS_UP = ("pop", "remove", "index")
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


def blame(error: BaseException, tool: Callable[..., Any], given: Mapping[str, Any]) -> Blame:
    """`given` are the model's arguments, by the tool's parameters."""
    entries = _entries(error)
    if _is_on_purpose(entries[-1], tool):
        return "invalid" if isinstance(error, _REFUSALS) else "bug"
    arguments, site = Arguments(given), None
    for entry in entries:
        if _is_the_tools(entry, tool):
            site = Site(entry, arguments, caller=site)
    if isinstance(error, _REFUSALS):
        return "invalid" if _is_refused_argument(error, site, arguments) else "bug"
    is_failed = site is not None and _is_failed_request(error, site)
    return "failed" if is_failed and not _names_the_tools_word(error, arguments) else "bug"


def _entries(error: BaseException) -> list[TracebackType]:
    entries, entry = [], error.__traceback__
    while entry:
        entries.append(entry)
        entry = entry.tb_next
    return entries


def _package(module: object) -> str:
    return str(module).partition(".")[0]


def _is_the_tools(entry: TracebackType, tool: Callable[..., Any]) -> bool:
    """Whether that frame is code of the tool's author, and neither a library's nor the model's."""
    file = entry.tb_frame.f_code.co_filename
    if file.startswith("<"):
        code = getattr(inspect.unwrap(tool), "__code__", None)
        return code is not None and file == code.co_filename
    package = _package(entry.tb_frame.f_globals.get("__name__"))
    return package == _package(tool.__module__) or not (package == "sapwood" or file.startswith(_LIBRARIES))


def _is_on_purpose(innermost: TracebackType, tool: Callable[..., Any]) -> bool:
    """A `raise` in the tool's code, or in a helper of ours such as `World.row`."""
    frame = innermost.tb_frame
    is_ours = _package(frame.f_globals.get("__name__")) == "sapwood"
    is_raise = frame.f_code.co_code[innermost.tb_lasti] == dis.opmap["RAISE_VARARGS"]
    return is_raise and (is_ours or _is_the_tools(innermost, tool))


def _is_refused_argument(error: BaseException, site: Site | None, arguments: Arguments) -> bool:
    node = site.node if site else None
    is_key = isinstance(error, KeyError)
    if site and isinstance(node, ast.Subscript):
        # A row that the model's argument picked out still has the tool's own keys.
        if site.is_the_models(node.slice) or site.is_the_models(node.value, or_picked_by_it=not is_key):
            return True
        if isinstance(node.slice, ast.Constant):
            return False
    if site and isinstance(node, ast.Call):
        operands = [node.func] if is_key else [node.func, *node.args, *node.keywords]
        if any(site.is_the_models(operand, or_picked_by_it=not is_key) for operand in operands):
            return True
    if site and isinstance(node, ast.Tuple | ast.List) and site.is_the_models(node):  # being unpacked
        return True
    if site and _has_only_its_own_operands(site):
        return False
    if is_key:
        return any(map(arguments.holds, error.args[:1]))
    return any(arguments.holds(single or double) for single, double in _QUOTED.findall(str(error)))


def _has_only_its_own_operands(site: Site) -> bool:
    """If so, a word that the error shares with an argument is a coincidence."""
    node = site.node
    if isinstance(node, ast.Subscript):
        operands = [node.slice]
    elif isinstance(node, ast.Call) and (site.callee in _LOOKS_UP or site.only_converts(node.func)):
        operands = [*node.args, *(keyword.value for keyword in node.keywords)]
    else:
        return False
    # An attribute may hold what an earlier call gave.
    return not any(
        isinstance(one, ast.Attribute) or site.is_the_models(one, loosely=True) for one in operands
    )


def _names_the_tools_word(error: BaseException, arguments: Arguments) -> bool:
    """Whether a statement that holds the model's text failed on a part that the tool's author wrote."""
    if isinstance(error, OSError):  # a path is one name, whoever wrote its parts
        return False
    message = str(error)[:_MAX_MESSAGE]
    found = _UNKNOWN_NAME.search(message)
    if not found and arguments.are_plain:
        found = _SYNTAX_ERROR.search(message)
    if not found:
        return False
    words = re.findall(r"[^\W_]+", found[found.lastindex or 0])
    return bool(words) and not any(map(arguments.holds, words))


def _is_failed_request(error: BaseException, site: Site) -> bool:
    """As for a division by the model's zero, or its SQL, its pattern, or its path."""
    node = site.node
    if isinstance(node, ast.BinOp | ast.AugAssign) and isinstance(error, ArithmeticError):
        divisor = node.right if isinstance(node, ast.BinOp) else node.value
        return site.is_the_models(divisor if isinstance(error, ZeroDivisionError) else node)
    if not isinstance(node, ast.Call):
        return False
    if site.callee in _RUNS_ITS_ARGUMENT:
        return any(map(site.is_the_models, node.args[site.callee == "getattr" :][:1]))
    subjects = [node.func, *(node.args or node.keywords)[:1]]
    return not isinstance(error, _SLIPS) and any(map(site.is_the_models, subjects))
