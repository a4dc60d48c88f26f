"""The scores of played episodes by task, their mean success, and the error for when none has a score."""

from collections.abc import Callable, Iterable, Sequence
from statistics import fmean

from sapwood.core.episode import Episode
from sapwood.core.errors import RunError

Attempts = list[float]  # a measure of each scored episode of one task
Measure = Callable[[Episode], float | None]


class NothingScored(RunError):
    """Failures left no scored episode, or too few to go on with."""

    def __init__(self, episodes: Sequence[Episode], where: str) -> None:
        last_failure = [episode.failure for episode in episodes if episode.failure][-1]
        how_many = "Too few episodes" if any(episode.score for episode in episodes) else "No episode"
        super().__init__(
            f"{how_many} {where} could be scored. "
            f"The last failed in the {last_failure.part}: {last_failure.summary}. "
            "Fix that. A training run then goes on with --resume.",
            last_failure.part,
        )


def success_of(episode: Episode) -> float | None:
    return episode.success


def reward_of(episode: Episode) -> float | None:
    return episode.reward


def has_success(episodes: Sequence[Episode]) -> bool:
    """Say whether these episodes are scored by success, and not by reward alone."""
    scores = [episode.score for episode in episodes if episode.score]
    judges = {score.judged_by for score in scores if score.success is not None}
    # A reward function that turns out to score beyond 0 to 1 stops giving success. Then what it gave
    # before was no success either.
    stopped = any(score.success is None and judges & {*score.rewards, *score.extras} for score in scores)
    return bool(judges) and not stopped


def attempts_by_task(episodes: Sequence[Episode], measure: Measure | None = None) -> dict[str, Attempts]:
    """Group a measure of the episodes by task: by default success, or if they have none, the reward."""
    if measure is None:
        measure = success_of if has_success(episodes) else reward_of
    attempts: dict[str, Attempts] = {}
    for episode in episodes:
        value = measure(episode)
        if value is not None:
            attempts.setdefault(episode.task.name_in(episode.env), []).append(value)
    return attempts


def mean_of_tasks(tasks: Iterable[Attempts]) -> float:
    """Average each task's attempts first, so that every task counts the same."""
    return fmean(map(fmean, tasks))


def mean_success(episodes: Sequence[Episode]) -> float | None:
    """Return the mean success over tasks, or None if the episodes have no success."""
    if not has_success(episodes):
        return None
    return mean_of_tasks(attempts_by_task(episodes, success_of).values())
