"""lessons.json: what each kind of edit brought. It holds no harness, and so serves in another run too."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from sapwood.config.settings import Recipe
from sapwood.core.errors import InputError
from sapwood.core.versioned import read_versioned
from sapwood.runs import atomic
from sapwood.runs.archive import Archive
from sapwood.runs.records import to_json

FORMAT = 1
LESSONS = "lessons.json"


@dataclass(frozen=True)
class EditGain:
    edit: str
    gain: float  # over its parent: in success, or as a share of the span of the rewards
    tasks: int  # that it was measured on; 0 if the edit was not valid
    env: str


@dataclass(frozen=True)
class _Book:
    format: int
    lessons: list[EditGain]


def lessons_of(archive: Archive, env: str) -> list[EditGain]:
    lessons, name = [], env.rpartition(":")[2]
    for one in archive.rounds:
        if not one.strategy:
            continue
        for candidate in one.candidates:
            if candidate.edit and candidate.verdict in ("kept", "dropped", "invalid"):
                tasks = len(archive.ranking_scores(candidate.id, one.step).scores) if candidate.changes else 0
                gain = (candidate.score or 0) - (candidate.parent_score or 0)
                gain /= archive.ranking_scores(candidate.parent, one.step).span
                lessons.append(EditGain(candidate.edit, round(gain, 4), tasks, name))
    return lessons


def given_lessons(recipe: Recipe, folder: Path) -> list[EditGain]:
    """Those of `evolve.lessons`, which is such a file or the folder of an evolution."""
    if recipe.evolve.lessons is None:
        return []
    path = path / LESSONS if (path := Path(recipe.evolve.lessons)).is_dir() else path
    if not path.is_file() or path.resolve() == folder / LESSONS:
        raise InputError(f"evolve.lessons: {path} is not the lessons of another evolution. Name its folder.")
    return read_versioned(_Book, path, FORMAT, "Restore it, or leave evolve.lessons out.").lessons


def write_lessons(path: Path, lessons: Sequence[EditGain]) -> None:
    atomic.write_text(path, to_json(_Book(FORMAT, list(lessons))))
