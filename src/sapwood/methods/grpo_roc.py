"""GRPO-RoC, resample on correct: play more than is needed, and of the successes keep the cleanest."""

from pydantic import Field

from sapwood.algorithms import Needs, Options, Preset, piece
from sapwood.algorithms.groups import has_mixed_outcomes
from sapwood.config.base import Count
from sapwood.core.episode import Episode, Group
from sapwood.rollout.table import Table

MIN_OF_EACH = 2  # successes, and failures, that a group keeps if it can
NO_CALLS_PENALTY = 0.5


class RocOptions(Options):
    oversample: Count = Field(
        default=2, description="The plan `roc` samples this many times `group_size` episodes of a task."
    )


@piece("plan", "roc", needs=Needs(compares_episodes=True, reads_success=True))
async def resample_on_correct(
    table: Table, *, tasks_per_step: int, group_size: int, options: RocOptions
) -> list[Group]:
    groups = await table.play_each(table.deal(tasks_per_step), group_size * options.oversample)
    return [downsample(group, group_size) for group in groups if has_mixed_outcomes(group)]


def downsample(group: Group, size: int) -> Group:
    """Keep `size` episodes, with successes and failures in their proportion."""
    successes = sorted((episode for episode in group.episodes if episode.success), key=penalty)
    # Failures are not ranked: the model should see all the ways in which it goes wrong.
    failures = [episode for episode in group.episodes if episode.score and not episode.success]
    minimum = min(MIN_OF_EACH, size // 2)
    proportional = round(size * len(successes) / (len(successes) + len(failures)))
    at_least = max(minimum, size - len(failures))
    at_most = min(size - min(minimum, len(failures)), len(successes))
    kept_successes = min(max(proportional, at_least), at_most)
    return Group(group.id, (*successes[:kept_successes], *failures[: size - kept_successes]))


def penalty(episode: Episode) -> float:
    """Return the share of its tool calls that failed, plus the share of its replies that were malformed."""
    has_answer = episode.ending == "done" and not episode.unanswered
    before_answer = episode.actions[:-1] if has_answer else episode.actions
    calls = [turn for turn in before_answer if turn.status != "malformed"]
    failed = sum(turn.status != "ok" for turn in calls) / len(calls) if calls else NO_CALLS_PENALTY
    if not has_answer:
        return failed + 1.0
    malformed = sum(turn.status == "malformed" for turn in episode.actions)
    return failed + malformed / max(len(episode.actions), 1)


GRPO_ROC = Preset("grpo_roc", plan=resample_on_correct, clip_high=0.28)
