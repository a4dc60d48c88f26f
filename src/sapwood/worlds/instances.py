"""A template filled with one row: the request, the task and the calls that it makes."""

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
from sapwood.worlds.goals import reporting_bad_sql
from sapwood.worlds.images import BadSql, DbImage, Values, query

COLUMNS = (
    Column("request"),
    Column("template"),
    Column("values"),
    Column("row", required=False, identifies=True),
)
EXAMPLE = "example/"  # the prefix of a few-shot example's id
_ROW_ID_CHARACTERS = 10


@dataclass(frozen=True)
class TemplateInstance:
    """A template with the values of one of its rows."""

    template: Template
    values: Values

    @property
    def request(self) -> str:
        return self._fill_text(self.template.request)

    @property
    def row(self) -> str:
        """A short hash of the values."""
        return digest(dict(self.values))[:_ROW_ID_CHARACTERS]

    def task(self, prefix: str = "") -> Task:
        """Make the task. Its id and split depend on its row alone, so they outlast changes to the world."""
        name = self.template.name
        row = self.row
        data = {"request": self.request, "template": name, "values": dict(self.values), "row": row}
        return Task(f"{prefix}{name}/{row}", data, split_by_hash(row))

    def call(self, line: str, tools: Sequence[Tool]) -> ToolCall:
        """Make the call that a line of the template stands for."""
        # The line is parsed before it is filled, so that a value is one argument whatever it holds.
        call = parse_call(line, tools, f"template {self.template.name}")
        tool = next(tool for tool in tools if tool.name == call.name)
        arguments = {name: typed(self._fill(value), tool, name) for name, value in call.arguments.items()}
        return ToolCall(call.name, arguments)

    def _fill(self, argument: Any) -> Any:
        if isinstance(argument, list):
            return [self._fill(item) for item in argument]
        if isinstance(argument, dict):
            return {key: self._fill(item) for key, item in argument.items()}
        if not isinstance(argument, str):
            return argument
        # An argument that is one placeholder keeps the type of its value.
        for name, value in self.values.items():
            if name and argument == f"{{{name}}}":
                return value
        return self._fill_text(argument)

    def _fill_text(self, text: str) -> str:
        try:
            return text.format_map(self.values)
        except KeyError as error:
            column = error.args[0]
            problem = f"its rows have no column {column}. {suggest(column, self.values)}"
        except (ValueError, TypeError, IndexError, AttributeError) as error:
            problem = f"{error}. Write a column as {{name}}, and a brace itself twice."
        raise InputError(
            f"In template {self.template.name}, {text!r:.80} cannot be filled: {problem}", "tasks"
        )


def instantiate(template: Template, image: DbImage) -> list[TemplateInstance]:
    """Return an instance for each distinct row of the template's query, shuffled."""
    with reporting_bad_sql(f"template {template.name}", "rows"):
        rows = {repr(row): row for row in query(image, template.rows)}
        if not rows:
            raise BadSql("it gives no row")
        if any(isinstance(cell, bytes) for row in rows.values() for cell in row.values()):
            raise BadSql("it gives a BLOB, and a task holds only text and numbers")
    # Sorting by a hash shuffles the rows, and two rows keep their order when others come or go.
    shuffled = sorted(rows, key=lambda key: digest(template.name, key))
    return [TemplateInstance(template, rows[key]) for key in shuffled]


def parse_call(line: str, tools: Sequence[Tool], owner: str) -> ToolCall:
    """Read a call in the line format. `owner` names its template or claim in the error."""
    parsed = LineFormat(tools).parse(line)
    if not isinstance(parsed, BadCall):
        call = parsed[0]
        return ToolCall(call.name, {name: _unquoted(value) for name, value in call.arguments.items()})
    words = line.split()
    name = words[0] if words else ""
    tools_by_name = {tool.name: tool for tool in tools}
    fix = (
        f"Write it as {usage(tools_by_name[name])}."
        if name in tools_by_name
        else suggest(name, tools_by_name)
    )
    raise InputError(f"In {owner}, {line!r:.80} is no call of a tool. {fix}", "tasks")


def _unquoted(argument: Any) -> Any:
    """Remove the quotes that the line format leaves around a last argument."""
    if isinstance(argument, str) and re.fullmatch(r'"[^"]*"', argument):
        return argument[1:-1]
    return argument
