"""`sapwood forge`: read a repository, draft a task from each function, write the tasks and validate them."""

import contextlib
import json
import logging
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, get_args

from sapwood.core.digest import digest
from sapwood.core.errors import InputError
from sapwood.core.heartbeat import Heartbeat
from sapwood.core.task import Split
from sapwood.forge.drafter import TaskDraft, TaskDrafter
from sapwood.forge.executor import SandboxExecutor
from sapwood.forge.folder import RECIPE, REPORT, TASKS, staging_folder, write_recipe, write_tasks
from sapwood.forge.holdout import assign_splits
from sapwood.forge.report import Dropped, DropStage, ForgeReport, UnitRejected
from sapwood.forge.repository import Repository, read_repository
from sapwood.forge.settings import ForgeSettings, load_settings
from sapwood.forge.units import Unit, find_units
from sapwood.forge.validation import broken_tasks, tasks_without_signal
from sapwood.forge.writer import open_writer
from sapwood.runs.atomic import remove

log = logging.getLogger(__name__)


def forge(repo: str | Path, out: str | Path, *, overrides: Mapping[str, Any] | None = None) -> ForgeReport:
    """Make coding tasks from the Python code in `repo`, and write them to `out`, which must be new or empty.

    Raises `InputError` for what cannot be run, and `RunError` if the sandbox, a model or the disk fails.
    """
    started = time.monotonic()
    settings = load_settings(overrides or {})
    repo = Path(repo).expanduser()
    out = Path(out).expanduser()
    dependencies = settings.dependencies.expanduser() if settings.dependencies else None

    repository = read_repository(repo, dependencies)
    units = find_units(repository)
    if not units:
        raise InputError(
            f"{repo} has no public function or method outside its tests. Give another repository."
        )

    sources = [repo, dependencies] if dependencies else [repo]
    with staging_folder(out, sources) as folder:
        if settings.solver:
            # The solver plays last. Opening it now reports a bad name or URL before the slow stages.
            with open_writer(settings.solver, settings.seed):
                pass
        pipeline = _Pipeline(repository, settings, folder)
        pipeline.draft(units)
        pipeline.write_and_validate()
        if settings.solver and pipeline.drafts:
            pipeline.filter_by_solver()
        report = pipeline.report(len(units), time.monotonic() - started)
        (folder / REPORT).write_text(json.dumps(asdict(report), indent=1) + "\n", encoding="utf-8")

    # The stored report has a relative path, so that the folder can be moved.
    return replace(report, recipe=str(out / RECIPE)) if report.recipe else report


@dataclass
class _Pipeline:
    """The drafts that are still standing, and the functions that have been dropped so far."""

    repository: Repository
    settings: ForgeSettings
    folder: Path
    drafts: list[TaskDraft] = field(default_factory=list)
    dropped: list[Dropped] = field(default_factory=list)
    splits: dict[str, Split] = field(default_factory=dict)

    def draft(self, units: Sequence[Unit]) -> None:
        """Draft a task from each unit, until there are enough."""
        settings = self.settings
        heartbeat = Heartbeat()
        # The order is random, so that a few tasks are a fair sample of the repository.
        shuffled = sorted(units, key=lambda unit: digest(settings.seed, unit.id))
        with contextlib.ExitStack() as stack:
            executor = stack.enter_context(SandboxExecutor(self.repository.files, settings.sandbox))
            writer = None
            if settings.writer:
                writer = stack.enter_context(open_writer(settings.writer, settings.seed))
            drafter = TaskDrafter(self.repository, units, executor, writer, settings.seed)
            for done, unit in enumerate(shuffled, 1):
                try:
                    self.drafts.append(drafter.draft(unit))
                except UnitRejected as rejection:
                    self.dropped.append(Dropped(unit.id, rejection.stage, str(rejection)))
                except RecursionError:
                    self.dropped.append(Dropped(unit.id, "size", "it is nested too deeply"))
                if len(self.drafts) == settings.tasks:
                    break
                if heartbeat.is_due():
                    log.info("%d of %d functions tried, %d kept.", done, len(units), len(self.drafts))
        self.drafts.sort(key=lambda draft: draft.unit.id)

    def write_and_validate(self) -> None:
        """Split the tasks, write them, and keep those that work as written."""
        while self.drafts:
            self.splits = assign_splits(self.drafts, self.settings.seed)
            write_recipe(self.folder, self.settings)
            self._write_tasks()
            broken = list(broken_tasks(self.folder / TASKS, self.settings.sandbox))
            if broken:
                self._drop(broken)
                self._write_tasks()  # a held-out function that was dropped gets its code back
            if "test" not in self.splits.values():
                log.warning("No task can be held out: each is run by another, or is too like the rest.")
                break
            # If validation emptied a split, the remaining tasks are split again.
            remaining_splits = {self.splits[draft.unit.id] for draft in self.drafts}
            if {"train", "test"} <= remaining_splits:
                break
        if not self.drafts:
            remove(self.folder / TASKS)
            remove(self.folder / RECIPE)

    def filter_by_solver(self) -> None:
        """Keep only the tasks that the solver solves in some attempts and not in all."""
        dropped = list(tasks_without_signal(self.folder / RECIPE, self.settings))
        if dropped:
            self._drop(dropped)
            self.write_and_validate()

    def report(self, functions: int, seconds: float) -> ForgeReport:
        stage_counts = Counter(dropped.stage for dropped in self.dropped)
        split_counts = Counter[str](self.splits[draft.unit.id] for draft in self.drafts)
        return ForgeReport(
            functions=functions,
            tasks=len(self.drafts),
            untried=functions - len(self.drafts) - len(self.dropped),
            fell={stage: stage_counts[stage] for stage in get_args(DropStage)},
            splits=dict(split_counts.most_common()),
            dropped=tuple(sorted(self.dropped, key=lambda dropped: dropped.function)),
            unread=self.repository.unread,
            seconds=seconds,
            recipe=RECIPE if self.drafts else None,
        )

    def _drop(self, records: Iterable[Dropped]) -> None:
        by_function = {record.function: record for record in records}
        self.dropped += by_function.values()
        self.drafts = [draft for draft in self.drafts if draft.unit.id not in by_function]

    def _write_tasks(self) -> None:
        write_tasks(self.folder / TASKS, self.repository.files, self.drafts, self.splits)
