"""lessons.json: the gain of each kind of edit. It holds no harness, and so serves in another run too."""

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
    """What one edit of a harness gained."""

    edit: str
    gain: float  # over its parent: in success, or as a share of the span of the rewards
    tasks: int  # that it was measured on; 0 if the edit was not valid
    env: str


@dataclass(frozen=True)
class _LessonsFile:
    format: int
    lessons: list[EditGain]


def lessons_of(archive: Archive, env: str) -> list[EditGain]:
    """Return the gain of each edit that a search has ranked, or found to be invalid."""
    env_name = env.rpartition(":")[2]
    lessons = []
    for search_round in archive.rounds:
        if not search_round.strategy:
            continue
        for candidate in search_round.candidates:
            if not candidate.edit or candidate.verdict not in ("kept", "dropped", "invalid"):
                continue
            tasks = 0
            if candidate.changes:
                tasks = len(archive.ranking_scores(candidate.id, search_round.step).scores)
            span = archive.ranking_scores(candidate.parent, search_round.step).span
            gain = ((candidate.score or 0) - (candidate.parent_score or 0)) / span
            lessons.append(EditGain(candidate.edit, round(gain, 4), tasks, env_name))
    return lessons


def given_lessons(recipe: Recipe, folder: Path) -> list[EditGain]:
    """Read `evolve.lessons`, which is such a file or the folder of an evolution."""
    if recipe.evolve.lessons is None:
        return []
    path = Path(recipe.evolve.lessons)
    if path.is_dir():
        path /= LESSONS
    if not path.is_file() or path.resolve() == folder / LESSONS:
        raise InputError(f"evolve.lessons: {path} is not the lessons of another evolution. Name its folder.")
    return read_versioned(_LessonsFile, path, FORMAT, "Restore it, or leave evolve.lessons out.").lessons


def write_lessons(path: Path, lessons: Sequence[EditGain]) -> None:
    atomic.write_text(path, to_json(_LessonsFile(FORMAT, list(lessons))))
