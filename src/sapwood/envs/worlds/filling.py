"""From a template and a row to a task and its calls."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sapwood.chat.calls import BadCall, LineFormat, usage
from sapwood.core.digest import digest
from sapwood.core.env import Tool, ToolCall
from sapwood.core.errors import InputError, suggest
from sapwood.core.task import Column, Task
from sapwood.envs.worlds.definitions import Template
from sapwood.envs.worlds.goals import sql_of
from sapwood.envs.worlds.images import BadSql, Image, Values, query

COLUMNS = (Column("request", identifies=True), Column("template"), Column("values"))
EXAMPLE = "example/"


@dataclass(frozen=True)
class Filling:
    template: Template
    values: Values

    @property
    def request(self) -> str:
        return _filled(self.template.request, self.values, f"template {self.template.name}")

    def task(self, prefix: str = "") -> Task:
        """Its id depends on its row alone, so it outlasts a change to the rest of the world."""
        name = self.template.name
        data = {"request": self.request, "template": name, "values": dict(self.values)}
        return Task(f"{prefix}{name}/{digest(data['values'])[:10]}", data)

    def call(self, line: str, tools: Sequence[Tool]) -> ToolCall:
        """Parsed before it is filled, so that a value is one argument whatever it holds."""
        owner = f"template {self.template.name}"
        call = parsed(line, tools, owner)

        def filled(argument: Any) -> Any:
            if not isinstance(argument, str):
                return argument
            whole = next((name for name in self.values if argument == f"{{{name}}}"), None)
            return self.values[whole] if whole else _filled(argument, self.values, owner)

        return ToolCall(call.name, {name: filled(value) for name, value in call.arguments.items()})


def fillings(template: Template, image: Image) -> list[Filling]:
    """One for each different row, in an order that is shuffled and always the same."""
    with sql_of(f"template {template.name}", "rows"):
        rows = {repr(row): row for row in query(image, template.rows)}
        if not rows:
            raise BadSql("it gives no row")
        if any(isinstance(cell, bytes) for row in rows.values() for cell in row.values()):
            raise BadSql("it gives a BLOB, and a task holds only text and numbers")
    order = random.Random(template.name).sample(sorted(rows), len(rows))
    return [Filling(template, rows[key]) for key in order]


def parsed(line: str, tools: Sequence[Tool], owner: str) -> ToolCall:
    if not isinstance(calls := LineFormat(tools).parse(line), BadCall):
        return calls[0]
    name, named = "".join(line.split()[:1]), {tool.name: tool for tool in tools}
    mend = f"Write it as {usage(named[name])}." if name in named else suggest(name, named)
    raise InputError(f"In {owner}, {line!r:.80} is no call of a tool. {mend}", "tasks")


def _filled(text: str, values: Values, owner: str) -> str:
    try:
        return text.format_map(values)
    except KeyError as error:
        problem = f"its rows have no column {error.args[0]}. {suggest(error.args[0], values)}"
    except (ValueError, TypeError, IndexError, AttributeError) as error:
        problem = f"{error}. Write a column as {{name}}, and a brace itself twice."
    raise InputError(f"In {owner}, {text!r:.80} cannot be filled: {problem}", "tasks")
