"""From the episodes of an evaluation to its figures."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any

from sapwood.core.episode import Episode
from sapwood.core.players import is_multi_agent, role_of, split_by_player
from sapwood.core.usage import Usage
from sapwood.rollout.outcomes import (
    Attempts,
    Measure,
    attempts_by_task,
    has_success,
    mean_of_tasks,
    reward_of,
    success_of,
)
from sapwood.rollout.task_order import group_by_id
from sapwood.runs.evaluations import Comparison, Evaluation, Gain, Verdict
from sapwood.stats.intervals import Interval, clustered_wilson, mean_reward, paired, paired_rewards, span_of
from sapwood.stats.passes import doublings, pass_all, pass_at

_PROVOKABLE = ("verifier", "state")  # the parts that a bad reply can make fail


def summarise(episodes: Sequence[Episode]) -> Evaluation:
    played = [episode for episode in episodes if episode.score]
    scores = [episode.score for episode in episodes if episode.score]
    by_success = has_success(played)
    successes = list(attempts_by_task(played, success_of).values()) if by_success else []
    rewards = list(attempts_by_task(played, reward_of).values())
    most = _common_tries([len(attempts) for attempts in successes])
    ks = doublings(most) if successes else []
    whole = [attempts for attempts in successes if len(attempts) >= most]
    counted = [episode.reply_tokens for episode in played]
    judges = sorted({score.judged_by for score in scores if score.judged_by and by_success})

    interval = _success_interval(episodes) if successes else None
    reward_interval = mean_reward(rewards) if rewards else None
    if rewards == successes:  # then its bounds are known
        reward_interval = interval

    def curve(estimate: Callable[[int, int, int], float]) -> dict[int, float]:
        return {k: fmean(estimate(k, t.count(1), len(t)) for t in whole) for k in ks}

    return Evaluation(
        success=mean_of_tasks(successes) if successes else None,
        interval=interval,
        success_from=", ".join(judges) or None,
        reward=mean_of_tasks(rewards) if rewards else None,
        reward_interval=reward_interval,
        rewards=means_by_name(score.rewards for score in scores),
        extras=means_by_name(score.extras for score in scores),
        tasks=len(group_by_id(episodes)),
        episodes=len(episodes),
        unscored=len(episodes) - len(played),
        verifier_errors=sum(episode.failure is not None for episode in played),
        unanswered=sum(episode.unanswered for episode in episodes),
        pass_at_k=curve(pass_at),
        pass_all_k=curve(pass_all),
        turns=fmean(len(episode.actions) for episode in played) if played else None,
        tokens=fmean(counted) if any(counted) else None,
        usage=sum((episode.usage for episode in episodes), Usage()),
        endings=dict(Counter(episode.ending for episode in episodes)),
        envs=_outcome_by_env(played),
        roles=_role_rewards(played),
    )


def compare(ours: Sequence[Episode], theirs: Sequence[Episode]) -> Comparison | None:
    """None if no task has a score on both sides."""
    rewards = _pairs(ours, theirs, reward_of)
    if not rewards:
        return None
    differences = [fmean(a) - fmean(b) for a, b in rewards.values()]
    span = span_of([reward for a, b in rewards.values() for reward in (*a, *b)])
    reward = Gain(fmean(differences), paired_rewards(differences, span))
    pairs = _pairs(ours, theirs, success_of) if has_success([*ours, *theirs]) else {}
    if not pairs:
        return Comparison(len(rewards), None, {}, _verdict(reward, None), (), (), reward)

    most = _common_tries([min(map(len, pair)) for pair in pairs.values()])
    whole = [pair for pair in pairs.values() if min(map(len, pair)) >= most]
    curve = {
        k: _gain([pass_at(k, a.count(1), len(a)) - pass_at(k, b.count(1), len(b)) for a, b in whole])
        for k in doublings(most)
    }
    success = _gain([fmean(a) - fmean(b) for a, b in pairs.values()])
    return Comparison(
        tasks=len(pairs),
        success=success,
        pass_at_k=curve,
        verdict=_verdict(success, curve[max(curve)] if len(curve) > 1 else None),
        only_model=tuple(name for name, (a, b) in pairs.items() if 1 in a and 1 not in b),
        only_against=tuple(name for name, (a, b) in pairs.items() if 1 in b and 1 not in a),
        reward=reward,
    )


def means_by_name(rows: Iterable[Mapping[str, Any]]) -> dict[str, float]:
    """Of the numbers, each over the rows that have it."""
    columns: dict[str, list[float]] = {}
    for row in rows:
        for name, value in row.items():
            if isinstance(value, int | float):
                columns.setdefault(name, []).append(value)
    return {name: fmean(values) for name, values in columns.items()}


def _success_interval(episodes: Sequence[Episode]) -> Interval:
    """It allows that all the episodes failed which a bad reply may have left unscored or had replayed."""

    def at_worst(episode: Episode) -> float | None:
        failures = [*episode.retried, *filter(None, [episode.failure])]
        is_doubtful = any(failure.part in _PROVOKABLE for failure in failures)
        return 0.0 if is_doubtful else episode.success

    low, _ = clustered_wilson(list(attempts_by_task(episodes, at_worst).values()))
    scored_low, high = clustered_wilson(list(attempts_by_task(episodes, success_of).values()))
    return min(low, scored_low), high


def _pairs(
    ours: Sequence[Episode], theirs: Sequence[Episode], measure: Measure
) -> dict[str, tuple[Attempts, Attempts]]:
    first, second = attempts_by_task(ours, measure), attempts_by_task(theirs, measure)
    return {name: (first[name], second[name]) for name in first if name in second}


def _common_tries(counts: Sequence[int]) -> int:
    """The most scored attempts that nine tasks in ten have. A curve rests on those tasks, at every k."""
    return sorted(counts)[len(counts) // 10] if counts else 0


def _outcome_by_env(scored: Sequence[Episode]) -> dict[str, float]:
    labels = sorted({episode.env for episode in scored})
    if len(labels) < 2:
        return {}
    own = {label: [episode for episode in scored if episode.env == label] for label in labels}
    return {label: mean_of_tasks(attempts_by_task(episodes).values()) for label, episodes in own.items()}


def _role_rewards(scored: Sequence[Episode]) -> dict[str, float]:
    rewards: dict[str, list[float]] = {}
    for part in (part for episode in filter(is_multi_agent, scored) for part in split_by_player(episode)):
        rewards.setdefault(role_of(part), []).append(part.reward or 0.0)
    return {role: fmean(values) for role, values in rewards.items()}


def _gain(differences: Sequence[float]) -> Gain:
    return Gain(fmean(differences), paired(differences))


def _verdict(one_try: Gain, many_tries: Gain | None) -> Verdict:
    if one_try.interval[1] < 0:
        return "worse"
    if many_tries and many_tries.interval[0] > 0:
        return "widened"
    if many_tries and many_tries.interval[1] < 0:
        return "narrowed"
    if one_try.interval[0] > 0:
        return "sharpened" if many_tries else "better"
    return "no_difference_shown"
