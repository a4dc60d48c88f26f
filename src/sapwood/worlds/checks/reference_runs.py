"""A task's reference solution as it plays out, beside its goal."""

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
    task: Task
    filling: TemplateInstance
    goal: Goal
    calls: Sequence[ToolCall]
    scene: CallTrace
    attempt: Effect | None  # the forbidden call, made from the start
    needs_no_setup: bool  # whether its solution is refused, and is accepted in the first state

    @property
    def end(self) -> DbImage:
        return self.scene.effects[-1].after if self.scene.effects else self.goal.start

    @property
    def tools(self) -> set[str]:
        return {effect.call.name for effect in [*self.scene.work, *filter(None, [self.attempt])]}


async def walk(task: Task, runner: CallRunner) -> ReferenceRun | str:
    """Or why the task has no goal."""
    world = runner.world
    try:
        filling, goal = world._template_instance(task), world._goal(task)
        calls = [move for move in world.reference(task) or () if isinstance(move, ToolCall)]
        forbidden = [filling.call(line, world.tools) for line in [filling.template.forbidden] if line]
    except InputError as error:
        return str(error)
    attempts = (await runner.rehearse(forbidden, goal.start)).effects if forbidden else ()
    scene, needs_no_setup = await runner.play(calls, task), False
    if filling.template.setup and not goal.forbidden and not all(effect.accepted for effect in scene.work):
        needs_no_setup = all(one.accepted for one in (await runner.rehearse(calls, world._image)).effects)
    return ReferenceRun(task, filling, goal, calls, scene, next(iter(attempts), None), needs_no_setup)
