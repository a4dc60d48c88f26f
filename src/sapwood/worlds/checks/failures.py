"""An agent's episodes test the world too: whose fault is each that failed?"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from sapwood.chat.calls import FORMATS
from sapwood.chat.reasoning import without_reasoning
from sapwood.core.env import Tool, ToolCall
from sapwood.core.episode import Episode
from sapwood.core.task import Task
from sapwood.envs.pool import EnvPool
from sapwood.worlds.checks.attribution import Attribution
from sapwood.worlds.checks.audit import Depth, WorldAudit, attribute_task, group_faults
from sapwood.worlds.checks.calls import CallTrace
from sapwood.worlds.checks.claims import broken_in
from sapwood.worlds.world import World

MIN_TRIES, MIN_TASKS = 12, 3
MOSTLY = 0.8


@dataclass(frozen=True)
class AgentAttempt:
    """An episode that the agent answers for: its task is sound, and the world kept its claims."""

    task: str
    template: str
    solved: bool
    follows_the_solution: bool


async def attribute_failures(episodes: Sequence[Episode], audit: WorldAudit, pool: EnvPool) -> Depth:
    audit, depth = replace(audit, runner=replace(audit.runner, pool=pool)), audit.depth
    tasks = {episode.task.id: episode.task for episode in episodes}
    of_task = {name: await attribute_task(task, audit.runner, audit.locator) for name, task in tasks.items()}
    judged = [
        (episode, of_task[episode.task.id] or await replay_episode(episode, audit)) for episode in episodes
    ]
    unclear = find_unclear_templates(
        [one for _, one in judged if isinstance(one, AgentAttempt)], audit.runner.world
    )
    blames = [
        (
            episode.task,
            one if isinstance(one, Attribution) else unclear.get(one.template, Attribution("agent", "")),
        )
        for episode, one in judged
        if one and not episode.solved
    ]
    known = {(fault.culprit, name) for fault in depth.faults for name in fault.tasks}
    new = [(task, b) for task, b in blames if b.culprit != "agent" and (b.culprit, task.id) not in known]
    return replace(
        depth,
        faults=(*depth.faults, *group_faults(new)),
        failures=dict(Counter(b.culprit for _, b in blames)),
    )


async def replay_episode(episode: Episode, audit: WorldAudit) -> Attribution | AgentAttempt | None:
    """None if it has no score, for no fault that shows again."""
    task, world = episode.task, audit.runner.world
    scene = await audit.runner.play(_calls_of(episode, world.tools), task)
    if problem := scene.crash or broken_in(scene, audit.locator.invariants):
        return Attribution("tool", f"in an episode, {problem}")
    if not episode.score:
        return None
    return AgentAttempt(
        task.id, str(task.data["template"]), episode.solved, _follows_the_solution(task, scene, world)
    )


def _calls_of(episode: Episode, tools: Sequence[Tool]) -> list[ToolCall]:
    def read(reply: str) -> tuple[ToolCall, ...]:
        readings = (kind(tools).parse(without_reasoning(reply)) for kind in FORMATS.values())
        return next((calls for calls in readings if isinstance(calls, tuple)), ())

    return [call for turn in episode.actions if turn.status != "malformed" for call in read(turn.reply)]


def find_unclear_templates(tries: Sequence[AgentAttempt], world: World) -> dict[str, Attribution]:
    """Templates at which an agent always fails, with the right tools, though it masters others as long."""
    found = {}
    lengths = {template.name: len(template.solution) for template in world.templates}
    for name, length in lengths.items():
        own = [one for one in tries if one.template == name]
        peers = {other for other in lengths if other != name and lengths[other] >= length}
        others = [one.solved for one in tries if one.template in peers]
        if min(len(own), len(others)) < MIN_TRIES or len({one.task for one in own}) < MIN_TASKS:
            continue
        if any(one.solved for one in own) or fmean(others) < MOSTLY:
            continue
        if fmean(one.follows_the_solution for one in own) >= MOSTLY:
            evidence = (
                f"the agent solves {fmean(others):.0%} of other tasks as long, and none of {len(own)} tries "
                "at these, though it calls the solution's tools. The request may differ from the goal"
            )
            found[name] = Attribution("task text", evidence, is_certain=False)
    return found


def _follows_the_solution(task: Task, scene: CallTrace, world: World) -> bool:
    wanted = Counter(move.name for move in world.reference(task) or () if isinstance(move, ToolCall))
    return bool(wanted) and wanted <= Counter(effect.call.name for effect in scene.effects if effect.accepted)
