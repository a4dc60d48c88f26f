"""From a template and a row to a task and its calls."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sapwood.chat.calls import BadCall, LineFormat, typed, usage
from sapwood.core.digest import digest
from sapwood.core.env import Tool, ToolCall
from sapwood.core.errors import InputError, suggest
from sapwood.core.task import Column, Task
from sapwood.envs.datasets.splits import split_by_hash
from sapwood.worlds.definitions import Template
from sapwood.worlds.goals import sql_of
from sapwood.worlds.images import BadSql, DbImage, Values, query

COLUMNS = (Column("request"), Column("template"), Column("values"), Column("row", (), False, identifies=True))
EXAMPLE = "example/"


@dataclass(frozen=True)
class TemplateInstance:
    template: Template
    values: Values

    @property
    def request(self) -> str:
        return _filled(self.template.request, self.values, f"template {self.template.name}")

    @property
    def row(self) -> str:
        return digest(dict(self.values))[:10]

    def task(self, prefix: str = "") -> Task:
        """Its id and its split depend on its row alone, so they outlast a change to the rest of the world."""
        name, row = self.template.name, self.row
        data = {"request": self.request, "template": name, "values": dict(self.values), "row": row}
        return Task(f"{prefix}{name}/{row}", data, split_by_hash(row))

    def call(self, line: str, tools: Sequence[Tool]) -> ToolCall:
        """Parsed before it is filled, so that a value is one argument whatever it holds."""
        call = parsed(line, tools, f"template {self.template.name}")
        tool = next(tool for tool in tools if tool.name == call.name)
        return ToolCall(
            call.name, {key: typed(self._fill(given), tool, key) for key, given in call.arguments.items()}
        )

    def _fill(self, argument: Any) -> Any:
        if isinstance(argument, list):
            return [*map(self._fill, argument)]
        if isinstance(argument, dict):
            return {key: self._fill(inner) for key, inner in argument.items()}
        if not isinstance(argument, str):
            return argument
        whole = next((name for name in self.values if argument == f"{{{name}}}"), None)
        return (
            self.values[whole] if whole else _filled(argument, self.values, f"template {self.template.name}")
        )


def instantiate(template: Template, image: DbImage) -> list[TemplateInstance]:
    """One for each different row, shuffled in a way that no other row has a part in."""
    with sql_of(f"template {template.name}", "rows"):
        rows = {repr(row): row for row in query(image, template.rows)}
        if not rows:
            raise BadSql("it gives no row")
        if any(isinstance(cell, bytes) for row in rows.values() for cell in row.values()):
            raise BadSql("it gives a BLOB, and a task holds only text and numbers")
    return [
        TemplateInstance(template, rows[key])
        for key in sorted(rows, key=lambda key: digest(template.name, key))
    ]


def parsed(line: str, tools: Sequence[Tool], owner: str) -> ToolCall:
    if not isinstance(calls := LineFormat(tools).parse(line), BadCall):
        return ToolCall(calls[0].name, {key: _unquoted(value) for key, value in calls[0].arguments.items()})
    name = "".join(line.split()[:1])
    named = {tool.name: tool for tool in tools}
    mend = f"Write it as {usage(named[name])}." if name in named else suggest(name, named)
    raise InputError(f"In {owner}, {line!r:.80} is no call of a tool. {mend}", "tasks")


def _unquoted(argument: Any) -> Any:
    """The line format leaves the quotes around a last argument."""
    return argument[1:-1] if isinstance(argument, str) and re.fullmatch(r'"[^"]*"', argument) else argument


def _filled(text: str, values: Values, owner: str) -> str:
    try:
        return text.format_map(values)
    except KeyError as error:
        problem = f"its rows have no column {error.args[0]}. {suggest(error.args[0], values)}"
    except (ValueError, TypeError, IndexError, AttributeError) as error:
        problem = f"{error}. Write a column as {{name}}, and a brace itself twice."
    raise InputError(f"In {owner}, {text!r:.80} cannot be filled: {problem}", "tasks")
