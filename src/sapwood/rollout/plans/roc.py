"""GRPO-RoC: play more than is needed, and of the successes keep the cleanest."""

from sapwood.core.episode import Episode, Group
from sapwood.rollout.plans.groups import is_mixed
from sapwood.rollout.table import Table

LEAST_OF_EACH = 2
NO_CALLS_PENALTY = 0.5


async def roc(table: Table, *, tasks_per_step: int, group_size: int, oversample: int) -> list[Group]:
    played = await table.play_each(table.deal(tasks_per_step), group_size * oversample)
    return [downsample(group, group_size) for group in played if is_mixed(group)]


def downsample(group: Group, size: int) -> Group:
    """Successes and failures keep their proportion. Failures stay whatever their faults."""
    wins = sorted((e for e in group.episodes if e.success), key=penalty)
    losses = [e for e in group.episodes if e.score and not e.success]
    least = min(LEAST_OF_EACH, size // 2)
    won = round(size * len(wins) / (len(wins) + len(losses)))
    won = min(max(won, least, size - len(losses)), size - min(least, len(losses)), len(wins))
    return Group(group.id, (*wins[:won], *losses[: size - won]))


def penalty(episode: Episode) -> float:
    """The share of its tool calls that failed, plus that of its replies that were malformed."""
    answered = episode.ending == "done" and not episode.unanswered
    calls = [turn for turn in episode.actions[: -1 if answered else None] if turn.status != "malformed"]
    failed = sum(turn.status != "ok" for turn in calls) / len(calls) if calls else NO_CALLS_PENALTY
    malformed = sum(turn.status == "malformed" for turn in episode.actions) / (len(episode.actions) or 1)
    return failed + (malformed if answered else 1.0)
