"""A step's line of metrics.jsonl. docs/run-folder.md says what each key means."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import get_args

from sapwood.core.episode import ActionStatus, Ending, Episode, Group
from sapwood.core.metrics import Metrics
from sapwood.core.players import groups_for_credit, is_multi_agent, role_of, split_by_player, team_episode_id
from sapwood.core.tree import TokenTree
from sapwood.eval.scores import means_by_name
from sapwood.rollout.task_order import group_by_id
from sapwood.stats.rewards import is_flat
from sapwood.train.trainer import Batch, Lesson


def step_metrics(batch: Batch, lesson: Lesson) -> Metrics:
    episodes, measures = batch.episodes, lesson.measures
    rows = [row.ids for episode in episodes for row in episode.rows()]
    # Rewards of different kinds do not mix: the step is about the first of these that it has.
    kind = min(
        {episode.kind for episode in episodes}, key=("imagined", "prediction", "play", "demonstration").index
    )
    own = [episode for episode in episodes if episode.kind == kind]
    dropped = lesson.dropped & {episode.id for episode in own}
    kept = {team_episode_id(episode) for group in batch.groups for episode in group.episodes}
    metrics: Metrics = {
        "step": batch.step,
        "stage": lesson.stage,
        **_rewards(own),
        **_groups(
            [Group(g.id, tuple(e for e in g.episodes if e.id not in dropped)) for g in group_by_id(own)]
        ),
        **_episodes(own),
        "episodes/dropped_truncated": len(dropped),
        "episodes/dropped_by_plan": sum(episode.id not in kept for episode in own),
        "episodes/credited": len(lesson.credited),
        "episodes/with_signal": sum(any(entry.token_advantages) for entry in lesson.credited),
        "episodes/demonstrated": sum(episode.kind == "demonstration" for episode in episodes),
        "episodes/forked": sum(episode.branch is not None for episode in episodes),
        "loss": _mean(measures.losses) or 0.0,
        "grad_norm": _mean(measures.grad_norms) or 0.0,
        "lr": lesson.lr,
        "entropy": _mean(measures.entropies),
        "kl": _mean(measures.kls),
        "logprob_gap/mean": _mean(measures.logprob_gaps),
        "logprob_gap/max": max(measures.logprob_gaps, default=None),
        "update/count": len(measures.grad_norms),
        "update/skipped": measures.skipped,
        "update/micro_batches": measures.micro_batches,
        "update/clipped": _mean(measures.clipped),
        **({"update/importance": _mean(measures.importance)} if measures.importance else {}),
        **_roles(own, lesson),
        **batch.figures,
        **lesson.figures,
        "tokens/flat": sum(map(len, rows)),
        "tokens/tree": len(TokenTree(rows)),
        "tokens/sampled": sum(
            t.sampled_tokens for e in episodes if e.kind != "demonstration" for t in e.own_turns
        ),
        "tokens/sampler": batch.usage.computed_tokens,
        "tokens/evicted": batch.usage.evicted_tokens,
        "tokens/learner": measures.computed_tokens,
        "time/sample": batch.seconds,
        "time/update": lesson.seconds,
        "time/step": batch.seconds + lesson.seconds,
    }
    return {key: value if value is None or math.isfinite(value) else None for key, value in metrics.items()}


def _rewards(episodes: Sequence[Episode]) -> Metrics:
    scored = [episode.channels for episode in episodes if episode.score]
    scores = [episode.score for episode in episodes if episode.score]
    metrics: Metrics = {"reward/mean": _mean(sum(channels.values()) for channels in scored)}
    for name in sorted({"success"}.union(*scored)):
        metrics[f"channel/{name}"] = _mean(channels.get(name, 0.0) for channels in scored)
    if all(score.success is None for score in scores):
        metrics["channel/success"] = None
    for name, mean in means_by_name(score.rewards for score in scores).items():
        metrics[f"rewards/{name}/mean"] = mean
    for name, mean in means_by_name(score.extras for score in scores).items():
        metrics[f"extras/{name}"] = mean
    for label in sorted({episode.env for episode in episodes} - {""}):
        metrics[f"env/{label}"] = _mean(e.score.outcome for e in episodes if e.score and e.env == label)
    metrics["assertions/passed"] = _mean(fmean(s.assertions.values()) for s in scores if s.assertions)
    return metrics


def _groups(groups: Sequence[Group]) -> Metrics:
    kinds: Counter[str] = Counter()
    for group in groups:
        scores = [episode.score for episode in group.episodes if episode.score]
        if len(scores) < 2:
            kinds["too_small"] += 1
            continue
        kinds["all_fail"] += all(score.success == 0 for score in scores)
        kinds["all_pass"] += all(score.solved for score in scores)
        kinds["flat"] += all(is_flat(one.rewards) for one in groups_for_credit([group], per_role=True))
    shares = {kind: kinds[kind] / len(groups) for kind in ("all_fail", "all_pass", "flat", "too_small")}
    return {"groups/count": len(groups)} | {f"groups/{kind}": share for kind, share in shares.items()}


def _episodes(episodes: Sequence[Episode]) -> Metrics:
    turns = [turn for episode in episodes for turn in episode.actions]
    layers = Counter(name for episode in episodes for name in episode.layers)
    return {
        "episodes/count": len(episodes),
        "episodes/turns": len(turns) / len(episodes),
        "episodes/unscored": sum(episode.score is None for episode in episodes),
        "episodes/verifier_errors": sum(bool(episode.score and episode.failure) for episode in episodes),
        "episodes/unanswered": sum(episode.unanswered for episode in episodes),
        "episodes/retries": sum(len(episode.retried) for episode in episodes),
        "episodes/prefix_breaks": sum(len(e.rows()) - len({t.player for t in e.turns}) for e in episodes),
        **{f"ended/{end}": _mean(episode.ending == end for episode in episodes) for end in get_args(Ending)},
        **{
            f"actions/{status}": _mean(turn.status == status for turn in turns)
            for status in get_args(ActionStatus)
        },
        **{f"layers/{name}": count / len(episodes) for name, count in layers.items()},
        **Counter(f"malformed/{turn.malformation}" for turn in turns if turn.malformation),
        **Counter(
            f"unscored/{episode.failure.part}"
            for episode in episodes
            if episode.failure and not episode.score
        ),
    }


def _roles(episodes: Sequence[Episode], lesson: Lesson) -> Metrics:
    parts = [part for episode in filter(is_multi_agent, episodes) for part in split_by_player(episode)]
    metrics = Metrics()
    for role in dict.fromkeys(map(role_of, parts)):
        own = [part for part in parts if role_of(part) == role]
        credited = (entry for entry in lesson.credited if role_of(entry.episode) == role)
        advantages = [advantage for entry in credited for advantage in entry.token_advantages]
        figures = {
            "reward": _mean(part.reward for part in own if part.reward is not None),
            "turns": sum(len(part.actions) for part in own) / len(episodes),
            "tokens": sum(part.reply_tokens for part in own) / len(episodes),
            "bad_actions": _mean(turn.is_bad for part in own for turn in part.actions),
            "advantage": _mean(advantages),
            "advantage_size": _mean(map(abs, advantages)),
            "grad_norm": _mean(norm for name, norm in lesson.measures.role_norms if name == role),
        }
        metrics |= {f"role/{role}/{name}": value for name, value in figures.items()}
    return metrics


def _mean(values: Iterable[float]) -> float | None:
    listed = list(values)
    return sum(listed) / len(listed) if listed else None
