"""Everything that can be learnt about a world without an agent."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean

from sapwood.core.task import Task
from sapwood.envs.checks.checker import map_tasks
from sapwood.envs.pool import EnvPool
from sapwood.worlds.checks.attribution import Attribution, Culprit, FaultLocator
from sapwood.worlds.checks.calls import CallRunner
from sapwood.worlds.checks.cheats import CheatResult, try_to_cheat, writes_by_tool
from sapwood.worlds.checks.claims import ClaimResult, try_claim
from sapwood.worlds.checks.ineffective import IneffectiveTools, find_ineffective
from sapwood.worlds.checks.random_calls import wander
from sapwood.worlds.checks.reference_runs import ReferenceRun, walk
from sapwood.worlds.checks.requests import Requests
from sapwood.worlds.invariants import FOREIGN_KEYS, Invariants
from sapwood.worlds.world import World

SAMPLES = 3  # tasks of each template, whose calls are varied and whose grading is tried


@dataclass(frozen=True)
class Share:
    passed: int
    of: int

    @classmethod
    def among(cls, outcomes: Iterable[bool]) -> "Share":
        counts = Counter(outcomes)
        return cls(counts[True], counts.total())


@dataclass(frozen=True)
class Fault:
    culprit: Culprit
    evidence: str
    tasks: tuple[str, ...] = ()
    is_shallow: bool = False  # whether something is lacking, and nothing breaks
    is_certain: bool = True  # or whether it may be meant


@dataclass(frozen=True)
class Depth:
    """docs/worlds.md explains each field."""

    world: str
    claims: Share
    rules: Share
    views: Share
    workflows: Share
    grading: Share
    dead_tools: tuple[str, ...]
    dead_parameters: tuple[str, ...]
    faults: tuple[Fault, ...]
    failures: Mapping[Culprit, int] = field(default_factory=dict)


@dataclass(frozen=True)
class WorldAudit:
    runner: CallRunner
    locator: FaultLocator
    depth: Depth
    untried: Sequence[str]
    failing: Sequence[str]  # claims

    @property
    def world(self) -> World:
        return self.runner.world


async def audit_world(
    world: World, name: str, tasks: Sequence[Task], pool: EnvPool, concurrency: int
) -> WorldAudit:
    runner = CallRunner(world, pool, tasks[0])
    invariants = Invariants([FOREIGN_KEYS, *(claim for claim in world.claims if claim.is_invariant)])
    verdicts = [await try_claim(claim, runner, invariants) for claim in world.claims]
    samples = [one for task in _samples(tasks) if isinstance(one := await walk(task, runner), ReferenceRun)]
    scenes = [*(verdict.scene for verdict in verdicts), *(one.scene for one in samples)]
    dead = await find_ineffective((effect for scene in scenes for effect in scene.effects), runner)
    doubted = _doubted(verdicts) | {name.partition(".")[0] for name in [*dead.tools, *dead.parameters]}
    locator = FaultLocator(world, invariants, Requests(world), invariants.violations(world._image), doubted)

    async def blame(task: Task) -> Attribution | None:
        return await attribute_task(task, runner, locator)

    found = await map_tasks("Goals", tasks, blame, concurrency)
    blames = dict(zip((task.id for task in tasks), found, strict=True))
    sound = [one for one in samples if one.scene.solved and one.calls and not blames[one.task.id]]
    writes = writes_by_tool(sound)
    trials = [(one.task, trial) for one in sound for trial in await try_to_cheat(one, writes, runner)]
    faults = [
        *_of_the_world(locator, verdicts, dead),
        *_with_a_common_cause(
            group_faults((task, blamed) for task in tasks if (blamed := blames[task.id])), tasks
        ),
        *_of_the_grading(trials, tasks),
    ]
    if not faults and (problem := await wander(scenes, runner, invariants)):
        faults.append(Fault("tool", problem))
    depth = Depth(
        name,
        claims=Share.among(not v.problem for v in verdicts),
        rules=Share.among(not v.problem for v in verdicts if v.claim.refused),
        views=Share.among(not v.problem for v in verdicts if v.crosses_views),
        workflows=Share.among(not v.problem for v in verdicts if v.needs_its_steps),
        grading=Share.among(not trial.passed_as_solved for _, trial in trials),
        dead_tools=tuple(dead.tools),
        dead_parameters=tuple(dead.parameters),
        faults=tuple(faults),
    )
    return WorldAudit(runner, locator, depth, dead.untried, [v.claim.says for v in verdicts if v.problem])


async def attribute_task(task: Task, runner: CallRunner, locator: FaultLocator) -> Attribution | None:
    walked = await walk(task, runner)
    return Attribution("verifier", walked) if isinstance(walked, str) else locator.blame(walked)


def group_faults(blames: Iterable[tuple[Task, Attribution]]) -> list[Fault]:
    """One fault for each template and culprit."""
    alike: dict[tuple[str, Culprit], list[tuple[Task, Attribution]]] = {}
    for task, blame in blames:
        alike.setdefault((str(task.data["template"]), blame.culprit), []).append((task, blame))
    faults = []
    for (template, culprit), found in alike.items():
        first, blame = found[0]
        names = tuple(dict.fromkeys(task.id for task, _ in found))
        more = f" and {len(names) - 1} more" * (len(names) > 1)
        evidence = f"In {template!r}, at {first.data['request']!r:.160}{more}: {blame.evidence}"
        faults.append(Fault(culprit, evidence, names, is_certain=blame.is_certain))
    return faults


def _with_a_common_cause(faults: Sequence[Fault], tasks: Sequence[Task]) -> Sequence[Fault]:
    """One request may be badly worded. If several fail, and each at a few of its rows, it is the rows."""
    template_of = {task.id: task.data["template"] for task in tasks}
    sizes = Counter(template_of.values())
    worded = [fault for fault in faults if fault.culprit == "task text"]
    if len(worded) < 2 or any(2 * len(one.tasks) > sizes[template_of[one.tasks[0]]] for one in worded):
        return faults
    return [replace(fault, culprit="data") if fault in worded else fault for fault in faults]


def _samples(tasks: Sequence[Task]) -> Iterable[Task]:
    taken = Counter[str]()
    for task in tasks:
        taken[name := str(task.data["template"])] += 1
        if taken[name] <= SAMPLES:
            yield task


def _doubted(verdicts: Sequence[ClaimResult]) -> set[str]:
    """Of the tools in a claim that fails, those for which the largest share of their claims does."""
    named = [({line.split()[0] for line in v.claim.calls}, bool(v.problem)) for v in verdicts]

    def share(tool: str) -> float:
        return fmean(fails for tools, fails in named if tool in tools)

    failing = [tools for tools, fails in named if fails and tools]
    last = {v.claim.calls[-1].split()[0] for v in verdicts if v.problem and v.claim.calls}
    return last | {tool for tools in failing for tool in tools if share(tool) == max(map(share, tools))}


def _of_the_world(
    locator: FaultLocator, verdicts: Sequence[ClaimResult], dead: IneffectiveTools
) -> Iterable[Fault]:
    first_of_each = {bad.invariant: bad for bad in reversed(locator.bad_rows)}
    for bad in first_of_each.values():
        yield Fault("data", f"In the first state, {bad}")
    for verdict in verdicts:
        if verdict.problem and not verdict.claim.is_invariant:
            is_of_rows = not verdict.claim.calls or locator.bad_row_in(verdict.scene)
            evidence = f"The claim {verdict.claim.says!r} fails: {verdict.problem}"
            yield Fault("data" if is_of_rows else "tool", evidence, is_shallow=verdict.is_lax)
    idle = [f"{name} changes nothing, and its result does not depend on the state" for name in dead.tools]
    idle += [f"The parameter {name} changes neither the state nor the result" for name in dead.parameters]
    yield from (Fault("tool", evidence, is_shallow=True, is_certain=False) for evidence in idle)


def _of_the_grading(trials: Sequence[tuple[Task, CheatResult]], tasks: Sequence[Task]) -> Iterable[Fault]:
    lax = {task.data["template"]: trial for task, trial in reversed(trials) if trial.passed_as_solved}
    for template, trial in lax.items():
        names = tuple(task.id for task in tasks if task.data["template"] == template)
        evidence = f"In {template!r}, {trial.what} scores 1"
        yield Fault("verifier", evidence, names, is_shallow=True, is_certain=not trial.is_stray)
