"""Whether a layer can work around an environment."""

from sapwood.config.layers import Advice, ErrorsLayer, ExampleLayer, LayerSettings, StartLayer
from sapwood.core.errors import suggest
from sapwood.envs.datasets.task_set import TaskSet
from sapwood.envs.live import Outage
from sapwood.envs.scripted import as_action


def misfit(layer: LayerSettings, tasks: TaskSet) -> str | None:
    """The problem and its mend."""
    env, name = tasks.env, tasks.name
    if unknown := sorted(set(layer.tasks) - {task.id for task in tasks.tasks}):
        return f"{name} has no task {unknown[0]}. Give ids as the run's episodes have them."
    tools = [tool.name for tool in env.tools]
    if isinstance(layer, ErrorsLayer) and (unknown := sorted(set(layer.tools) - set(tools))):
        return (
            f"{name} has no tool {unknown[0]}. {suggest(unknown[0], tools) if tools else 'Leave tools out.'}"
        )
    plays = isinstance(layer, StartLayer | ExampleLayer) or (isinstance(layer, Advice) and layer.wean)
    if plays and (irreversible := [tool.name for tool in env.tools if tool.irreversible]):
        return f"it would call tools of its own accord, and {irreversible[0]} is irreversible. Leave it out."
    if isinstance(layer, ExampleLayer):
        return None if tasks.has_references() else f"an example is a reference solution, and {name} has none."
    if not isinstance(layer, StartLayer):
        return None
    if layer.leave and not tasks.has_references():
        return f"leave counts the moves of reference solutions, and {name} has none. List the moves instead."
    try:
        for move in layer.moves:
            as_action(move, env)
    except Outage as outage:
        return f"{outage}. Write it in the line format."
    return None
