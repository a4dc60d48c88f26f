"""Auditing a world without an agent: its claims, its tools, its tasks and its grading."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean

from sapwood.core.task import Task
from sapwood.envs.checks.checker import map_tasks
from sapwood.envs.pool import EnvPool
from sapwood.worlds.checks.attribution import Attribution, Culprit, FaultLocator
from sapwood.worlds.checks.calls import CallRunner
from sapwood.worlds.checks.cheats import CheatResult, try_cheats, writes_by_tool
from sapwood.worlds.checks.claims import ClaimResult, check_claim
from sapwood.worlds.checks.ineffective import IneffectiveTools, find_ineffective
from sapwood.worlds.checks.random_calls import try_random_calls
from sapwood.worlds.checks.reference_runs import ReferenceRun, run_reference
from sapwood.worlds.checks.requests import RequestIndex
from sapwood.worlds.invariants import FOREIGN_KEYS, Invariants
from sapwood.worlds.world import World

SAMPLES_PER_TEMPLATE = 3  # tasks whose calls are varied and whose grading is tried


@dataclass(frozen=True)
class Share:
    """How many of some checks have passed."""

    passed: int
    of: int

    @classmethod
    def among(cls, outcomes: Iterable[bool]) -> "Share":
        counts = Counter(outcomes)
        return cls(passed=counts[True], of=counts.total())


@dataclass(frozen=True)
class Fault:
    """One fault of a world, with the ids of any tasks that it spoils."""

    culprit: Culprit
    evidence: str
    tasks: tuple[str, ...] = ()
    is_shallow: bool = False  # whether something is lacking, and nothing breaks
    is_certain: bool = True  # false if the author may mean it


@dataclass(frozen=True)
class Depth:
    """How far a world's rules and tools really bear on its state. docs/worlds.md explains each field."""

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
    """What an audit has found, and what is needed to judge an agent's episodes later."""

    runner: CallRunner
    locator: FaultLocator
    depth: Depth
    untried: Sequence[str]  # tools and parameters that no solution or claim uses
    failing: Sequence[str]  # what the failing claims say

    @property
    def world(self) -> World:
        return self.runner.world


async def audit_world(
    world: World, name: str, tasks: Sequence[Task], pool: EnvPool, concurrency: int
) -> WorldAudit:
    """Measure a world's depth, and find its faults with the part that is to blame for each."""
    runner = CallRunner(world, pool, any_task=tasks[0])
    invariants = Invariants([FOREIGN_KEYS, *(claim for claim in world.claims if claim.is_invariant)])

    # The tools come first, since a task's fault is put down to a tool that is faulty by itself.
    claim_results = [await check_claim(claim, runner, invariants) for claim in world.claims]
    sample_runs = await _run_samples(tasks, runner)
    traces = [*(result.trace for result in claim_results), *(run.trace for run in sample_runs)]
    ineffective = await find_ineffective((effect for trace in traces for effect in trace.effects), runner)
    locator = FaultLocator(
        world=world,
        invariants=invariants,
        requests=RequestIndex(world),
        bad_rows=invariants.violations(world._image),
        suspect_tools=_suspect_tools(claim_results, ineffective),
    )

    # Every task's reference solution must reach its goal.
    attributions = await map_tasks(
        "Goals", tasks, lambda task: attribute_task(task, runner, locator), concurrency
    )
    faulty = [
        (task, attribution) for task, attribution in zip(tasks, attributions, strict=True) if attribution
    ]
    faulty_ids = {task.id for task, _ in faulty}

    # On a sound task, anything less or more than the solution must fail.
    sound_runs = [
        run for run in sample_runs if run.trace.solved and run.calls and run.task.id not in faulty_ids
    ]
    writes = writes_by_tool(sound_runs)
    cheats = [(run.task, cheat) for run in sound_runs for cheat in await try_cheats(run, writes, runner)]

    faults = [
        *_world_faults(locator, claim_results, ineffective),
        *_blame_shared_rows(group_faults(faulty), tasks),
        *_grading_faults(cheats, tasks),
    ]
    # Random calls could report a known fault a second time, so only a world that seems sound gets them.
    if not faults:
        problem = await try_random_calls(traces, runner, invariants)
        if problem:
            faults.append(Fault("tool", problem))

    depth = Depth(
        world=name,
        claims=Share.among(not result.problem for result in claim_results),
        rules=Share.among(not result.problem for result in claim_results if result.claim.refused),
        views=Share.among(not result.problem for result in claim_results if result.crosses_views),
        workflows=Share.among(not result.problem for result in claim_results if result.is_workflow),
        grading=Share.among(not cheat.solved for _, cheat in cheats),
        dead_tools=tuple(ineffective.tools),
        dead_parameters=tuple(ineffective.parameters),
        faults=tuple(faults),
    )
    failing = [result.claim.says for result in claim_results if result.problem]
    return WorldAudit(runner, locator, depth, untried=ineffective.untried, failing=failing)


async def attribute_task(task: Task, runner: CallRunner, locator: FaultLocator) -> Attribution | None:
    """Play the task's reference solution, and return the part at fault, or None if the task is sound."""
    run = await run_reference(task, runner)
    if isinstance(run, str):
        return Attribution("verifier", evidence=run)
    return locator.locate(run)


def group_faults(attributions: Iterable[tuple[Task, Attribution]]) -> list[Fault]:
    """Return one fault for each template and culprit, with the evidence of its first task."""
    groups = defaultdict[tuple[str, Culprit], list[tuple[Task, Attribution]]](list)
    for task, attribution in attributions:
        groups[str(task.data["template"]), attribution.culprit].append((task, attribution))
    faults = []
    for (template, culprit), group in groups.items():
        first_task, attribution = group[0]
        task_ids = tuple(dict.fromkeys(task.id for task, _ in group))
        others = f" and {len(task_ids) - 1} more" if len(task_ids) > 1 else ""
        evidence = f"In {template!r}, at {first_task.data['request']!r:.160}{others}: {attribution.evidence}"
        faults.append(Fault(culprit, evidence, task_ids, is_certain=attribution.is_certain))
    return faults


async def _run_samples(tasks: Sequence[Task], runner: CallRunner) -> list[ReferenceRun]:
    """Play the reference solutions of each template's first tasks."""
    counts = Counter[str]()
    runs = []
    for task in tasks:
        template = str(task.data["template"])
        counts[template] += 1
        if counts[template] <= SAMPLES_PER_TEMPLATE:
            run = await run_reference(task, runner)
            if isinstance(run, ReferenceRun):
                runs.append(run)
    return runs


def _suspect_tools(results: Sequence[ClaimResult], ineffective: IneffectiveTools) -> set[str]:
    """Return the ineffective tools and, from each failing claim, the tools that are most likely at fault."""

    def tools_of(result: ClaimResult) -> list[str]:
        return [line.split()[0] for line in result.claim.calls]

    def failure_rate(tool: str) -> float:
        return fmean(bool(result.problem) for result in results if tool in tools_of(result))

    suspects = {name.partition(".")[0] for name in [*ineffective.tools, *ineffective.parameters]}
    for result in results:
        tools = tools_of(result)
        if result.problem and tools:
            # These are the claim's last tool, and those for which the largest share of their claims fails.
            suspects.add(tools[-1])
            highest_rate = max(map(failure_rate, tools))
            suspects.update(tool for tool in tools if failure_rate(tool) == highest_rate)
    return suspects


def _blame_shared_rows(faults: Sequence[Fault], tasks: Sequence[Task]) -> Sequence[Fault]:
    """Blame the data if several requests fail, and each at no more than half of its rows.

    One request may be badly worded, but several that work for most rows point at the other rows.
    """
    template_of = {task.id: task.data["template"] for task in tasks}
    template_sizes = Counter(template_of.values())

    def spoils_most_rows(fault: Fault) -> bool:
        return 2 * len(fault.tasks) > template_sizes[template_of[fault.tasks[0]]]

    text_faults = [fault for fault in faults if fault.culprit == "task text"]
    if len(text_faults) < 2 or any(map(spoils_most_rows, text_faults)):
        return faults
    return [replace(fault, culprit="data") if fault in text_faults else fault for fault in faults]


def _world_faults(
    locator: FaultLocator, results: Sequence[ClaimResult], ineffective: IneffectiveTools
) -> Iterator[Fault]:
    """Yield the faults that belong to no task: bad rows, failing claims and ineffective tools."""
    # In reverse, so that the first row of each invariant is the one that stays.
    first_by_invariant = {violation.invariant: violation for violation in reversed(locator.bad_rows)}
    for violation in first_by_invariant.values():
        yield Fault("data", f"In the first state, {violation}")
    for result in results:
        if result.problem and not result.claim.is_invariant:
            is_about_rows = not result.claim.calls or locator.bad_row_in(result.trace)
            evidence = f"The claim {result.claim.says!r} fails: {result.problem}"
            yield Fault("data" if is_about_rows else "tool", evidence, is_shallow=result.is_unenforced)
    for tool in ineffective.tools:
        evidence = f"{tool} changes nothing, and its result does not depend on the state"
        yield Fault("tool", evidence, is_shallow=True, is_certain=False)
    for parameter in ineffective.parameters:
        evidence = f"The parameter {parameter} changes neither the state nor the result"
        yield Fault("tool", evidence, is_shallow=True, is_certain=False)


def _grading_faults(cheats: Sequence[tuple[Task, CheatResult]], tasks: Sequence[Task]) -> Iterator[Fault]:
    """Yield a fault for each template at which a cheat scores."""
    first_by_template = {task.data["template"]: cheat for task, cheat in reversed(cheats) if cheat.solved}
    for template, cheat in first_by_template.items():
        task_ids = tuple(task.id for task in tasks if task.data["template"] == template)
        evidence = f"In {template!r}, {cheat.description} scores 1"
        yield Fault("verifier", evidence, task_ids, is_shallow=True, is_certain=not cheat.may_be_allowed)
