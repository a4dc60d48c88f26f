"""Detectors of groups whose rewards tie, so that there is no advantage to learn from."""

from bisect import bisect_left
from typing import Literal, NamedTuple

from sapwood.core.finding import Severity
from sapwood.doctor import remedies
from sapwood.doctor.run_stats import SOLVED, Detection, MissingData, RunStats
from sapwood.doctor.tallies.episodes import CAPS
from sapwood.logs.records import Signal
from sapwood.stats.trends import Curve

# Shares of episodes. To run out of turns is the usual way to lose a game, so it takes far more of that.
TRUNCATED: dict[Signal, float] = {"token_cap": 0.2, "turn_cap": 0.85, "context_limit": 0.2}
NEARLY_ALL_TRUNCATED = 0.9
_LIMITS: dict[Signal, str] = {
    "token_cap": "the cap on a reply's tokens",
    "turn_cap": "the limit on turns or time",
    "context_limit": "the length of the context",
}

# Shares of groups.
ALL_FAIL = 0.8
NEARLY_ALL_FAIL = 0.95
LASTING_ALL_FAIL = 0.65  # over the whole run, and at least LASTING_GROUPS
ALL_PASS = 0.9
IDENTICAL = 0.8
TIED = 0.9

MIN_GROUPS = 4
MIN_TRAINING_GROUPS = 12  # these are looked at after every step, so chance gets many tries
LASTING_GROUPS = 48
SOLVED_FROM_THE_START = 0.85  # the score in the first three steps
ENTROPY_LEFT = 0.1  # as a share of the entropy at the start


class _Ties(NamedTuple):
    """Groups without a signal, of which there are too many."""

    share: Curve
    description: str


def truncation(stats: RunStats) -> Detection | None:
    """Find a limit on tokens or turns that cuts many episodes short."""
    stats.require("endings", *CAPS)
    for cap in CAPS:
        curve = stats.curves.get(cap)
        if curve and curve.exceeds(TRUNCATED[cap]):
            return _truncated_by(stats, cap, curve)
    return None


def _truncated_by(stats: RunStats, cap: Signal, curve: Curve) -> Detection:
    share = curve.tail.mean
    is_nearly_all = share >= NEARLY_ALL_TRUNCATED
    severity: Severity = "critical" if is_nearly_all else "warning"
    evidence = f"{stats.lately(curve)}, {share:.0%} of episodes were cut short by {_LIMITS[cap]}"
    onset = curve.high_since(TRUNCATED[cap])
    if onset > curve.steps[0]:
        earlier = curve[: curve.steps.index(onset)]
        evidence += f", against {earlier.mean:.0%} before step {onset}"
    else:
        severity = stats.unless_learning(severity)
    return Detection(
        part="harness",
        severity=severity,
        evidence=f"{evidence}.",
        remedy=remedies.raise_limit(cap, factor=4 if is_nearly_all else 2),
        onset=onset,
        numbers={cap: share},
        examples=stats.examples(cap),
    )


def all_fail_groups(stats: RunStats) -> Detection | None:
    """Find tasks that are too hard for any episode of a group to succeed."""
    if _now_ignores_rewards(stats):
        return None
    ties = _too_many_ties(stats, "all_fail", ALL_FAIL)
    if ties is None:
        return _one_env_fails(stats)
    share = ties.share.tail.mean
    return Detection(
        part="tasks",
        severity=stats.unless_learning("critical" if share >= NEARLY_ALL_FAIL else "warning"),
        evidence=_describe(stats, ties),
        remedy=remedies.EASIER_START,
        onset=ties.share.high_since(ALL_FAIL),
        numbers={"groups": share},
        examples=stats.examples("failed") or stats.examples("solved"),
    )


def _one_env_fails(stats: RunStats) -> Detection | None:
    """Find one hopeless environment in a mix, which the others would hide."""
    for env, series in stats.tally.groups.all_fail_by_env.items():
        curve = series.curve()
        if curve.count >= MIN_TRAINING_GROUPS and curve.mean >= NEARLY_ALL_FAIL:
            return Detection(
                part="tasks",
                severity="warning",
                evidence=f"In the environment {env}, every episode failed in {curve.mean:.0%} of groups.",
                remedy=remedies.EASIER_START,
                onset=curve.steps[0],
                numbers={"groups": curve.mean},
                examples=stats.examples("failed"),
            )
    return None


def all_pass_groups(stats: RunStats) -> Detection | None:
    """Find tasks that are too easy. That is a warning only if they were so from the start."""
    if _now_ignores_rewards(stats):
        return None
    ties = _too_many_ties(stats, "all_pass", ALL_PASS)
    if ties is None:
        return None
    start = stats.require_score()[:3].mean
    has_learnt = start < SOLVED_FROM_THE_START or stats.is_learning or not stats.is_training
    evidence = _describe(stats, ties)
    if has_learnt:
        evidence += " The model has learnt these tasks."
    return Detection(
        part="tasks",
        severity="info" if has_learnt else "warning",
        evidence=evidence,
        remedy=remedies.HARDER_TASKS,
        onset=ties.share.high_since(ALL_PASS),
        numbers={"groups": ties.share.tail.mean},
        examples=stats.examples("solved"),
    )


def _now_ignores_rewards(stats: RunStats) -> bool:
    """Return whether the latest update had its advantages from elsewhere, as from a teacher."""
    ignoring = stats.curves.get("ignores_rewards")
    updates = stats.curves.get("grad_norm")
    return bool(ignoring and updates and ignoring.steps[-1] == updates.steps[-1])


def _too_many_ties(stats: RunStats, kind: Literal["all_fail", "all_pass"], limit: float) -> _Ties | None:
    curve = stats.curves.get(kind)
    if curve:
        if not _has_enough_groups(stats, curve):
            raise MissingData("steps" if stats.is_training else "tasks")
        has_lasted = curve.count >= LASTING_GROUPS and min(curve.mean, curve.tail.mean) >= LASTING_ALL_FAIL
        if kind == "all_fail" and (has_lasted or curve.exceeds(limit)):
            return _Ties(curve, "every episode failed")
        if kind == "all_pass" and curve.exceeds(limit):
            return _Ties(curve, "every episode succeeded")
        if not stats.is_training:
            return None

    # Groups that merely tie count as passing if the tasks are solved, and else as failing.
    flat = stats.require("groups", "flat", "tied_batch")
    mostly_fails = stats.solved_share is not None and stats.solved_share <= 1 - SOLVED
    if flat.exceeds(ALL_FAIL if mostly_fails else TIED):
        counted_as = "all_pass" if stats.is_solved else "all_fail"
        return _Ties(flat, "the rewards tied") if kind == counted_as else None
    if "flat" not in stats.curves:  # a batch can vary while each of its groups ties
        raise MissingData("groups")
    return None


def _describe(stats: RunStats, ties: _Ties) -> str:
    evidence = f"{stats.lately(ties.share)}, {ties.description} in {ties.share.tail.mean:.0%} of groups."
    norms = stats.curves.get("grad_norm")
    if norms and 0 in norms.tail.values:
        evidence += f" {norms.tail.values.count(0)} of the last {len(norms.tail)} steps had no gradient."
    return evidence


def entropy_collapse(stats: RunStats) -> Detection | None:
    """Find a policy that has stopped exploring before it solves its tasks.

    Entropy falls in every run that learns, so groups of identical episodes are the better evidence.
    """
    score = stats.require_score()
    identical = stats.curves.get("identical")
    if not (identical and _has_enough_groups(stats, identical)):
        return _entropy_has_fallen(stats, score)
    if not identical.exceeds(IDENTICAL):
        return _entropy_has_fallen(stats, score) if "entropy" in stats.curves else None
    if stats.is_solved:
        return None
    return Detection(
        part="configuration",
        severity=stats.unless_learning("critical"),
        evidence=(
            f"{stats.lately(identical)}, all episodes were the same, word for word, in "
            f"{identical.tail.mean:.0%} of groups, with the score at {score.tail.mean:.2f}. "
            "The model tries nothing else."
        ),
        remedy=remedies.EXPLORE,
        onset=identical.high_since(IDENTICAL),
        numbers={"identical": identical.tail.mean},
        examples=stats.examples("failed"),
    )


def _entropy_has_fallen(stats: RunStats, score: Curve) -> Detection | None:
    entropy = stats.require("entropy", "entropy")
    stats.require_shift(entropy)
    # Entropy may fall within a few steps, so the start is only the first twentieth of the run.
    start = entropy[: max(3, len(entropy) // 20)].mean
    end = entropy.tail.mean
    low_steps = [step for step, value in entropy.by_step().items() if value < ENTROPY_LEFT * start]
    if end >= ENTROPY_LEFT * start or not low_steps:
        return None
    onset = low_steps[0]
    shift_since = score[bisect_left(score.steps, onset) :].shift
    is_stuck = not stats.is_solved and shift_since is not None and not shift_since.rose
    evidence = f"Entropy fell from {start:.3g} to {end:.3g}, with the score at {score.tail.mean:.2f}"
    if is_stuck:
        evidence += " and no longer rising"
    return Detection(
        part="algorithm",
        severity="warning" if is_stuck else "info",
        evidence=f"{evidence}.",
        remedy=remedies.EXPLORE,
        onset=onset,
        numbers={"entropy_before": start, "entropy_after": end},
        examples=stats.examples("failed"),
    )


def _has_enough_groups(stats: RunStats, curve: Curve) -> bool:
    return curve.tail.count >= (MIN_TRAINING_GROUPS if stats.is_training else MIN_GROUPS)
