"""The prompts that ask a language model for a patch to a world, and reading the patch in its reply."""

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
from sapwood.verifiers.blocks import NoJsonObject, json_object
from sapwood.worlds.checks.attribution import Culprit
from sapwood.worlds.checks.audit import Fault
from sapwood.worlds.images import query

SHOWN_CHARACTERS = 4000  # of a schema, or of the tools' code

_SYSTEM_PROMPT = """\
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
_EXAMPLE_WORLD = {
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
_EXAMPLE_REPAIRS: Mapping[Culprit, tuple[str, Mapping[str, object]]] = {
    "data": ("Book 7 has no value in `lent`", {"sql": "UPDATE books SET lent = 0 WHERE id = 7"}),
    "tool": ("`lend 1` is not refused a second time", {"code": _EXAMPLE_WORLD["code"]}),
    "task text": (
        "In 'lend', the agent is never told the book",
        {"templates": [{"name": "lend", "request": "Lend me book {id}."}]},
    ),
    "verifier": (
        "In 'lend', its solution lacks `update books (id=7) lent=2` and adds `update books (id=7) lent=1`",
        {"templates": [{"name": "lend", "required": "UPDATE books SET lent = 1 WHERE id = :id"}]},
    ),
}


def draft_prompt(scenario: str) -> list[Message]:
    """Ask for a whole world."""
    example_request = "Write a world: a library that lends books."
    return _one_shot(example_request, _EXAMPLE_WORLD, f"Write a world: {scenario}")


def repair_prompt(fault: Fault, inspection: Inspection) -> list[Message]:
    """Ask for the repair of one fault, and show the part of the world that has it."""
    world = inspection.world
    statements = query(world._image, "SELECT sql FROM sqlite_master WHERE sql > ''")
    schema = ";\n".join(row["sql"] for row in statements)
    lines = [
        f"Another world has these tables:\n{schema[:SHOWN_CHARACTERS]}",
        f"Its tools are {', '.join(map(usage, world.tools))}.",
    ]
    template = inspection.template_of(fault)
    if fault.culprit == "tool":
        lines.append(_tool_sources(fault, inspection)[:SHOWN_CHARACTERS])
    elif template:
        fields = {key: value for key, value in asdict(template).items() if value}
        lines.append(f"It has the template {json.dumps(fields, default=list)}")
    lines.append(_repair_request(fault.culprit, fault.evidence))

    example_evidence, example_repair = _EXAMPLE_REPAIRS[fault.culprit]
    return _one_shot(_repair_request(fault.culprit, example_evidence), example_repair, "\n".join(lines))


def retry_prompt(prompt: list[Message], reply: str, problem: str) -> list[Message]:
    """Continue a prompt with the model's last reply, and with what was wrong with it."""
    return [*prompt, Message.of("assistant", reply), Message.of("user", f"{problem} Write all of it again.")]


def patch_in(reply: str) -> Patch:
    """Read a reply's first JSON object as a patch, or raise `InputError`. Nothing in it runs here."""
    try:
        return Patch.model_validate(json_object(without_reasoning(reply), lenient=True))
    except NoJsonObject as error:
        raise InputError(str(error)) from None
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(map(str, problem["loc"]))
        raise InputError(f"{key}: {problem['msg']}.") from None


def _repair_request(culprit: Culprit, evidence: str) -> str:
    return f"The {culprit} is at fault. {evidence}. Repair that, and nothing else."


def _one_shot(example_request: str, example_patch: Mapping[str, object], request: str) -> list[Message]:
    return [
        Message.of("system", _SYSTEM_PROMPT),
        Message.of("user", example_request),
        Message.of("assistant", json.dumps(example_patch)),
        Message.of("user", request),
    ]


def _tool_sources(fault: Fault, inspection: Inspection) -> str:
    """Return the code of the tools that a fault's evidence names."""
    world = inspection.world
    sources = []
    for name, function in world._functions.items():
        if not re.search(rf"\b{name}\b", fault.evidence):
            continue
        rewrites = [patch.code for patch in world._patches if f"def {name}(" in patch.code]
        if rewrites:
            sources.append(rewrites[-1])
            continue
        with contextlib.suppress(OSError, TypeError):  # its source may not be available
            source = textwrap.dedent(inspect.getsource(function.call))
            sources.append(re.sub(r"\A@.*\n", "", source))  # a patch's tools have no decorator
    return "\n".join(dict.fromkeys(sources))
