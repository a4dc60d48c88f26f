"""Attributing an agent's failed episodes to the agent or to a part of the world, by playing them again."""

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
from sapwood.worlds.checks.claims import broken_invariant
from sapwood.worlds.world import World

MIN_ATTEMPTS = 12
MIN_TASKS = 3
MOSTLY = 0.8


@dataclass(frozen=True)
class AgentAttempt:
    """An episode that the agent answers for: its task is sound, and the world kept its claims.

    Checkpoints store these fields.
    """

    task: str
    template: str
    solved: bool
    follows_the_solution: bool


async def attribute_failures(episodes: Sequence[Episode], audit: WorldAudit, pool: EnvPool) -> Depth:
    """Return the audit's depth, with the faults that the episodes show and their failures by culprit."""
    audit = replace(audit, runner=replace(audit.runner, pool=pool))
    tasks = {episode.task.id: episode.task for episode in episodes}
    task_faults = {
        task.id: await attribute_task(task, audit.runner, audit.locator) for task in tasks.values()
    }
    outcomes = [task_faults[episode.task.id] or await replay_episode(episode, audit) for episode in episodes]
    attempts = [outcome for outcome in outcomes if isinstance(outcome, AgentAttempt)]
    unclear_templates = find_unclear_templates(attempts, audit.world)

    failures: list[tuple[Task, Attribution]] = []
    for episode, outcome in zip(episodes, outcomes, strict=True):
        if episode.solved or outcome is None:
            continue
        if isinstance(outcome, AgentAttempt):
            outcome = unclear_templates.get(outcome.template, Attribution("agent", evidence=""))
        failures.append((episode.task, outcome))

    known = {(fault.culprit, task_id) for fault in audit.depth.faults for task_id in fault.tasks}
    new_faults = group_faults(
        (task, attribution)
        for task, attribution in failures
        if attribution.culprit != "agent" and (attribution.culprit, task.id) not in known
    )
    counts = Counter(attribution.culprit for _, attribution in failures)
    return replace(audit.depth, faults=(*audit.depth.faults, *new_faults), failures=dict(counts))


async def replay_episode(episode: Episode, audit: WorldAudit) -> Attribution | AgentAttempt | None:
    """Make an episode's calls again, and return the fault of a tool that shows, or else the agent's attempt.

    It returns None if no fault shows and the episode has no score.
    """
    task = episode.task
    trace = await audit.runner.play(_calls_of(episode, audit.world.tools), task)
    problem = trace.crash or broken_invariant(trace, audit.locator.invariants)
    if problem:
        return Attribution("tool", f"in an episode, {problem}")
    if not episode.score:
        return None
    return AgentAttempt(
        task=task.id,
        template=str(task.data["template"]),
        solved=episode.solved,
        follows_the_solution=_follows_the_solution(task, trace, audit.world),
    )


def find_unclear_templates(attempts: Sequence[AgentAttempt], world: World) -> dict[str, Attribution]:
    """Find the templates whose request may say something else than their goal.

    The agent always fails at these though it calls the right tools, and mostly solves others that are at
    least as long.
    """
    unclear = {}
    lengths = {template.name: len(template.solution) for template in world.templates}
    for name, length in lengths.items():
        own_attempts = [attempt for attempt in attempts if attempt.template == name]
        peers = {other for other in lengths if other != name and lengths[other] >= length}
        peer_attempts = [attempt for attempt in attempts if attempt.template in peers]
        task_count = len({attempt.task for attempt in own_attempts})
        if min(len(own_attempts), len(peer_attempts)) < MIN_ATTEMPTS or task_count < MIN_TASKS:
            continue
        peer_success = fmean(attempt.solved for attempt in peer_attempts)
        if any(attempt.solved for attempt in own_attempts) or peer_success < MOSTLY:
            continue
        if fmean(attempt.follows_the_solution for attempt in own_attempts) >= MOSTLY:
            evidence = (
                f"the agent solves {peer_success:.0%} of other tasks as long, and none of "
                f"{len(own_attempts)} tries at these, though it calls the solution's tools. "
                "The request may differ from the goal"
            )
            unclear[name] = Attribution("task text", evidence, is_certain=False)
    return unclear


def _calls_of(episode: Episode, tools: Sequence[Tool]) -> list[ToolCall]:
    calls: list[ToolCall] = []
    for turn in episode.actions:
        if turn.status != "malformed":
            calls += _parse_in_any_format(without_reasoning(turn.reply), tools)
    return calls


def _parse_in_any_format(reply: str, tools: Sequence[Tool]) -> tuple[ToolCall, ...]:
    for call_format in FORMATS.values():
        calls = call_format(tools).parse(reply)
        if isinstance(calls, tuple):
            return calls
    return ()


def _follows_the_solution(task: Task, trace: CallTrace, world: World) -> bool:
    """Return whether each tool of the reference solution accepted at least as many calls as it has there."""
    needed = Counter(move.name for move in world.reference(task) or () if isinstance(move, ToolCall))
    accepted = Counter(effect.call.name for effect in trace.effects if effect.accepted)
    return bool(needed) and needed <= accepted
