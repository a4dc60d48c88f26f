"""Checks that a layer can work around an environment."""

from sapwood.config.layers import Advice, ErrorsLayer, ExampleLayer, LayerSettings, StartLayer
from sapwood.core.errors import suggest
from sapwood.envs.datasets.task_set import TaskSet
from sapwood.envs.live import Outage
from sapwood.envs.scripted import as_action


def layer_problem(layer: LayerSettings, tasks: TaskSet) -> str | None:
    """What keeps the layer from working and how to fix it, or None if nothing does."""
    env = tasks.env
    name = tasks.name
    unknown_tasks = set(layer.tasks) - {task.id for task in tasks.tasks}
    if unknown_tasks:
        return f"{name} has no task {min(unknown_tasks)}. Give ids as the run's episodes have them."

    tools = [tool.name for tool in env.tools]
    unknown_tools = set(layer.tools) - set(tools) if isinstance(layer, ErrorsLayer) else set()
    if unknown_tools:
        fix = suggest(min(unknown_tools), tools) if tools else "Leave tools out."
        return f"{name} has no tool {min(unknown_tools)}. {fix}"

    plays_moves = isinstance(layer, StartLayer | ExampleLayer) or (isinstance(layer, Advice) and layer.wean)
    irreversible = [tool.name for tool in env.tools if tool.irreversible]
    if plays_moves and irreversible:
        return f"it would call tools of its own accord, and {irreversible[0]} is irreversible. Leave it out."

    if isinstance(layer, ExampleLayer) and not tasks.has_references():
        return f"an example is a reference solution, and {name} has none."
    if isinstance(layer, StartLayer):
        return _start_problem(layer, tasks)
    return None


def _start_problem(layer: StartLayer, tasks: TaskSet) -> str | None:
    if layer.leave and not tasks.has_references():
        return (
            f"leave counts the moves of reference solutions, and {tasks.name} has none. "
            "List the moves instead."
        )
    try:
        for move in layer.moves:
            as_action(move, tasks.env)
    except Outage as outage:
        return f"{outage}. Write it in the line format."
    return None
