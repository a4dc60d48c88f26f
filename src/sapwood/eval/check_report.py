"""All the checks, on each environment of a recipe."""

from collections.abc import Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import get_args

from sapwood.config.settings import Recipe
from sapwood.core.finding import Finding, Severity
from sapwood.core.task import Task, sample_tasks
from sapwood.envs.checks.checker import EnvChecker
from sapwood.envs.checks.data import check_prompts, check_splits_and_variety
from sapwood.envs.checks.difficulty import Difficulty
from sapwood.envs.checks.repeats import check_repeats
from sapwood.envs.checks.solutions import check_constants, check_doing_nothing, check_references, successes
from sapwood.envs.datasets.duplicates import variety
from sapwood.envs.datasets.task_set import TaskSet
from sapwood.envs.pool import EnvPool
from sapwood.worlds.checks.audit import Depth, WorldAudit, audit_world
from sapwood.worlds.checks.findings import add_findings
from sapwood.worlds.world import World


@dataclass(frozen=True)
class ShownMessage:
    role: str
    content: str


@dataclass(frozen=True)
class Preview:
    """One task of an environment as the model first gets it, and how its file was read."""

    env: str
    task: str
    messages: tuple[ShownMessage, ...]
    tools: tuple[str, ...]
    answer: str | None
    answer_column: str | None
    columns: dict[str, tuple[str, ...]]
    unread_columns: tuple[str, ...]
    left_out: tuple[str, ...]


@dataclass(frozen=True)
class CheckReport:
    """A rate is None if it could not be measured. docs/reference.md explains each field."""

    tasks: int
    played: int
    reference_success: float | None
    empty_success: float | None
    best_constant_success: float | None
    guessable_share: float | None
    findings: tuple[Finding, ...]
    passed: tuple[str, ...]
    not_checked: tuple[str, ...]
    difficulty: Difficulty | None = None
    variety: float = 0.0
    worlds: tuple[Depth, ...] = ()
    previews: tuple[Preview, ...] = ()

    @property
    def ok(self) -> bool:
        return all(finding.severity != "critical" for finding in self.findings)


async def check_envs(
    envs: Mapping[str, tuple[TaskSet, EnvPool]], recipe: Recipe
) -> tuple[CheckReport, dict[str, WorldAudit]]:
    """With what was learnt about each world, by its label."""
    checkers = [
        EnvChecker(
            label,
            task_set,
            pool,
            sample_tasks(task_set.tasks, recipe.check.tasks),
            recipe.rollout.concurrency,
        )
        for label, (task_set, pool) in envs.items()
    ]
    reference = list[float]()
    empty = list[float]()
    constant = list[float]()
    guessable = 0
    alike: list[list[Task]] = []
    worlds = {}
    for checker in checkers:
        if rest := len(checker.task_set.tasks) - len(checker.tasks):
            checker.mark_skipped(f"{rest} tasks", "they were not played; raise check.tasks")
        await check_repeats(checker)
        reference += successes(solutions := await check_references(checker, recipe.harness))
        empty += successes(idle := await check_doing_nothing(checker))
        best, cheap = await check_constants(checker)
        constant += successes(best.played) if best else []
        guessable += len(cheap)
        check_prompts(checker, idle)
        alike += check_splits_and_variety(checker, solutions)
        if isinstance(checker.env, World):
            name = checker.label or recipe.env.name
            tasks = [*checker.tasks, *checker.task_set.examples()]
            worlds[checker.label] = await audit_world(
                checker.env, name, tasks, checker.pool, checker.concurrency
            )
            add_findings(worlds[checker.label], checker)
    findings = [finding for checker in checkers for finding in checker.findings]
    report = CheckReport(
        tasks=sum(len(checker.task_set.tasks) for checker in checkers),
        played=sum(len(checker.tasks) for checker in checkers),
        reference_success=fmean(reference) if reference else None,
        empty_success=fmean(empty) if empty else None,
        best_constant_success=fmean(constant) if constant else None,
        guessable_share=guessable / len(constant) if constant else None,
        findings=tuple(sorted(findings, key=lambda finding: get_args(Severity).index(finding.severity))),
        passed=tuple(check for checker in checkers for check in checker.passed),
        not_checked=tuple(check for checker in checkers for check in checker.not_checked),
        variety=variety(alike),
        worlds=tuple(audit.depth for audit in worlds.values()),
    )
    return report, worlds
