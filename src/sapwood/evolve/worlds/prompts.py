"""What a language model is told, to write a patch. Its reply is only ever read as data."""

import contextlib
import inspect
import json
import re
import textwrap
from collections.abc import Mapping
from dataclasses import asdict

from pydantic import ValidationError

from sapwood.chat.calls import usage
from sapwood.chat.reasoning import without_reasoning
from sapwood.config.patches import Patch
from sapwood.core.errors import InputError
from sapwood.core.message import Message
from sapwood.evolve.worlds.inspection import Inspection
from sapwood.evolve.worlds.rules import template_of
from sapwood.verifiers.blocks import NoJsonObject, json_object
from sapwood.worlds.checks.attribution import Culprit
from sapwood.worlds.checks.audit import Fault
from sapwood.worlds.images import query

SHOWN_CHARACTERS = 4000  # of a schema, or of the tools' code

_PARTS = """\
A world is a SQLite database, tools that enforce its rules, templates of tasks, and claims about it.
Reply with one JSON object, with any of these keys:
"sql": statements that make or change its tables and rows.
"code": Python functions, each a whole tool. self.rows(sql, *values) runs a statement and gives dicts. \
Raise ValueError to refuse a call.
"templates": each with a "name". There is a task for each row of the query "rows". Its columns fill {name} \
in the "request" and in the calls of the "solution", and :name in SQL. "required" is SQL that makes the \
changes that the task asks for, and "answer" a query for what it asks about.
"claims": each "says" a rule. After its "actions", the call "refused" is refused, or the query "holds" is \
true."""
_EXAMPLE = {
    "instructions": "You work at a library.",
    "sql": "CREATE TABLE books (id INTEGER PRIMARY KEY, lent INT); WITH RECURSIVE n(i) AS "
    "(SELECT 1 UNION SELECT i + 1 FROM n WHERE i < 40) INSERT INTO books SELECT i, 0 FROM n;",
    "code": 'def lend(self, book: int):\n    """Lend a book."""\n'
    '    if not self.rows("UPDATE books SET lent = 1 WHERE id = ? AND NOT lent RETURNING id", book):\n'
    '        raise ValueError("That book is not in.")\n',
    "templates": [
        {
            "name": "lend",
            "rows": "SELECT id FROM books",
            "request": "Lend me book {id}.",
            "solution": ["lend {id}"],
            "required": "UPDATE books SET lent = 1 WHERE id = :id",
        }
    ],
    "claims": [{"says": "A book is lent once", "actions": ["lend 1"], "refused": "lend 1"}],
}
# A fault of that world, and its repair. After a whole world as its example, a small model writes that again.
_REPAIRS: Mapping[Culprit, tuple[str, Mapping[str, object]]] = {
    "data": ("Book 7 has no value in `lent`", {"sql": "UPDATE books SET lent = 0 WHERE id = 7"}),
    "tool": ("`lend 1` is not refused a second time", {"code": _EXAMPLE["code"]}),
    "task text": (
        "In 'lend', the agent is never told the book",
        {"templates": [{"name": "lend", "request": "Lend me book {id}."}]},
    ),
    "verifier": (
        "In 'lend', its solution lacks `update books (id=7) lent=2` and adds `update books (id=7) lent=1`",
        {"templates": [{"name": "lend", "required": "UPDATE books SET lent = 1 WHERE id = :id"}]},
    ),
}


def to_draft(scenario: str) -> list[Message]:
    return _after("Write a world: a library that lends books.", _EXAMPLE, f"Write a world: {scenario}")


def to_repair(fault: Fault, found: Inspection) -> list[Message]:
    world, template = found.world, template_of(fault, found)
    schema = ";\n".join(
        row["sql"] for row in query(world._image, "SELECT sql FROM sqlite_master WHERE sql > ''")
    )
    lines = [f"Another world has these tables:\n{schema[:SHOWN_CHARACTERS]}"]
    lines.append(f"Its tools are {', '.join(map(usage, world.tools))}.")
    if fault.culprit == "tool":
        lines.append(_code_of(fault, found)[:SHOWN_CHARACTERS])
    elif template:
        fields = {key: value for key, value in asdict(template).items() if value}
        lines.append(f"It has the template {json.dumps(fields, default=list)}")
    evidence, repair = _REPAIRS[fault.culprit]
    asked = f"The {fault.culprit} is at fault. {{}}. Repair that, and nothing else."
    return _after(asked.format(evidence), repair, "\n".join([*lines, asked.format(fault.evidence)]))


def again(opening: list[Message], reply: str, problem: str) -> list[Message]:
    return [*opening, Message.of("assistant", reply), Message.of("user", f"{problem} Write all of it again.")]


def patch_in(reply: str) -> Patch:
    """Its first JSON object, in whose code a line may simply end. Raises `InputError` if that is no patch."""
    try:
        return Patch.model_validate(json_object(without_reasoning(reply), lenient=True))
    except NoJsonObject as error:
        raise InputError(str(error)) from None
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}.") from None


def _after(asked: str, written: Mapping[str, object], request: str) -> list[Message]:
    """The request, after one example."""
    example = [Message.of("user", asked), Message.of("assistant", json.dumps(written))]
    return [Message.of("system", _PARTS), *example, Message.of("user", request)]


def _code_of(fault: Fault, found: Inspection) -> str:
    """Of the tools that its evidence names."""
    world, sources = found.world, []
    for name in (name for name in world._functions if re.search(rf"\b{name}\b", fault.evidence)):
        if written := [patch.code for patch in world._patches if f"def {name}(" in patch.code]:
            sources.append(written[-1])
        else:
            with contextlib.suppress(OSError, TypeError):
                source = textwrap.dedent(inspect.getsource(world._functions[name].call))
                sources.append(re.sub(r"\A@.*\n", "", source))
    return "\n".join(dict.fromkeys(sources))
