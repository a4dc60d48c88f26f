"""What all checks share: the environment that is being checked, and what has been found so far."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from sapwood.core.env import Env, Move
from sapwood.core.errors import Part
from sapwood.core.finding import Finding, Severity
from sapwood.core.heartbeat import Heartbeat
from sapwood.core.task import Task
from sapwood.core.user_code import user_error
from sapwood.envs.datasets.task_set import TaskSet
from sapwood.envs.live import Outage
from sapwood.envs.pool import EnvPool
from sapwood.envs.scripted import ScriptedEpisode, play_moves, reference_of

log = logging.getLogger(__name__)

T = TypeVar("T")

MAX_CONCURRENCY = 8


async def map_tasks(
    title: str, tasks: Sequence[Task], play: Callable[[Task], Awaitable[T]], concurrency: int
) -> list[T]:
    """Call `play` on each task, a few at a time, and log the progress under `title`."""
    slots = asyncio.Semaphore(min(MAX_CONCURRENCY, concurrency))
    heartbeat = Heartbeat()
    done = 0

    async def play_and_count(task: Task) -> T:
        nonlocal done
        async with slots:
            result = await play(task)
        done += 1
        if heartbeat.is_due():
            log.info("%s: %d of %d tasks.", title, done, len(tasks))
        return result

    return await asyncio.gather(*map(play_and_count, tasks))


@dataclass
class EnvChecker:
    """Plays fixed replies in one environment, and collects which checks failed, passed or were skipped."""

    label: str
    task_set: TaskSet
    pool: EnvPool
    tasks: Sequence[Task]  # those that are played
    concurrency: int
    findings: list[Finding] = field(default_factory=list)
    passed: list[str] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)

    @property
    def env(self) -> Env:
        return self.task_set.env

    @property
    def takes_text(self) -> bool:
        """Whether a reply that calls no tool is a move."""
        return self.env.accepts_text or not self.env.tools

    def add_finding(
        self, id: str, part: Part, severity: Severity, evidence: str, fix: str, tasks: Iterable[Task] = ()
    ) -> None:
        names = tuple(task.name_in(self.label) for task in tasks)
        self.findings.append(Finding(id, part, severity, self._named(evidence), fix, names))

    def mark_passed(self, check: str) -> None:
        self.passed.append(self._named(check))

    def mark_skipped(self, check: str, reason: str) -> None:
        self.not_checked.append(self._named(f"{check}: {reason}"))

    async def play(self, moves: Sequence[Move], task: Task) -> ScriptedEpisode:
        return await play_moves(moves, task, self.env, self.pool)

    async def map_tasks(
        self, title: str, tasks: Sequence[Task], play: Callable[[Task], Awaitable[T]]
    ) -> list[T]:
        return await map_tasks(self._named(title), tasks, play, self.concurrency)

    def reference(self, task: Task) -> list[Move]:
        """The reference solution, or no moves if asking fails, which `check_references` reports."""
        try:
            return reference_of(task, self.env)
        except Outage:
            return []

    def expected(self, task: Task) -> str | None:
        """The task's right answer, if the environment knows one."""
        try:
            answer = self.env.expected(task)
        except Exception as error:
            raise user_error(f"expected() failed on task {task.id}", error, "tasks") from error
        return None if answer is None else str(answer)

    def _named(self, text: str) -> str:
        return f"{self.label}: {text}" if self.label else text
