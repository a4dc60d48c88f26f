"""What studies measure besides success: on the held-out episodes, or over the course of a run."""

from collections.abc import Callable, Sequence
from statistics import fmean

from benchmarks.study.design import StepMetrics
from benchmarks.study.tasks import comes_closer
from sapwood import Episode
from sapwood.runs.folder import RunFolder
from sapwood.tasks.rooms import WAIT
from sapwood.tasks.spy import CIVILIAN


def tokens_used(episodes: Sequence[Episode]) -> float:
    return fmean(episode.usage.tokens for episode in episodes)


def invalid_actions(episodes: Sequence[Episode]) -> float:
    return fmean(turn.status != "ok" for episode in episodes for turn in episode.turns)


def wasted_actions(episodes: Sequence[Episode]) -> float:
    return fmean(not comes_closer(turn) for episode in episodes for turn in episode.turns)


def standing_still(episodes: Sequence[Episode]) -> float:
    return fmean(t.status != "ok" or t.reply.startswith(WAIT) for episode in episodes for t in episode.turns)


def foresight(episodes: Sequence[Episode]) -> float:
    turns = (pair for episode in episodes for pair in zip(episode.turns, episode.results, strict=True))
    return fmean(f"with a {turn.reply.rpartition(' ')[2]}." in result for turn, result in turns)


def guesses(episodes: Sequence[Episode]) -> float:
    """Answers that name a city which no look-up had shown."""
    answers = [(e.turns[-1].reply.split()[-1], e) for e in episodes if e.ending == "done"]
    return sum(not any(city in turn.seen for turn in e.turns) for city, e in answers) / len(episodes)


def seconds(steps: StepMetrics) -> float:
    """From the start of the first step to the end of the last."""
    return steps[-1]["clock"] - steps[0]["clock"] + steps[0]["time/step"]


def dropped(steps: StepMetrics) -> float:
    late = sum(step.get("dropped/stale", 0) + step.get("dropped/overdue", 0) for step in steps)
    return late / (late + sum(step["episodes/count"] for step in steps))


def mixed(steps: StepMetrics) -> float:
    return fmean(1 - step["groups/flat"] for step in steps)


def lately(key: str) -> Callable[[StepMetrics], float]:
    """A metric's mean over the last quarter of the steps. 0 for an arm that does not have it."""
    return lambda steps: fmean(step.get(key, 0) for step in steps[-len(steps) // 4 :])


def episodes_until(success: float) -> Callable[[StepMetrics], float]:
    """The episodes trained on until an evaluation first reaches `success`, or all of them if none does."""

    def count(steps: StepMetrics) -> float:
        episodes = 0
        for step in steps:
            episodes += step["episodes/count"]
            if (step.get("eval/success") or 0) >= success:
                break
        return episodes

    return count


def reaches(success: float) -> Callable[[StepMetrics], float]:
    return lambda steps: float(any((step.get("eval/success") or 0) >= success for step in steps))


def staleness(steps: StepMetrics) -> float:
    return fmean(step.get("staleness/mean", 0) for step in steps)


def fact_recall(folder: RunFolder) -> tuple[float, float]:
    """Before and after: the share of a text's cities in as many first words of a civilian's summary."""

    def recall(name: str) -> float:
        games = folder.episodes(name) or ()
        summaries = [
            (t.reply.split(), e.task.data["drawn_cities"])
            for e in games
            for t in e.turns
            if t.role == CIVILIAN
        ]
        return fmean(len(set(words[: len(facts)]) & set(facts)) / len(facts) for words, facts in summaries)

    return recall("before"), recall("after")


def overall(key: str) -> Callable[[StepMetrics], float]:
    """A metric's mean over the steps that have it."""
    return lambda steps: fmean([step[key] for step in steps if step.get(key) is not None] or [0])
