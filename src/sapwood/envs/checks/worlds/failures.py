"""An agent's episodes test the world too: whose fault is each that failed?"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from sapwood.chat.calls import FORMATS
from sapwood.chat.reasoning import without_reasoning
from sapwood.core.env import Tool, ToolCall
from sapwood.core.episode import Episode
from sapwood.core.task import Task
from sapwood.envs.checks.worlds.blame import Blame
from sapwood.envs.checks.worlds.examination import Depth, Examination, blame_task, gathered
from sapwood.envs.checks.worlds.stage import Scene
from sapwood.envs.live import EnvPool
from sapwood.envs.worlds.world import World

MIN_TRIES, MIN_TASKS = 12, 3
MOSTLY = 0.8


async def attribute(episodes: Sequence[Episode], examination: Examination, pool: EnvPool) -> Depth:
    """The agent answers only for a failure on a sound task, in which the world kept its claims."""
    stage, witnesses, depth = replace(examination.stage, pool=pool), examination.witnesses, examination.depth
    tasks = {episode.task.id: episode.task for episode in episodes}
    of_task = {name: await blame_task(task, stage, witnesses) for name, task in tasks.items()}
    blames: list[tuple[Task, Blame]] = []
    fair: list[tuple[Task, Scene]] = []
    for episode in episodes:
        blame = of_task[episode.task.id]
        if not blame:
            scene = await stage.play(_calls_of(episode, stage.world.tools), episode.task)
            if problem := scene.crash or witnesses.invariants.broken_in(scene):
                blame = Blame("tool", f"in an episode, {problem}")
            elif episode.score:
                fair.append((episode.task, replace(scene, score=episode.score)))
        if blame and not episode.solved:
            blames.append((episode.task, blame))
    misread = _misread(fair, stage.world)
    for task, scene in fair:
        if not scene.solved:
            blames.append((task, misread.get(task.data["template"], Blame("agent", ""))))
    known = {(fault.culprit, name) for fault in depth.faults for name in fault.tasks}
    new = [(task, b) for task, b in blames if b.culprit != "agent" and (b.culprit, task.id) not in known]
    return replace(
        depth, faults=(*depth.faults, *gathered(new)), failures=dict(Counter(b.culprit for _, b in blames))
    )


def _calls_of(episode: Episode, tools: Sequence[Tool]) -> list[ToolCall]:
    def read(reply: str) -> tuple[ToolCall, ...]:
        readings = (kind(tools).parse(without_reasoning(reply)) for kind in FORMATS.values())
        return next((calls for calls in readings if isinstance(calls, tuple)), ())

    return [call for turn in episode.actions if turn.status != "malformed" for call in read(turn.reply)]


def _misread(fair: Sequence[tuple[Task, Scene]], world: World) -> dict[str, Blame]:
    """Templates at which an agent always fails, with the right tools, though it masters others as long."""
    found, lengths = {}, {template.name: len(template.solution) for template in world.templates}
    for name, length in lengths.items():
        own = [(task, scene) for task, scene in fair if task.data["template"] == name]
        peers = {other for other in lengths if other != name and lengths[other] >= length}
        others = [scene.solved for task, scene in fair if task.data["template"] in peers]
        if min(len(own), len(others)) < MIN_TRIES or len({task.id for task, _ in own}) < MIN_TASKS:
            continue
        if any(scene.solved for _, scene in own) or fmean(others) < MOSTLY:
            continue
        if fmean(_follows_the_solution(task, scene, world) for task, scene in own) >= MOSTLY:
            evidence = (
                f"the agent solves {fmean(others):.0%} of other tasks as long, and none of {len(own)} tries "
                "at these, though it calls the solution's tools. The request may differ from the goal"
            )
            found[name] = Blame("task text", evidence, is_certain=False)
    return found


def _follows_the_solution(task: Task, scene: Scene, world: World) -> bool:
    wanted = Counter(move.name for move in world.reference(task) or () if isinstance(move, ToolCall))
    return bool(wanted) and wanted <= Counter(effect.call.name for effect in scene.effects if effect.accepted)
