"""Playing a task's reference solution, to compare it with the task's goal."""

from collections.abc import Sequence
from dataclasses import dataclass

from sapwood.core.env import ToolCall
from sapwood.core.errors import InputError
from sapwood.core.task import Task
from sapwood.worlds.checks.calls import CallRunner, CallTrace, Effect
from sapwood.worlds.goals import Goal
from sapwood.worlds.images import DbImage
from sapwood.worlds.instances import TemplateInstance


@dataclass(frozen=True)
class ReferenceRun:
    """A task with its goal, and what its reference solution did."""

    task: Task
    instance: TemplateInstance
    goal: Goal
    calls: Sequence[ToolCall]
    trace: CallTrace
    forbidden_effect: Effect | None  # of the template's forbidden call, made from the start
    refused_by_setup: bool  # whether the solution is refused after the set-up, but not in the first state

    @property
    def end(self) -> DbImage:
        return self.trace.effects[-1].after if self.trace.effects else self.goal.start

    @property
    def tools(self) -> set[str]:
        names = {effect.call.name for effect in self.trace.work}
        if self.forbidden_effect:
            names.add(self.forbidden_effect.call.name)
        return names


async def run_reference(task: Task, runner: CallRunner) -> ReferenceRun | str:
    """Play the task's reference solution, or return the reason why the task has no goal."""
    world = runner.world
    try:
        instance = world._template_instance(task)
        template = instance.template
        goal = world._goal(task)
        calls = [move for move in world.reference(task) or () if isinstance(move, ToolCall)]
        forbidden_call = instance.call(template.forbidden, world.tools) if template.forbidden else None
    except InputError as error:
        return str(error)

    forbidden_effect = None
    if forbidden_call:
        attempt = await runner.run_from(goal.start, [forbidden_call])
        forbidden_effect = attempt.effects[0] if attempt.effects else None

    trace = await runner.play(calls, task)
    is_refused = not all(effect.accepted for effect in trace.work)
    refused_by_setup = False
    if is_refused and template.setup and not goal.forbidden:
        without_setup = await runner.run_from(world._image, calls)
        refused_by_setup = all(effect.accepted for effect in without_setup.effects)
    return ReferenceRun(
        task=task,
        instance=instance,
        goal=goal,
        calls=calls,
        trace=trace,
        forbidden_effect=forbidden_effect,
        refused_by_setup=refused_by_setup,
    )
