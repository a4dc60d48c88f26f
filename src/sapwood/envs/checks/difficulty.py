"""Sorts tasks by whether they give a model something to learn from."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from sapwood.core.episode import Episode, Score
from sapwood.core.finding import Finding

MAX_TIED_SHARE = 0.8  # of the tasks: if so many always fail, or always pass, that is a finding


@dataclass(frozen=True)
class Difficulty:
    """Task ids, by how `rollouts` attempts went. Only the mixed ones give a gradient."""

    rollouts: int
    all_fail: tuple[str, ...]
    mixed: tuple[str, ...]
    all_pass: tuple[str, ...]
    unscored: tuple[str, ...]


def sort_by_difficulty(episodes: Iterable[Episode], rollouts: int) -> tuple[Difficulty, list[Finding]]:
    """Sort the episodes' tasks by how their attempts went, with a finding if most of them tie."""
    attempts: dict[str, list[Score]] = {}
    for episode in episodes:
        scores = attempts.setdefault(episode.task.name_in(episode.env), [])
        if episode.score:
            scores.append(episode.score)
    scored = {name: scores for name, scores in attempts.items() if scores}
    passing = tuple(name for name, scores in scored.items() if all(score.solved for score in scores))
    failing = tuple(name for name, scores in scored.items() if _all_fail(scores))
    mixed = tuple(name for name in scored if name not in failing and name not in passing)
    ties = [
        (
            "all_fail_groups",
            failing,
            "failed",
            "Add easier tasks or worked examples, or use a stronger model.",
        ),
        ("all_pass_groups", passing, "passed", "Add harder tasks."),
    ]
    findings = [
        Finding(
            id,
            "tasks",
            "warning" if mixed else "critical",
            f"All {rollouts} attempts {outcome} on {len(names)} of {len(scored)} tasks. Ties teach nothing.",
            fix,
            names,
        )
        for id, names, outcome, fix in ties
        if len(names) >= MAX_TIED_SHARE * len(scored)
    ]
    unscored = tuple(name for name in attempts if name not in scored)
    difficulty = Difficulty(rollouts, all_fail=failing, mixed=mixed, all_pass=passing, unscored=unscored)
    return difficulty, findings


def _all_fail(scores: Sequence[Score]) -> bool:
    """Without a measure of success, attempts that tie in their total reward count as failing."""
    if any(score.success is None for score in scores):
        return len({score.total for score in scores}) == 1
    return not any(score.success for score in scores)
