"""A step's line of metrics.jsonl. docs/run-folder.md says what each key means."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import get_args

from sapwood.core.episode import ActionStatus, Ending, Episode, Group
from sapwood.core.tree import TokenTree
from sapwood.credit.grpo import is_flat
from sapwood.train.progress import Metrics
from sapwood.train.trainer import Batch, Lesson


def step_metrics(batch: Batch, lesson: Lesson) -> Metrics:
    episodes = batch.episodes
    rows = [row.ids for episode in episodes for row in episode.rows()]
    update = lesson.update
    metrics: Metrics = {
        "step": batch.step,
        **_rewards(episodes),
        **_groups(lesson.compared),
        **_episodes(episodes),
        "episodes/dropped_truncated": len(episodes) - sum(len(group.episodes) for group in lesson.compared),
        "loss": update.loss,
        "grad_norm": update.grad_norm,
        "lr": lesson.lr,
        "entropy": update.entropy,
        "kl": update.kl,
        "logprob_gap/mean": update.mean_logprob_gap,
        "logprob_gap/max": update.max_logprob_gap,
        "update/skipped": int(update.skipped),
        "update/micro_batches": update.micro_batches,
        "tokens/flat": sum(map(len, rows)),
        "tokens/tree": len(TokenTree(rows)),
        "tokens/sampled": sum(episode.sampled_tokens for episode in episodes),
        "tokens/sampler": batch.usage.computed_tokens,
        "tokens/evicted": batch.usage.evicted_tokens,
        "tokens/learner": update.computed_tokens,
        "time/sample": batch.seconds,
        "time/update": lesson.seconds,
        "time/step": batch.seconds + lesson.seconds,
    }
    return {key: value if value is None or math.isfinite(value) else None for key, value in metrics.items()}


def _rewards(episodes: Sequence[Episode]) -> Metrics:
    scored = [channels for episode in episodes if (channels := episode.channels)]
    names = sorted({"success"}.union(*scored))
    scores = [(episode.env, episode.score) for episode in episodes if episode.score]
    return {
        "reward/mean": _mean(sum(channels.values()) for channels in scored),
        **{f"channel/{name}": _mean(channels.get(name, 0.0) for channels in scored) for name in names},
        **{
            f"env/{label}": _mean(score.success for env, score in scores if env == label)
            for label in sorted({episode.env for episode in episodes} - {""})
        },
        "assertions/passed": _mean(fmean(s.assertions.values()) for _, s in scores if s.assertions),
    }


def _groups(groups: Sequence[Group]) -> Metrics:
    kinds: Counter[str] = Counter()
    for group in groups:
        successes = [episode.score.success for episode in group.episodes if episode.score]
        if len(successes) < 2:
            kinds["too_small"] += 1
            continue
        kinds["all_fail"] += max(successes) == 0
        kinds["all_pass"] += min(successes) == 1
        kinds["flat"] += is_flat([reward for e in group.episodes if (reward := e.reward) is not None])
    return {
        f"groups/{kind}": kinds[kind] / len(groups) for kind in ("all_fail", "all_pass", "flat", "too_small")
    }


def _episodes(episodes: Sequence[Episode]) -> Metrics:
    turns = [turn for episode in episodes for turn in episode.turns]
    return {
        "episodes/count": len(episodes),
        "episodes/turns": len(turns) / len(episodes),
        "episodes/unscored": sum(episode.score is None for episode in episodes),
        "episodes/unanswered": sum(episode.unanswered for episode in episodes),
        "episodes/retries": sum(len(episode.retried) for episode in episodes),
        "episodes/prefix_breaks": sum(max(0, len(episode.rows()) - 1) for episode in episodes),
        **{f"ended/{end}": _mean(episode.ending == end for episode in episodes) for end in get_args(Ending)},
        **{
            f"actions/{status}": _mean(turn.status == status for turn in turns)
            for status in get_args(ActionStatus)
        },
        **Counter(f"malformed/{turn.malformation}" for turn in turns if turn.malformation),
        **Counter(f"unscored/{episode.failure.part}" for episode in episodes if episode.failure),
    }


def _mean(values: Iterable[float]) -> float | None:
    listed = list(values)
    return fmean(listed) if listed else None
