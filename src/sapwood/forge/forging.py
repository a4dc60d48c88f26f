"""`sapwood forge`: repository → functions → drafts → task folder → trials."""

import contextlib
import json
import logging
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, get_args

from sapwood.config.models import ModelSettings
from sapwood.core.background import BackgroundLoop
from sapwood.core.digest import digest
from sapwood.core.errors import InputError
from sapwood.core.heartbeat import Heartbeat
from sapwood.core.task import Split
from sapwood.envs.options import open_model
from sapwood.forge.drafting import Draft, Drafter
from sapwood.forge.folder import RECIPE, REPORT, TASKS, claimed, write_recipe, write_tasks
from sapwood.forge.holdout import hold_out
from sapwood.forge.lab import Lab
from sapwood.forge.report import Dropped, ForgeReport, Stage, Unfit
from sapwood.forge.repository import Repository, read_repository
from sapwood.forge.settings import ForgeSettings, load_settings
from sapwood.forge.trials import one_sided, unsound
from sapwood.forge.units import Unit, find_units
from sapwood.forge.writer import Writer
from sapwood.runs.atomic import remove
from sapwood.runtime.models import local_helper

log = logging.getLogger(__name__)


def forge(repo: str | Path, out: str | Path, *, overrides: Mapping[str, Any] | None = None) -> ForgeReport:
    """Make tasks from the Python code in `repo`, and write them to `out`, which must be new or empty.

    Raises `InputError` for what cannot be run, and `RunError` if the sandbox, a model or the disk fails.
    """
    started, settings = time.monotonic(), load_settings(overrides or {})
    repo, out = Path(repo).expanduser(), Path(out).expanduser()
    dependencies = settings.dependencies and settings.dependencies.expanduser()
    repository = read_repository(repo, dependencies)
    if not (units := find_units(repository)):
        raise InputError(
            f"{repo} has no public function or method outside its tests. Give another repository."
        )
    with claimed(out, [repo, *filter(None, [dependencies])]) as folder:
        if settings.solver:
            with _opened(settings.solver, settings.seed):  # so that a fault shows now
                pass
        batch = _Batch(repository, settings, folder)
        batch.draft(units)
        batch.prove()
        if settings.solver and batch.drafts and batch.drop(one_sided(folder / RECIPE, settings)):
            batch.prove()
        report = batch.report(len(units), time.monotonic() - started)
        (folder / REPORT).write_text(json.dumps(asdict(report), indent=1) + "\n", encoding="utf-8")
    return replace(report, recipe=report.recipe and str(out / RECIPE))


@dataclass
class _Batch:
    repository: Repository
    settings: ForgeSettings
    folder: Path
    drafts: list[Draft] = field(default_factory=list)
    dropped: list[Dropped] = field(default_factory=list)
    splits: dict[str, Split] = field(default_factory=dict)

    def draft(self, units: Sequence[Unit]) -> None:
        settings, heartbeat = self.settings, Heartbeat()
        writing = _opened(settings.writer, settings.seed) if settings.writer else contextlib.nullcontext()
        with Lab(self.repository.files, settings.sandbox) as lab, writing as writer:
            drafter = Drafter(self.repository, units, lab, writer, settings.seed)
            # In no order, so that a few tasks are a fair sample.
            for done, unit in enumerate(sorted(units, key=lambda unit: digest(settings.seed, unit.id)), 1):
                try:
                    self.drafts.append(drafter.draft(unit))
                except Unfit as fault:
                    self.dropped.append(Dropped(unit.id, fault.stage, str(fault)))
                except RecursionError:
                    self.dropped.append(Dropped(unit.id, "size", "it is nested too deeply"))
                if len(self.drafts) == settings.tasks:
                    break
                if heartbeat.is_due():
                    log.info("%d of %d functions tried, %d kept.", done, len(units), len(self.drafts))
        self.drafts.sort(key=lambda draft: draft.unit.id)

    def prove(self) -> None:
        """Split the tasks, write them, and keep those that work as written."""
        while self.drafts:
            self.splits = hold_out(self.drafts, self.settings.seed)
            write_recipe(self.folder, self.settings)
            self._write()
            has_test = "test" in self.splits.values()
            if self.drop(unsound(self.folder / TASKS, self.settings.sandbox)):
                self._write()  # a held-out function that fell gets its code back
            if not has_test:
                log.warning("No task can be held out: each is run by another, or is too like the rest.")
            if not has_test or {"train", "test"} <= {self.splits[draft.unit.id] for draft in self.drafts}:
                break
        if not self.drafts:
            remove(self.folder / TASKS)
            remove(self.folder / RECIPE)

    def drop(self, fallen: Iterable[Dropped]) -> bool:
        names = {one.function: one for one in fallen}
        self.dropped += names.values()
        self.drafts = [draft for draft in self.drafts if draft.unit.id not in names]
        return bool(names)

    def report(self, functions: int, seconds: float) -> ForgeReport:
        fell = Counter(one.stage for one in self.dropped)
        return ForgeReport(
            functions=functions,
            tasks=len(self.drafts),
            untried=functions - len(self.drafts) - len(self.dropped),
            fell={stage: fell[stage] for stage in get_args(Stage)},
            splits=dict(Counter[str](self.splits[draft.unit.id] for draft in self.drafts).most_common()),
            dropped=tuple(sorted(self.dropped, key=lambda one: one.function)),
            unread=self.repository.unread,
            seconds=seconds,
            recipe=RECIPE if self.drafts else None,
        )

    def _write(self) -> None:
        write_tasks(self.folder / TASKS, self.repository.files, self.drafts, self.splits)


@contextlib.contextmanager
def _opened(settings: ModelSettings, seed: int) -> Iterator[Writer]:
    model = open_model("writer", settings, local_helper)
    loop = BackgroundLoop()
    try:
        loop.submit(model.prepare()).result()
        yield Writer(model, loop, seed)
    finally:
        loop.close(model.close)
