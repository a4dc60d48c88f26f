"""Checks that a harness's settings suit its environments, as far as that shows before a model loads."""

from collections.abc import Collection, Iterable, Sequence

from sapwood.config.harness import HarnessSettings
from sapwood.core.env import Env
from sapwood.core.errors import InputError, suggest
from sapwood.envs.datasets.task_set import TaskSet
from sapwood.envs.live import Outage
from sapwood.harness.parts.formatter import Formatter
from sapwood.harness.parts.guards import Guards, irreversible_tools


def check_harness_settings(settings: HarnessSettings, task_sets: Sequence[TaskSet]) -> None:
    """Raise `InputError` for a setting that cannot work in these environments."""
    for task_set in task_sets:
        _check_allowed_actions(settings, task_set)
        _check_search(settings, task_set)

    tools = [tool for task_set in task_sets for tool in task_set.env.tools]
    tool_names = {tool.name for tool in tools}
    parameter_names = {f"{tool.name}.{name}" for tool in tools for name in tool.parameters}
    _check_names("tools", settings.tools, tool_names | parameter_names)
    _check_names("approve", settings.approve, tool_names)

    # Making the guards imports their functions, and one edit runs the patterns and the code.
    Guards(settings, tools)
    try:
        Formatter(settings).edit("An observation.")
    except Outage as outage:
        raise InputError(f"{outage}.", "harness") from None


def _check_allowed_actions(settings: HarnessSettings, task_set: TaskSet) -> None:
    if task_set.source.kind.allowed_actions is not Env.allowed_actions:
        return
    if settings.allowed_actions:
        fix = "set harness.allowed_actions=false"
    elif settings.lists_actions:
        fix = "take {actions} out of the format"
    else:
        return
    raise InputError(f"{task_set.name} does not list its actions. Define allowed_actions(), or {fix}.")


def _check_search(settings: HarnessSettings, task_set: TaskSet) -> None:
    if not settings.search:
        return
    irreversible = irreversible_tools(settings, task_set.env.tools)
    if irreversible:
        raise InputError(
            f"harness.search would call the irreversible tool {irreversible[0]} "
            "in attempts that it gives up. Leave it out.",
            "harness",
        )


def _check_names(key: str, names: Iterable[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            fix = suggest(name, known) if known else "The environment has no tools, so leave it out."
            raise InputError(f"harness.{key} names {name!r:.80}, which is no tool. {fix}", "harness")
