"""The run folder: where everything that a run produces goes, and nothing is overwritten."""

import contextlib
import itertools
import json
import logging
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import filelock
import yaml
from pydantic import TypeAdapter

from sapwood.config.loader import load_recipe
from sapwood.config.secrets import without_secrets
from sapwood.config.settings import Recipe
from sapwood.core.episode import Credited, Episode
from sapwood.core.errors import InputError
from sapwood.core.termination import stopping_on_sigterm
from sapwood.core.versioned import Record, read_versioned, refuse_later_format
from sapwood.runs import atomic
from sapwood.runs.checksums import add_checksums, damage_in
from sapwood.runs.evaluations import EvalReport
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
_KEPT = "kept"
INHERITED = "inherited"  # a file in a checkpoint that another algorithm saved
HARNESS = "harness-"  # before its name, for the episodes of one of `eval.harnesses`
_RESTORE = "Restore it, or choose another --out."


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.recipe = path / "recipe.yaml"
        self.winner = path / "winner.yaml"  # of an evolution
        self.model = path / "model"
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
        return cls(Path(out or default_folder(name, resume=resume)).expanduser().resolve())

    @property
    def is_free(self) -> bool:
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
        """Be the folder's only writer, and save on SIGTERM. The system frees the claim after a kill."""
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
        """Record an attempt, and set aside whatever an earlier one logged after the step it starts from."""
        earlier = self.manifest().attempts if self.holds_run else ()
        for folder in (self.path, self._episodes, self._checkpoints, self.images):
            for leftover in folder.glob(f".*{atomic.PARTIAL}"):
                atomic.remove(leftover)
        atomic.write_text(self._manifest, to_json(Manifest(FORMAT, (*earlier, attempt))))
        if earlier:
            self._set_aside(attempt.from_step, self._aside(len(earlier)))
            self._set_aside_checkpoints(attempt.from_step, self._aside(len(earlier)))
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
        """The first release stored some in the recipe, and its episodes may quote them."""
        with contextlib.suppress(InputError):
            load_recipe(self.recipe)

    def save_start_model(self, model: Path) -> None:
        if model != self.start:
            with atomic.replacing(self.start) as draft:
                shutil.copytree(model, draft)

    def roll_back(self, step: int, recipe: Recipe) -> None:
        """To go on from `step` by another recipe. That is written last, so a kill leaves this to do again."""
        self._set_aside(step, self._aside(len(self.manifest().attempts)))
        for number, path in self.checkpoints().items():
            if number > step:
                atomic.discard(path)
            else:
                atomic.remove(path / _KEPT)
        was = load_recipe(self.recipe)
        if (was.pool, was.env.patches) != (recipe.pool, recipe.env.patches):
            self.write_pool(None)
        if step and any(
            getattr(was, key) != getattr(recipe, key) for key in ("algorithm", "critic", "stages")
        ):
            atomic.write_text(self.checkpoints()[step] / INHERITED, "")
        self.write_recipe(recipe)

    def log_step(
        self,
        step: int,
        episodes: Iterable[Episode],
        credited: Iterable[Credited],
        metrics: Mapping[str, float | None],
    ) -> None:
        self.write_episodes(_step_name(step), episodes, credited)
        with atomic.reporting_failure(self.metrics), self.metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps(metrics, allow_nan=False) + "\n")
            file.flush()
            os.fsync(file.fileno())

    def write_episodes(
        self, name: str, episodes: Iterable[Episode], credited: Iterable[Credited] = ()
    ) -> None:
        episodes = list(episodes)
        for image in {image for episode in episodes for image in episode.images}:
            if image.file and not (path := self.images / image.name).exists():
                with atomic.replacing(path) as draft:
                    draft.write_bytes(image.file)
        with (
            atomic.replacing(self.episodes_path(name)) as draft,
            draft.open("w", encoding="utf-8") as file,
        ):
            file.writelines(episode_lines(episodes, credited))

    def episodes(self, name: str) -> list[Episode] | None:
        path = self.episodes_path(name)
        try:
            return read_episodes(path) if path.exists() else None
        except ValueError:
            raise InputError(f"{path} is damaged. Restore it, or delete it to go on without.") from None

    def episodes_path(self, name: str | int) -> Path:
        """The file of an evaluation, or of a step."""
        return self._episodes / f"{_step_name(name) if isinstance(name, int) else name}.jsonl"

    def harness_episodes(self) -> dict[str, Path]:
        return {
            path.stem.removeprefix(HARNESS): path for path in sorted(self._episodes.glob(f"{HARNESS}*.jsonl"))
        }

    def step_episodes(self) -> dict[int, Path]:
        """Each step's file, in order."""
        return _by_step(self._episodes)

    def pool(self) -> Pool | None:
        return read_versioned(Pool, self._pool, POOL_FORMAT, _RESTORE) if self._pool.exists() else None

    def checkpoints(self) -> dict[int, Path]:
        """Those that were written to their end, by step, oldest first."""
        return _by_step(self._checkpoints)

    def last_intact_checkpoint(self, before: int | None = None) -> int:
        """The step of the newest one that is undamaged, or 0 for the starting model.

        To go on with the run itself, which is without `before`, one must be whole if there are any.
        """
        faults = []
        for step, path in reversed(self.checkpoints().items()):
            if before is not None and step >= before:
                continue
            if (damage := damage_in(path, step)) is None:
                break
            faults.append(f"{path} is damaged ({damage}).")
        else:
            step = 0
        if faults and not step and before is None:
            raise InputError(
                f"{' '.join(faults)} There is no checkpoint before it. "
                f"Restore it, or move {self._checkpoints} away to train from the start."
            )
        if faults:
            instead = f"the checkpoint of step {step}" if step else "the starting model"
            log.warning("%s Taking %s instead.", " ".join(faults), instead)
        return step

    @contextlib.contextmanager
    def new_checkpoint(self, step: int, keep: int) -> Iterator[Path]:
        """Yields a folder to fill. Older checkpoints go only once this one is safe."""
        with atomic.replacing(self._checkpoints / _step_name(step)) as draft:
            draft.mkdir()
            yield draft
            add_checksums(draft)
        for old in list(self.checkpoints().values())[:-keep]:
            if not (old / _KEPT).exists():
                atomic.discard(old)

    def pin_checkpoint_before(self, step: int) -> None:
        """Spare it, so that a fix can be tried from there. Only one is, as they are large."""
        checkpoints = self.checkpoints()
        earlier = [path for number, path in checkpoints.items() if number < step]
        if earlier and not any((path / _KEPT).exists() for path in checkpoints.values()):
            atomic.write_text(earlier[-1] / _KEPT, "")

    def grader(self) -> str | None:
        """None if it is not known."""
        grader = _if_whole(GraderRecord, self._grader)
        if grader is None:
            return None
        refuse_later_format(self._grader, grader.format, GRADER_FORMAT)
        return grader.digest

    def write_grader(self, digest: str) -> None:
        atomic.write_text(self._grader, to_json(GraderRecord(GRADER_FORMAT, digest)))
        self.is_grader_current = True

    def supersede_evaluations(self) -> bool:
        """Those of the starting model. Returns whether there were any."""
        paths = sorted(self._episodes.glob("before*.jsonl"))
        _move(paths, self._aside(len(self.manifest().attempts) if self.holds_run else 0))
        return bool(paths)

    def finish(self, summary: Summary) -> None:
        atomic.write_text(self._summary, to_json(summary))

    def write_demonstrations(self, lines: Iterable[str]) -> None:
        atomic.write_text(self.path / "demonstrations.jsonl", "".join(lines))

    def finish_evaluation(self, report: EvalReport) -> None:
        atomic.write_text(self._evaluation, to_json(report))

    def evaluation(self) -> EvalReport | None:
        return _if_whole(EvalReport, self._evaluation)

    def summary(self) -> Summary | None:
        return _if_whole(Summary, self._summary)

    def _aside(self, attempt: int) -> Path:
        return self.path / "superseded" / f"attempt-{attempt}"

    def _set_aside_checkpoints(self, step: int, aside: Path) -> None:
        """Those after the one that the run goes on from, which are damaged."""
        checkpoints = self.checkpoints()
        later = [path for number, path in checkpoints.items() if number > step]
        if step and any((path / INHERITED).exists() for path in later):
            atomic.write_text(checkpoints[step] / INHERITED, "")
        _move(later, aside)

    def _set_aside(self, step: int, aside: Path) -> None:
        later = [path for number, path in _by_step(self._episodes).items() if number > step]
        _move([self._summary, self.model, *self._episodes.glob("after*.jsonl"), *later], aside)
        text = self.metrics.read_text(encoding="utf-8", errors="replace") if self.metrics.exists() else ""
        lines = text.splitlines(keepends=True)
        kept = list(itertools.takewhile(lambda line: _is_line_up_to(step, line), lines))
        if len(kept) < len(lines):
            atomic.write_text(aside / self.metrics.name, "".join(lines[len(kept) :]))
            atomic.write_text(self.metrics, "".join(kept))


def write_recipe(path: Path, recipe: Recipe) -> None:
    atomic.write_text(path, yaml.safe_dump(without_secrets(recipe).model_dump(mode="json"), sort_keys=False))


def default_folder(name: str, *, resume: bool = False) -> Path:
    """The first free one of runs/NAME, runs/NAME-2 and so on; to resume, the last that is taken."""
    pattern = re.compile(rf"{re.escape(name)}(?:-(\d+))?")
    taken = {
        int(match[1] or 1): path
        for path in Path("runs").glob("*")
        if (match := pattern.fullmatch(path.name)) and not RunFolder(path).is_free
    }
    if not taken:
        return Path("runs", name)
    return taken[max(taken)] if resume else Path("runs", f"{name}-{max(taken) + 1}")


def _move(paths: Iterable[Path], folder: Path) -> None:
    """Those that exist. Nothing in the folder is overwritten."""
    with atomic.reporting_failure(folder):
        for path in filter(Path.exists, paths):
            folder.mkdir(parents=True, exist_ok=True)
            target, copies = folder / path.name, 1
            while target.exists():
                copies += 1
                target = folder / f"{path.stem}.{copies}{path.suffix}"
            path.rename(target)


def _if_whole(kind: type[Record], path: Path) -> Record | None:
    try:
        return TypeAdapter(kind).validate_json(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return None


def _step_name(step: int) -> str:
    return f"step-{step:06d}"


def _by_step(folder: Path) -> dict[int, Path]:
    matches = ((re.fullmatch(r"step-(\d+)", path.stem), path) for path in folder.glob("step-*"))
    return dict(sorted((int(match[1]), path) for match, path in matches if match))


def _is_line_up_to(step: int, line: str) -> bool:
    try:
        return line.endswith("\n") and json.loads(line)["step"] <= step
    except ValueError:  # cut short by a kill or a full disk
        return False
