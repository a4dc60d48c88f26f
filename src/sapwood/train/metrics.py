"""A step's line of metrics.jsonl. docs/run-folder.md says what each key means."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import get_args

from sapwood.config.stages import Stage
from sapwood.core.episode import ActionStatus, Credited, Ending, Episode, EpisodeKind, Group
from sapwood.core.metrics import Metrics
from sapwood.core.players import groups_for_credit, is_multi_agent, role_of, split_by_player, team_episode_id
from sapwood.core.tree import TokenTree
from sapwood.eval.scores import means_by_name
from sapwood.learn.learner import UpdateStats
from sapwood.rollout.task_order import group_by_id
from sapwood.stats.rewards import is_flat
from sapwood.train.buffer import RolloutBatch
from sapwood.train.trainable import is_dropped_as_truncated

# Rewards of different kinds of episode do not mix, so a step reports on the first of these that it has.
_KINDS_BY_PRIORITY: Sequence[EpisodeKind] = ("imagined", "prediction", "play", "demonstration")


@dataclass(frozen=True, kw_only=True)
class UpdateResult:
    """What learning from a step's rollouts came to."""

    step: int
    stage: Stage
    credited: Sequence[Credited]
    stats: UpdateStats
    lr: float
    too_few_scores: bool  # an outage left nothing to learn from, so the step changed nothing
    seconds: float


def step_metrics(batch: RolloutBatch, update: UpdateResult, method_metrics: Metrics) -> Metrics:
    """Return all of a step's metrics. `method_metrics` are those of its pieces and critics."""
    kind = min((episode.kind for episode in batch.episodes), key=_KINDS_BY_PRIORITY.index)
    episodes = [episode for episode in batch.episodes if episode.kind == kind]
    settings = update.stage.recipe.algorithm
    truncated = {episode.id for episode in episodes if is_dropped_as_truncated(episode, settings)}
    groups = [
        Group(group.id, tuple(episode for episode in group.episodes if episode.id not in truncated))
        for group in group_by_id(episodes)
    ]
    kept_by_plan = {team_episode_id(episode) for group in batch.groups for episode in group.episodes}

    metrics: Metrics = {
        "step": update.step,
        "stage": update.stage.index,
        **_reward_metrics(episodes),
        **_group_metrics(groups),
        **_episode_metrics(episodes),
        "episodes/dropped_truncated": len(truncated),
        "episodes/dropped_by_plan": sum(episode.id not in kept_by_plan for episode in episodes),
        "episodes/credited": len(update.credited),
        "episodes/with_signal": sum(any(entry.token_advantages) for entry in update.credited),
        "episodes/demonstrated": sum(episode.kind == "demonstration" for episode in batch.episodes),
        "episodes/forked": sum(episode.branch is not None for episode in batch.episodes),
        **_update_metrics(update),
        **_role_metrics(episodes, update),
        **batch.metrics,
        **method_metrics,
        **_token_metrics(batch.episodes, update.stats),
        "time/sample": batch.seconds,
        "time/update": update.seconds,
        "time/step": batch.seconds + update.seconds,
    }
    # JSON has no NaN and no infinity.
    return {key: value if value is None or math.isfinite(value) else None for key, value in metrics.items()}


def _reward_metrics(episodes: Sequence[Episode]) -> Metrics:
    rewards = [episode.channels for episode in episodes if episode.score]
    scores = [episode.score for episode in episodes if episode.score]
    metrics: Metrics = {"reward/mean": _mean(sum(channels.values()) for channels in rewards)}
    for name in sorted({"success"}.union(*rewards)):
        metrics[f"channel/{name}"] = _mean(channels.get(name, 0.0) for channels in rewards)
    if all(score.success is None for score in scores):
        metrics["channel/success"] = None
    for name, mean in means_by_name(score.rewards for score in scores).items():
        metrics[f"rewards/{name}/mean"] = mean
    for name, mean in means_by_name(score.extras for score in scores).items():
        metrics[f"extras/{name}"] = mean
    for label in sorted({episode.env for episode in episodes} - {""}):
        outcomes = [episode.score.outcome for episode in episodes if episode.score and episode.env == label]
        metrics[f"env/{label}"] = _mean(outcomes)
    passed = [fmean(score.assertions.values()) for score in scores if score.assertions]
    metrics["assertions/passed"] = _mean(passed)
    return metrics


def _group_metrics(groups: Sequence[Group]) -> Metrics:
    counts: Counter[str] = Counter()
    for group in groups:
        scores = [episode.score for episode in group.episodes if episode.score]
        if len(scores) < 2:
            counts["too_small"] += 1
            continue
        if all(score.success == 0 for score in scores):
            counts["all_fail"] += 1
        if all(score.solved for score in scores):
            counts["all_pass"] += 1
        if all(is_flat(of_role.rewards) for of_role in groups_for_credit([group], per_role=True)):
            counts["flat"] += 1
    metrics: Metrics = {"groups/count": len(groups)}
    for kind in ("all_fail", "all_pass", "flat", "too_small"):
        metrics[f"groups/{kind}"] = counts[kind] / len(groups)
    return metrics


def _episode_metrics(episodes: Sequence[Episode]) -> Metrics:
    turns = [turn for episode in episodes for turn in episode.actions]
    metrics: Metrics = {
        "episodes/count": len(episodes),
        "episodes/turns": len(turns) / len(episodes),
        "episodes/unscored": sum(episode.score is None for episode in episodes),
        "episodes/verifier_errors": sum(bool(episode.score and episode.failure) for episode in episodes),
        "episodes/unanswered": sum(episode.unanswered for episode in episodes),
        "episodes/retries": sum(len(episode.retried) for episode in episodes),
        "episodes/prefix_breaks": sum(map(_prefix_breaks, episodes)),
    }
    for ending in get_args(Ending):
        metrics[f"ended/{ending}"] = _mean(episode.ending == ending for episode in episodes)
    for status in get_args(ActionStatus):
        metrics[f"actions/{status}"] = _mean(turn.status == status for turn in turns)
    for name, count in Counter(name for episode in episodes for name in episode.layers).items():
        metrics[f"layers/{name}"] = count / len(episodes)
    metrics |= Counter(f"malformed/{turn.malformation}" for turn in turns if turn.malformation)
    failures = [episode.failure for episode in episodes if episode.failure and not episode.score]
    metrics |= Counter(f"unscored/{failure.part}" for failure in failures)
    return metrics


def _prefix_breaks(episode: Episode) -> int:
    """Count the times that a chat template rewrote a history. Without that, each player has one row."""
    players = {turn.player for turn in episode.turns}
    return len(episode.rows()) - len(players)


def _update_metrics(update: UpdateResult) -> Metrics:
    stats = update.stats
    metrics: Metrics = {
        "loss": _mean(stats.losses) or 0.0,
        "grad_norm": _mean(stats.grad_norms) or 0.0,
        "lr": update.lr,
        "entropy": _mean(stats.entropies),
        "kl": _mean(stats.kls),
        "logprob_gap/mean": _mean(stats.logprob_gaps),
        "logprob_gap/max": max(stats.logprob_gaps, default=None),
        "update/count": len(stats.grad_norms),
        "update/skipped": stats.skipped,
        "update/micro_batches": stats.micro_batches,
        "update/clipped": _mean(stats.clipped),
    }
    if stats.importance:
        metrics["update/importance"] = _mean(stats.importance)
    return metrics


def _role_metrics(episodes: Sequence[Episode], update: UpdateResult) -> Metrics:
    players = [player for episode in filter(is_multi_agent, episodes) for player in split_by_player(episode)]
    metrics: Metrics = {}
    for role in dict.fromkeys(map(role_of, players)):
        own = [player for player in players if role_of(player) == role]
        credited = [entry for entry in update.credited if role_of(entry.episode) == role]
        advantages = [advantage for entry in credited for advantage in entry.token_advantages]
        of_role = {
            "reward": _mean(player.reward for player in own if player.reward is not None),
            "turns": sum(len(player.actions) for player in own) / len(episodes),
            "tokens": sum(player.reply_tokens for player in own) / len(episodes),
            "bad_actions": _mean(turn.is_bad for player in own for turn in player.actions),
            "advantage": _mean(advantages),
            "advantage_size": _mean(map(abs, advantages)),
            "grad_norm": _mean(norm for name, norm in update.stats.role_norms if name == role),
        }
        metrics |= {f"role/{role}/{name}": value for name, value in of_role.items()}
    return metrics


def _token_metrics(episodes: Sequence[Episode], stats: UpdateStats) -> Metrics:
    rows = [row.ids for episode in episodes for row in episode.rows()]
    sampled_turns = [
        turn for episode in episodes if episode.kind != "demonstration" for turn in episode.own_turns
    ]
    return {
        "tokens/flat": sum(map(len, rows)),
        "tokens/tree": len(TokenTree(rows)),
        "tokens/sampled": sum(turn.sampled_tokens for turn in sampled_turns),
        "tokens/learner": stats.computed_tokens,
    }


def _mean(values: Iterable[float]) -> float | None:
    listed = list(values)
    return sum(listed) / len(listed) if listed else None
