"""Tools and parameters that make no difference, found by changing them and calling again."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from sapwood.core.env import Tool, ToolCall
from sapwood.worlds.checks.calls import CallRunner, Effect, value_pattern
from sapwood.worlds.diff import quoted, tables
from sapwood.worlds.images import BadSql, after
from sapwood.worlds.world import CLOSINGS

CALLS = 8  # of a tool that are changed
OTHER_VALUES = 4


@dataclass
class IneffectiveTools:
    """A parameter is named as `tool.parameter`."""

    tools: list[str] = field(default_factory=list)
    parameters: list[str] = field(default_factory=list)
    untried: list[str] = field(default_factory=list)


async def find_ineffective(effects: Iterable[Effect], runner: CallRunner) -> IneffectiveTools:
    found, by_tool = IneffectiveTools(), defaultdict[str, list[Effect]](list)
    for effect in effects:
        by_tool[effect.call.name] += [effect] * effect.accepted
    for tool in runner.world.tools:
        if tool.name in CLOSINGS:
            continue
        if not (calls := by_tool[tool.name]):
            found.untried.append(tool.name)
        elif await _is_dead(calls, runner):
            found.tools.append(tool.name)
        else:
            for name in tool.parameters:
                if not (giving := [effect for effect in calls if name in effect.call.arguments]):
                    found.untried.append(f"{tool.name}.{name}")
                elif not await _matters(tool, name, giving, runner):
                    found.parameters.append(f"{tool.name}.{name}")
    return found


async def _is_dead(calls: Sequence[Effect], runner: CallRunner) -> bool:
    """It writes nothing, and says the same even of an empty database."""
    first = calls[0]
    if any(effect.changes or not _alike(first, effect) for effect in calls):
        return False
    emptying = "".join(f"DELETE FROM {quoted(table.name)};" for table in tables(first.before))
    try:
        empty = after(first.before, f"PRAGMA foreign_keys = OFF; {emptying}")
    except BadSql:  # a trigger guards the rows
        return False
    return all(_alike(first, effect) for effect in (await runner.rehearse([first.call], empty)).effects)


async def _matters(tool: Tool, name: str, calls: Sequence[Effect], runner: CallRunner) -> bool:
    seen = list({repr(value := effect.call.arguments[name]): value for effect in calls}.values())
    for effect in calls[:: max(1, len(calls) // CALLS)]:
        given = effect.call.arguments[name]
        others = [value for value in [*tool.schema_of(name).get("enum", ()), *seen] if value != given]
        # A value that its schema forbids would be refused before the tool saw it.
        near = [] if "enum" in tool.schema_of(name) else _near(given)
        for value in [*others[:OTHER_VALUES], *near]:
            call = ToolCall(tool.name, {**effect.call.arguments, name: value})
            if not all(
                _alike(effect, other) for other in (await runner.rehearse([call], effect.before)).effects
            ):
                return True
    return False


def _near(value: Any) -> list[Any]:
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int | float):
        return [value + 1, value * 100 + 1000]
    return [f"{value}x"] if isinstance(value, str) else [type(value)()]


def _alike(first: Effect, second: Effect) -> bool:
    """To say an argument back is not to use it."""
    texts = [first.result, second.result]
    for value in [*first.call.arguments.values(), *second.call.arguments.values()]:
        texts = [value_pattern(value).sub("", text) for text in texts]
    return (first.status, texts[0], first.changes) == (second.status, texts[1], second.changes)
