"""Whether a harness's parts suit its environments, as far as that shows before a model loads."""

from collections.abc import Sequence

from sapwood.config.harness import HarnessSettings
from sapwood.core.env import Env
from sapwood.core.errors import InputError, suggest
from sapwood.envs.datasets.task_set import TaskSet
from sapwood.envs.live import Outage
from sapwood.harness.parts.formatter import Formatter
from sapwood.harness.parts.guards import Guards, irreversible_tools


def check_harness_settings(settings: HarnessSettings, task_sets: Sequence[TaskSet]) -> None:
    for tasks in task_sets:
        name, lists = tasks.name, tasks.source.kind.allowed_actions is not Env.allowed_actions
        if (settings.allowed_actions or settings.lists_actions) and not lists:
            mend = (
                "set harness.allowed_actions=false"
                if settings.allowed_actions
                else "take {actions} out of the format"
            )
            raise InputError(f"{name} does not list its actions. Define allowed_actions(), or {mend}.")
        if settings.search and (irreversible := irreversible_tools(settings, tasks.env.tools)):
            raise InputError(
                f"harness.search would call the irreversible tool {irreversible[0]} "
                "in attempts that it gives up. Leave it out.",
                "harness",
            )
    tools = [tool for tasks in task_sets for tool in tasks.env.tools]
    names = {tool.name for tool in tools}
    parameters = {f"{tool.name}.{name}" for tool in tools for name in tool.parameters}
    for key, given, known in (
        ("tools", settings.tools, names | parameters),
        ("approve", settings.approve, names),
    ):
        if unknown := [name for name in given if name not in known]:
            mend = suggest(unknown[0], known) if known else "The environment has no tools, so leave it out."
            raise InputError(f"harness.{key} names {unknown[0]!r:.80}, which is no tool. {mend}", "harness")
    Guards(settings, tools)
    try:
        Formatter(settings).edited("An observation.")
    except Outage as outage:
        raise InputError(f"{outage}.", "harness") from None
