"""From the episodes of an evaluation to its metrics, and from those of two models to a comparison."""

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

TaskPair = tuple[Attempts, Attempts]  # of one task: ours, and theirs

_PROVOKABLE = ("verifier", "state")  # the parts that a bad reply can make fail
_ONE_TASK_IN = 10  # may have too few scored attempts for the curve of pass@k


def summarise(episodes: Sequence[Episode]) -> Evaluation:
    """Compute an evaluation's metrics. An unscored episode is counted as such, and is in no mean."""
    scored = [episode for episode in episodes if episode.score]
    scores = [episode.score for episode in episodes if episode.score]
    rewards = list(attempts_by_task(scored, reward_of).values())
    reply_tokens = [episode.reply_tokens for episode in scored]

    successes: list[Attempts] = []
    judges: list[str] = []
    if has_success(scored):
        successes = list(attempts_by_task(scored, success_of).values())
        judges = sorted({score.judged_by for score in scores if score.judged_by})

    interval = _success_interval(episodes) if successes else None
    reward_interval = mean_reward(rewards) if rewards else None
    if rewards == successes:  # then the reward's bounds are known, and the interval can use them
        reward_interval = interval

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
        unscored=len(episodes) - len(scored),
        verifier_errors=sum(episode.failure is not None for episode in scored),
        unanswered=sum(episode.unanswered for episode in episodes),
        pass_at_k=_curve(successes, pass_at),
        pass_all_k=_curve(successes, pass_all),
        turns=fmean(len(episode.actions) for episode in scored) if scored else None,
        tokens=fmean(reply_tokens) if any(reply_tokens) else None,
        usage=sum((episode.usage for episode in episodes), Usage()),
        endings=dict(Counter(episode.ending for episode in episodes)),
        envs=_outcome_by_env(scored),
        roles=_role_rewards(scored),
    )


def compare(ours: Sequence[Episode], theirs: Sequence[Episode]) -> Comparison | None:
    """Compare two models task by task. Return None if no task has a score on both sides."""
    rewards = _pairs(ours, theirs, reward_of)
    if not rewards:
        return None
    differences = _mean_differences(rewards.values())
    span = span_of([reward for pair in rewards.values() for attempts in pair for reward in attempts])
    reward = Gain(fmean(differences), paired_rewards(differences, span))

    successes = _pairs(ours, theirs, success_of) if has_success([*ours, *theirs]) else {}
    if not successes:
        return Comparison(
            tasks=len(rewards),
            success=None,
            pass_at_k={},
            verdict=_verdict(reward, None),
            only_model=(),
            only_against=(),
            reward=reward,
        )

    success = _gain(_mean_differences(successes.values()))
    curve = _gain_curve(list(successes.values()))
    at_largest_k = curve[max(curve)] if len(curve) > 1 else None
    solved_by_us = [task for task, (attempts, _) in successes.items() if 1 in attempts]
    solved_by_them = [task for task, (_, attempts) in successes.items() if 1 in attempts]
    solved_by_both = set(solved_by_us) & set(solved_by_them)
    return Comparison(
        tasks=len(successes),
        success=success,
        pass_at_k=curve,
        verdict=_verdict(success, at_largest_k),
        only_model=tuple(task for task in solved_by_us if task not in solved_by_both),
        only_against=tuple(task for task in solved_by_them if task not in solved_by_both),
        reward=reward,
    )


def means_by_name(rows: Iterable[Mapping[str, Any]]) -> dict[str, float]:
    """Return the mean of each numeric column, over the rows that have it."""
    columns: dict[str, list[float]] = {}
    for row in rows:
        for name, value in row.items():
            if isinstance(value, int | float):
                columns.setdefault(name, []).append(value)
    return {name: fmean(values) for name, values in columns.items()}


def _success_interval(episodes: Sequence[Episode]) -> Interval:
    """Return the interval of success, with a lower bound that allows for the worst.

    A bad reply may have made the verifier or the environment fail, and so left its episode unscored or had it
    replayed. The lower bound counts every such episode as a failure.
    """

    def at_worst(episode: Episode) -> float | None:
        failures = [*episode.retried, *filter(None, [episode.failure])]
        is_doubtful = any(failure.part in _PROVOKABLE for failure in failures)
        return 0.0 if is_doubtful else episode.success

    low, _ = clustered_wilson(list(attempts_by_task(episodes, at_worst).values()))
    scored_low, high = clustered_wilson(list(attempts_by_task(episodes, success_of).values()))
    return min(low, scored_low), high


def _pairs(ours: Sequence[Episode], theirs: Sequence[Episode], measure: Measure) -> dict[str, TaskPair]:
    """Return both sides' attempts at each task that has a score on both."""
    our_attempts = attempts_by_task(ours, measure)
    their_attempts = attempts_by_task(theirs, measure)
    return {
        task: (our_attempts[task], their_attempts[task]) for task in our_attempts if task in their_attempts
    }


def _mean_differences(pairs: Iterable[TaskPair]) -> list[float]:
    return [fmean(ours) - fmean(theirs) for ours, theirs in pairs]


def _largest_k(counts: Sequence[int]) -> int:
    """Return the most scored attempts that nine tasks in ten have. A curve uses those tasks at every k."""
    return sorted(counts)[len(counts) // _ONE_TASK_IN]


def _curve(successes: Sequence[Attempts], estimate: Callable[[int, int, int], float]) -> dict[int, float]:
    """Return the mean over tasks of an estimate such as pass@k, for each k that is reported."""
    if not successes:
        return {}
    largest_k = _largest_k([len(attempts) for attempts in successes])
    complete = [attempts for attempts in successes if len(attempts) >= largest_k]
    return {
        k: fmean(estimate(k, attempts.count(1), len(attempts)) for attempts in complete)
        for k in doublings(largest_k)
    }


def _gain_curve(pairs: Sequence[TaskPair]) -> dict[int, Gain]:
    """Return the paired gain in pass@k, for each k that is reported."""

    def pass_rate(k: int, attempts: Attempts) -> float:
        return pass_at(k, attempts.count(1), len(attempts))

    largest_k = _largest_k([min(map(len, pair)) for pair in pairs])
    complete = [pair for pair in pairs if min(map(len, pair)) >= largest_k]
    return {
        k: _gain([pass_rate(k, ours) - pass_rate(k, theirs) for ours, theirs in complete])
        for k in doublings(largest_k)
    }


def _outcome_by_env(scored: Sequence[Episode]) -> dict[str, float]:
    labels = sorted({episode.env for episode in scored})
    if len(labels) < 2:
        return {}
    outcomes = {}
    for label in labels:
        episodes = [episode for episode in scored if episode.env == label]
        outcomes[label] = mean_of_tasks(attempts_by_task(episodes).values())
    return outcomes


def _role_rewards(scored: Sequence[Episode]) -> dict[str, float]:
    rewards: dict[str, list[float]] = {}
    for episode in filter(is_multi_agent, scored):
        for player_episode in split_by_player(episode):
            rewards.setdefault(role_of(player_episode), []).append(player_episode.reward or 0.0)
    return {role: fmean(values) for role, values in rewards.items()}


def _gain(differences: Sequence[float]) -> Gain:
    return Gain(fmean(differences), paired(differences))


def _verdict(one_try: Gain, many_tries: Gain | None) -> Verdict:
    """Name the difference by the gains at pass@1 and at the largest k, where their intervals exclude 0."""
    if one_try.interval[1] < 0:
        return "worse"
    if many_tries and many_tries.interval[0] > 0:
        return "widened"
    if many_tries and many_tries.interval[1] < 0:
        return "narrowed"
    if one_try.interval[0] > 0:
        return "sharpened" if many_tries else "better"
    return "no_difference_shown"
