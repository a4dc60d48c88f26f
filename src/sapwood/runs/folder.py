"""The run folder: where everything that a run produces goes, and nothing is overwritten."""

import contextlib
import itertools
import json
import logging
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import filelock
import yaml
from pydantic import TypeAdapter

from sapwood.config.loader import read_stored_recipe
from sapwood.config.objects import files as object_files
from sapwood.config.secrets import without_secrets
from sapwood.config.settings import Recipe
from sapwood.core.episode import Credited, Episode
from sapwood.core.errors import InputError
from sapwood.core.termination import stopping_on_sigterm
from sapwood.core.versioned import Record, read_versioned, refuse_later_format
from sapwood.runs import atomic
from sapwood.runs.best import best_of, validation_scores, with_scores
from sapwood.runs.checksums import add_checksums, damage_in
from sapwood.runs.evaluations import EvalReport
from sapwood.runs.model_card import AGENT_FILE, AgentFile
from sapwood.runs.records import (
    FORMAT,
    GRADER_FORMAT,
    POOL_FORMAT,
    GraderRecord,
    Manifest,
    Pool,
    RunAttempt,
    Summary,
    episode_lines,
    read_episodes,
    to_json,
)

log = logging.getLogger(__name__)

_LOCK = ".lock"
# Empty files that mark a checkpoint.
_PINNED = "kept"  # `checkpoint.keep` does not delete it
INHERITED = "inherited"  # another algorithm saved it
HARNESS = "harness-"  # before its name, for the episodes of one of `eval.harnesses`
_RESTORE = "Restore it, or choose another --out."


class RunFolder:
    """The paths of a run's files, and every way in which they are read and written.

    A process may be killed at any moment. Files are replaced atomically, and what a resume makes obsolete
    is moved to superseded/ and not deleted.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.recipe = path / "recipe.yaml"
        self.winner = path / "winner.yaml"  # of an evolution
        self.model = path / "model"
        self.adapter = path / "adapter"
        self.agent_file = path / AGENT_FILE
        self.start = path / "start"  # `tiny`, as the run began from it
        self._manifest = path / "run.json"
        self.metrics = path / "metrics.jsonl"
        self._summary = path / "summary.json"
        self._pool = path / "pool.json"
        self._grader = path / "grader.json"
        self._episodes = path / "episodes"
        self.images = path / "images"  # each under its digest
        self._checkpoints = path / "checkpoints"
        self._evaluation = path / "eval.json"
        self.is_grader_current = False  # whether this command has recorded its own

    @classmethod
    def named(cls, out: str | Path | None, name: str, *, resume: bool = False) -> "RunFolder":
        """Return the folder `out`, or without that the default one for a recipe's `name`."""
        return cls(Path(out or default_folder(name, resume=resume)).expanduser().resolve())

    @property
    def is_free(self) -> bool:
        """Whether a new run may start here: nothing is there but what one writes before it begins."""
        if not self.path.is_dir():
            return not self.path.exists()
        return all(
            entry.name in (_LOCK, self._grader.name) or entry.name.endswith(atomic.PARTIAL)
            for entry in self.path.iterdir()
        )

    @property
    def holds_run(self) -> bool:
        return self._manifest.is_file()

    @property
    def has_episodes(self) -> bool:
        return self._episodes.is_dir()

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Be the folder's only writer, and save on SIGTERM. The system frees the lock after a kill."""
        lock = filelock.FileLock(self.path / _LOCK)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise InputError(
                f"Another process is writing {self.path}. Stop it, or choose another --out."
            ) from None
        except OSError as error:
            raise InputError(
                f"Cannot write in {self.path}: {error.strerror}. Choose another --out."
            ) from None
        try:
            with stopping_on_sigterm():
                yield
        finally:
            lock.release()
            if self.is_free:  # the run never began
                atomic.remove(self.path / _LOCK)
                with contextlib.suppress(OSError):
                    self.path.rmdir()

    def manifest(self) -> Manifest:
        return read_versioned(Manifest, self._manifest, FORMAT, _RESTORE)

    def begin(self, recipe: Recipe, attempt: RunAttempt, pool: Pool | None = None) -> None:
        """Record a start or resume, and supersede whatever was logged after the step that it starts from."""
        earlier = self.manifest().attempts if self.holds_run else ()
        for folder in (self.path, self._episodes, self._checkpoints, self.images):
            for leftover in folder.glob(f".*{atomic.PARTIAL}"):
                atomic.remove(leftover)
        atomic.write_text(self._manifest, to_json(Manifest(FORMAT, (*earlier, attempt))))
        if earlier:
            superseded = self._superseded(len(earlier))
            self._supersede_logs(attempt.from_step, superseded)
            self._supersede_checkpoints(attempt.from_step, superseded)
        self.write_recipe(recipe)
        self.write_pool(pool)

    def write_pool(self, pool: Pool | None) -> None:
        if pool:
            atomic.write_text(self._pool, to_json(pool))
        else:
            atomic.remove(self._pool)

    def write_recipe(self, recipe: Recipe) -> None:
        write_recipe(self.recipe, recipe)

    def remember_secrets(self) -> None:
        """Load the stored recipe, so that any secrets in it are hidden from now on.

        The first release stored some there, and its episodes may quote them.
        """
        with contextlib.suppress(InputError):
            read_stored_recipe(self.recipe)

    def save_start_model(self, model: Path) -> None:
        """Copy the starting model into the folder."""
        if model != self.start:
            atomic.copy(model, self.start)

    def roll_back(self, step: int, recipe: Recipe) -> None:
        """Undo everything after `step`, so that the run can go on from there by another recipe."""
        self._supersede_logs(step, self._superseded(len(self.manifest().attempts)))
        for number, path in self.checkpoints().items():
            if number > step:
                atomic.discard(path)
            else:
                atomic.remove(path / _PINNED)
        old = read_stored_recipe(self.recipe)
        if old.pool != recipe.pool or old.env.patches != recipe.env.patches:
            self.write_pool(None)
        has_other_method = any(
            getattr(old, key) != getattr(recipe, key) for key in ("algorithm", "critic", "stages")
        )
        if step and has_other_method:
            atomic.write_text(self.checkpoints()[step] / INHERITED, "")
        # The recipe goes last, so that a kill leaves all of this to be done again.
        self.write_recipe(recipe)

    def log_step(
        self,
        step: int,
        episodes: Iterable[Episode],
        credited: Iterable[Credited],
        metrics: Mapping[str, float | None],
    ) -> None:
        """Write a step's episodes with their advantages, and then append its line of metrics."""
        self.write_episodes(_step_name(step), episodes, credited)
        with atomic.reporting_failure(self.metrics), self.metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps(metrics, allow_nan=False) + "\n")
            file.flush()
            os.fsync(file.fileno())

    def write_episodes(
        self, name: str, episodes: Iterable[Episode], credited: Iterable[Credited] = ()
    ) -> None:
        """Write a file of episodes, and each of their images that the folder does not have yet."""
        episodes = list(episodes)
        images = {image for episode in episodes for image in episode.images}
        for image in images:
            path = self.images / image.name
            if image.file and not path.exists():
                with atomic.replacing(path) as draft:
                    draft.write_bytes(image.file)
        with (
            atomic.replacing(self.episodes_path(name)) as draft,
            draft.open("w", encoding="utf-8") as file,
        ):
            file.writelines(episode_lines(episodes, credited))

    def episodes(self, name: str) -> list[Episode] | None:
        """Read a file of episodes, if there is one of that name."""
        path = self.episodes_path(name)
        try:
            return read_episodes(path) if path.exists() else None
        except ValueError:
            raise InputError(f"{path} is damaged. Restore it, or delete it to go on without.") from None

    def episodes_path(self, name: str | int) -> Path:
        """Return the file of episodes of an evaluation, by its name, or of a step, by its number."""
        stem = _step_name(name) if isinstance(name, int) else name
        return self._episodes / f"{stem}.jsonl"

    def harness_episodes(self) -> dict[str, Path]:
        """Return the file of episodes of each of `eval.harnesses`."""
        paths = sorted(self._episodes.glob(f"{HARNESS}*.jsonl"))
        return {path.stem.removeprefix(HARNESS): path for path in paths}

    def step_episodes(self) -> dict[int, Path]:
        """Return each step's file of episodes, in order."""
        return _by_step(self._episodes)

    def last_attempt(self) -> RunAttempt | None:
        return self.manifest().attempts[-1] if self.holds_run else None

    def commits(self) -> dict[str, str]:
        """Return the commits at which the run's models were loaded from the Hub."""
        attempt = self.last_attempt()
        return dict(attempt.commits) if attempt else {}

    def pool(self) -> Pool | None:
        return read_versioned(Pool, self._pool, POOL_FORMAT, _RESTORE) if self._pool.exists() else None

    def checkpoints(self) -> dict[int, Path]:
        """Return the checkpoints that were written to their end, by step, oldest first."""
        return _by_step(self._checkpoints)

    def last_intact_checkpoint(self, before: int | None = None) -> int:
        """Return the step of the newest checkpoint that is undamaged, or 0 for the starting model.

        Without `before` the run itself is to go on. Then it refuses to start over if all are damaged.
        """
        intact = 0
        faults = []
        for step, path in reversed(self.checkpoints().items()):
            if before is not None and step >= before:
                continue
            damage = damage_in(path, step)
            if damage is None:
                intact = step
                break
            faults.append(f"{path} is damaged ({damage}).")
        if faults and not intact and before is None:
            raise InputError(
                f"{' '.join(faults)} There is no checkpoint before it. "
                f"Restore it, or move {self._checkpoints} away to train from the start."
            )
        if faults:
            instead = f"the checkpoint of step {intact}" if intact else "the starting model"
            log.warning("%s Taking %s instead.", " ".join(faults), instead)
        return intact

    @contextlib.contextmanager
    def new_checkpoint(self, step: int, keep: int) -> Iterator[Path]:
        """Yield a folder to fill. Once it is safe on the disk, all but the last `keep` and the best go."""
        with atomic.replacing(self._checkpoints / _step_name(step)) as draft:
            draft.mkdir()
            yield draft
            add_checksums(draft)
        best = self.best_checkpoint()
        for number, old in list(self.checkpoints().items())[:-keep]:
            if number != best and not (old / _PINNED).exists():
                atomic.discard(old)

    def validation_scores(self) -> dict[int, float]:
        return validation_scores(self.metrics)

    def set_validation_scores(self, step: int, scores: Mapping[str, float | None]) -> None:
        if self.metrics.exists():
            text = self.metrics.read_text(encoding="utf-8", errors="replace")
            atomic.write_text(self.metrics, with_scores(text, step, scores))

    def best_checkpoint(self) -> int | None:
        """Return the step of the checkpoint that did best on the validation tasks, if any was scored."""
        return best_of(self.checkpoints(), self.validation_scores())

    def pin_checkpoint_before(self, step: int) -> None:
        """Keep the last checkpoint before `step` for good, so that a fix can be tried from there."""
        checkpoints = self.checkpoints()
        earlier = [path for number, path in checkpoints.items() if number < step]
        has_pinned = any((path / _PINNED).exists() for path in checkpoints.values())
        if earlier and not has_pinned:  # one at most, as they are large
            atomic.write_text(earlier[-1] / _PINNED, "")

    def grader(self) -> str | None:
        """Return the digest of the grader that scored the stored evaluations, if it is known."""
        grader = _read_if_valid(GraderRecord, self._grader)
        if grader is None:
            return None
        refuse_later_format(self._grader, grader.format, GRADER_FORMAT)
        return grader.digest

    def write_grader(self, digest: str) -> None:
        atomic.write_text(self._grader, to_json(GraderRecord(GRADER_FORMAT, digest)))
        self.is_grader_current = True

    def supersede_evaluations(self) -> bool:
        """Move the starting model's evaluations to superseded/, and return whether there were any."""
        paths = sorted(self._episodes.glob("before*.jsonl"))
        attempts = len(self.manifest().attempts) if self.holds_run else 0
        _move(paths, self._superseded(attempts))
        return bool(paths)

    def located(self, summary: Summary) -> Summary:
        """Return a summary with this folder's paths, as the folder may have moved."""
        adapter = str(self.adapter) if self.adapter.exists() else None
        return replace(summary, model=str(self.model), adapter=adapter, out=str(self.path))

    def finish(self, summary: Summary) -> None:
        """Write the summary, which marks the run as finished."""
        atomic.write_text(self._summary, to_json(summary))

    def write_agent_file(self, agent: AgentFile) -> None:
        atomic.write_text(self.agent_file, to_json(agent))

    def write_demonstrations(self, lines: Iterable[str]) -> None:
        atomic.write_text(self.path / "demonstrations.jsonl", "".join(lines))

    def finish_evaluation(self, report: EvalReport) -> None:
        atomic.write_text(self._evaluation, to_json(report))

    def evaluation(self) -> EvalReport | None:
        return _read_if_valid(EvalReport, self._evaluation)

    def summary(self) -> Summary | None:
        return _read_if_valid(Summary, self._summary)

    def _superseded(self, attempt: int) -> Path:
        return self.path / "superseded" / f"attempt-{attempt}"

    def _supersede_checkpoints(self, step: int, superseded: Path) -> None:
        """Move away the checkpoints after `step`. The run would go on from those, if they were intact."""
        checkpoints = self.checkpoints()
        later = [path for number, path in checkpoints.items() if number > step]
        # If another algorithm saved a later checkpoint, it saved this one too.
        if step and any((path / INHERITED).exists() for path in later):
            atomic.write_text(checkpoints[step] / INHERITED, "")
        _move(later, superseded)

    def _supersede_logs(self, step: int, superseded: Path) -> None:
        """Move away the episodes and metrics after `step`, and all that marks the run as finished."""
        later = [path for number, path in self.step_episodes().items() if number > step]
        results = [self._summary, self.model, self.adapter]
        _move([*results, *self._episodes.glob("after*.jsonl"), *later], superseded)
        if not self.metrics.exists():
            return
        lines = self.metrics.read_text(encoding="utf-8", errors="replace").splitlines(keepends=True)
        kept = list(itertools.takewhile(lambda line: _is_line_up_to(step, line), lines))
        if len(kept) < len(lines):
            atomic.write_text(superseded / self.metrics.name, "".join(lines[len(kept) :]))
            atomic.write_text(self.metrics, "".join(kept))


def write_recipe(path: Path, recipe: Recipe) -> None:
    """Write every key of a recipe as YAML, with its secrets hidden, and beside it any Python objects."""
    values = without_secrets(recipe).model_dump(mode="json")
    for source in object_files.paths_in(values):
        copy = path.parent / object_files.FOLDER / source.name
        if not copy.exists():
            atomic.copy(source, copy)
    atomic.write_text(path, yaml.safe_dump(object_files.relative(values), sort_keys=False))


def default_folder(name: str, parent: Path = Path("runs"), *, resume: bool = False) -> Path:
    """Return the next of NAME, NAME-2 and so on, or with `resume` the last that is taken."""
    pattern = re.compile(rf"{re.escape(name)}(?:-(\d+))?")
    taken: dict[int, Path] = {}
    for path in parent.glob("*"):
        match = pattern.fullmatch(path.name)
        if match and not RunFolder(path).is_free:
            taken[int(match[1] or 1)] = path
    if not taken:
        return parent / name
    last = max(taken)
    return taken[last] if resume else parent / f"{name}-{last + 1}"


def _move(paths: Iterable[Path], folder: Path) -> None:
    """Move those of the paths that exist into `folder`, and overwrite nothing there."""
    with atomic.reporting_failure(folder):
        for path in filter(Path.exists, paths):
            folder.mkdir(parents=True, exist_ok=True)
            target = folder / path.name
            copies = 1
            while target.exists():
                copies += 1
                target = folder / f"{path.stem}.{copies}{path.suffix}"
            path.rename(target)


def _read_if_valid(kind: type[Record], path: Path) -> Record | None:
    try:
        return TypeAdapter(kind).validate_json(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return None


def _step_name(step: int) -> str:
    return f"step-{step:06d}"


def _by_step(folder: Path) -> dict[int, Path]:
    numbered = []
    for path in folder.glob("step-*"):
        match = re.fullmatch(r"step-(\d+)", path.stem)
        if match:
            numbered.append((int(match[1]), path))
    return dict(sorted(numbered))


def _is_line_up_to(step: int, line: str) -> bool:
    try:
        return line.endswith("\n") and json.loads(line)["step"] <= step
    except ValueError:  # cut short by a kill or a full disk
        return False
