"""Finding tools and parameters that have no effect, by varying calls and the states that they start in."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from sapwood.core.env import Tool, ToolCall
from sapwood.worlds.checks.calls import CallRunner, Effect, value_pattern
from sapwood.worlds.diff import quoted, tables
from sapwood.worlds.images import BadSql, run_script
from sapwood.worlds.world import CLOSINGS

VARIED_CALLS = 8  # about so many calls of a tool are repeated with another value
MAX_OTHER_VALUES = 4


@dataclass
class IneffectiveTools:
    """The tools and parameters that have no effect, and those that no call uses.

    A parameter is named as `tool.parameter`.
    """

    tools: list[str] = field(default_factory=list)
    parameters: list[str] = field(default_factory=list)
    untried: list[str] = field(default_factory=list)


async def find_ineffective(effects: Iterable[Effect], runner: CallRunner) -> IneffectiveTools:
    accepted_by_tool = defaultdict[str, list[Effect]](list)
    for effect in effects:
        if effect.accepted:
            accepted_by_tool[effect.call.name].append(effect)

    ineffective = IneffectiveTools()
    for tool in runner.world.tools:
        if tool.name in CLOSINGS:
            continue
        accepted = accepted_by_tool[tool.name]
        if not accepted:
            ineffective.untried.append(tool.name)
        elif await _has_no_effect(accepted, runner):
            ineffective.tools.append(tool.name)
        else:
            for parameter in tool.parameters:
                uses = [effect for effect in accepted if parameter in effect.call.arguments]
                if not uses:
                    ineffective.untried.append(f"{tool.name}.{parameter}")
                elif not await _parameter_matters(tool, parameter, uses, runner):
                    ineffective.parameters.append(f"{tool.name}.{parameter}")
    return ineffective


async def _has_no_effect(effects: Sequence[Effect], runner: CallRunner) -> bool:
    """Return whether a tool writes nothing, and gives the same result even for an empty database."""
    first = effects[0]
    if any(effect.changes or not _alike(first, effect) for effect in effects):
        return False
    deletions = "".join(f"DELETE FROM {quoted(table.name)};" for table in tables(first.before))
    try:
        empty = run_script(first.before, f"PRAGMA foreign_keys = OFF; {deletions}")
    except BadSql:  # a trigger guards the rows
        return False
    trace = await runner.run_from(empty, [first.call])
    return all(_alike(first, effect) for effect in trace.effects)


async def _parameter_matters(tool: Tool, parameter: str, uses: Sequence[Effect], runner: CallRunner) -> bool:
    """Return whether another value changes the result or the state of any of the calls."""
    schema = tool.schema_of(parameter)
    used_values = [effect.call.arguments[parameter] for effect in uses]
    distinct_values = {repr(value): value for value in used_values}.values()  # a list has no hash
    known_values = [*schema.get("enum", ()), *distinct_values]
    stride = max(1, len(uses) // VARIED_CALLS)
    for effect in uses[::stride]:
        original = effect.call.arguments[parameter]
        others = [value for value in known_values if value != original][:MAX_OTHER_VALUES]
        # A value outside an enumeration would be refused before the tool saw it.
        if "enum" not in schema:
            others += _nearby_values(original)
        for value in others:
            call = ToolCall(tool.name, {**effect.call.arguments, parameter: value})
            trace = await runner.run_from(effect.before, [call])
            if not all(_alike(effect, varied) for varied in trace.effects):
                return True
    return False


def _nearby_values(value: Any) -> list[Any]:
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int | float):
        return [value + 1, value * 100 + 1000]
    if isinstance(value, str):
        return [f"{value}x"]
    return [type(value)()]


def _alike(first: Effect, second: Effect) -> bool:
    """Return whether two calls did the same. A result that repeats an argument has not thereby used it."""
    first_text = first.result
    second_text = second.result
    for value in [*first.call.arguments.values(), *second.call.arguments.values()]:
        pattern = value_pattern(value)
        first_text = pattern.sub("", first_text)
        second_text = pattern.sub("", second_text)
    return first.status == second.status and first_text == second_text and first.changes == second.changes
