"""The episodes of a group tie, so there is nothing to learn from."""

from bisect import bisect_left

from sapwood.core.finding import Severity
from sapwood.doctor import remedies
from sapwood.doctor.run_stats import SOLVED, Detection, MissingData, RunStats
from sapwood.doctor.tallies.episodes import CAPS
from sapwood.logs.records import Signal
from sapwood.stats.trends import Curve

# To run out of turns is the usual way to lose a game, so it takes far more of that.
CUT: dict[Signal, float] = {"token_cap": 0.2, "turn_cap": 0.85, "context_limit": 0.2}
_LIMITS: dict[Signal, str] = {
    "token_cap": "the cap on a reply's tokens",
    "turn_cap": "the limit on turns or time",
    "context_limit": "the length of the context",
}
ALL_FAIL = 0.8
HOPELESS = 0.95
LASTING_ALL_FAIL, LASTING_GROUPS = 0.65, 48
ALL_PASS = 0.9
IDENTICAL = 0.8
MIN_GROUPS = 4
MIN_TRAINING_GROUPS = 12  # these are looked at after every step, so chance gets many tries
TIED = 0.9
ENTROPY_LEFT = 0.1


def truncation(chart: RunStats) -> Detection | None:
    chart.need("endings", *CAPS)
    for cap in (cap for cap in CAPS if cap in chart.curves and chart.curves[cap].exceeds(CUT[cap])):
        curve = chart.curves[cap]
        share, onset = curve.tail.mean, curve.high_since(CUT[cap])
        earlier = curve[: curve.steps.index(onset)] if onset > curve.steps[0] else None
        evidence = f"{chart.lately(curve)}, {share:.0%} of episodes were cut short by {_LIMITS[cap]}"
        evidence += f", against {earlier.mean:.0%} before step {onset}." if earlier else "."
        severity: Severity = "critical" if share >= 0.9 else "warning"
        return Detection(
            "harness",
            severity if earlier else chart.unless_learning(severity),
            evidence,
            remedies.raise_limit(cap, 4 if share >= 0.9 else 2),
            onset,
            {cap: share},
            chart.examples(cap),
        )
    return None


def all_fail_groups(chart: RunStats) -> Detection | None:
    curve, what = _tied(chart, "all_fail", ALL_FAIL)
    if not curve:
        return _one_env_fails(chart)
    return Detection(
        "tasks",
        chart.unless_learning("critical" if curve.tail.mean >= HOPELESS else "warning"),
        _tell(chart, curve, what),
        remedies.EASIER_START,
        curve.high_since(ALL_FAIL),
        {"groups": curve.tail.mean},
        chart.examples("failed") or chart.examples("solved"),
    )


def all_pass_groups(chart: RunStats) -> Detection | None:
    curve, what = _tied(chart, "all_pass", ALL_PASS)
    if not curve:
        return None
    start = chart.need("rewards", "success", "reward")[:3].mean
    has_learnt = start < 0.85 or chart.is_learning or not chart.is_training
    return Detection(
        "tasks",
        "info" if has_learnt else "warning",
        _tell(chart, curve, what) + " The model has learnt these tasks." * has_learnt,
        remedies.HARDER_TASKS,
        curve.high_since(ALL_PASS),
        {"groups": curve.tail.mean},
        chart.examples("solved"),
    )


def entropy_collapse(chart: RunStats) -> Detection | None:
    """Entropy falls in every run that learns. It is a fault if it ends the search too soon."""
    identical = chart.curves.get("identical")
    score = chart.need("rewards", "success", "reward")
    if not (identical and _has_groups(chart, identical)):
        return _entropy_has_gone(chart, score)
    if not identical.exceeds(IDENTICAL):
        return _entropy_has_gone(chart, score) if "entropy" in chart.curves else None
    if (chart.level or 0) >= SOLVED:
        return None
    return Detection(
        "configuration",
        chart.unless_learning("critical"),
        f"{chart.lately(identical)}, all episodes were the same, word for word, in {identical.tail.mean:.0%} "
        f"of groups, with the score at {score.tail.mean:.2f}. The model tries nothing else.",
        remedies.EXPLORE,
        identical.high_since(IDENTICAL),
        {"identical": identical.tail.mean},
        chart.examples("failed"),
    )


def _entropy_has_gone(chart: RunStats, score: Curve) -> Detection | None:
    entropy = chart.need("entropy", "entropy")
    chart.need_trend(entropy.shift)
    start = entropy[: max(3, len(entropy) // 20)].mean
    end = entropy.tail.mean
    low = (
        step
        for step, value in zip(entropy.steps, entropy.values, strict=True)
        if value < ENTROPY_LEFT * start
    )
    if end >= ENTROPY_LEFT * start or (onset := next(low, None)) is None:
        return None
    since = score[bisect_left(score.steps, onset) :].shift
    is_stuck = (chart.level or 0) < SOLVED and since is not None and not since.rose
    return Detection(
        "algorithm",
        "warning" if is_stuck else "info",
        f"Entropy fell from {start:.3g} to {end:.3g}, with the score at {score.tail.mean:.2f}"
        + (" and no longer rising." if is_stuck else "."),
        remedies.EXPLORE,
        onset,
        {"entropy_before": start, "entropy_after": end},
        chart.examples("failed"),
    )


def _one_env_fails(chart: RunStats) -> Detection | None:
    for env, series in chart.tally.groups.all_fail_by_env.items():
        if (curve := series.curve()).count >= MIN_TRAINING_GROUPS and curve.mean >= HOPELESS:
            evidence = f"In the environment {env}, every episode failed in {curve.mean:.0%} of groups."
            onset, examples = curve.steps[0], chart.examples("failed")
            return Detection(
                "tasks", "warning", evidence, remedies.EASIER_START, onset, {"groups": curve.mean}, examples
            )
    return None


def _tied(chart: RunStats, kind: Signal, share: float) -> tuple[Curve | None, str]:
    """The curve of such groups if they are too many, and what to say of them."""
    if curve := chart.curves.get(kind):
        if not _has_groups(chart, curve):
            raise MissingData("steps" if chart.is_training else "tasks")
        has_lasted = curve.count >= LASTING_GROUPS and min(curve.mean, curve.tail.mean) >= LASTING_ALL_FAIL
        if curve.exceeds(share) or (kind == "all_fail" and has_lasted):
            return curve, f"every episode {'failed' if kind == 'all_fail' else 'succeeded'}"
        if not chart.is_training:
            return None, ""
    # Groups that merely tie count as passing if the tasks are solved, and else as failing.
    flat, level = chart.need("groups", "flat", "tied_batch"), chart.level
    if flat.exceeds(ALL_FAIL if level is not None and level <= 1 - SOLVED else TIED):
        is_this_kind = ((level or 0) >= SOLVED) == (kind == "all_pass")
        return flat if is_this_kind else None, "the rewards tied"
    if "flat" not in chart.curves:  # a batch can vary while each of its groups ties
        raise MissingData("groups")
    return None, ""


def _has_groups(chart: RunStats, curve: Curve) -> bool:
    return curve.tail.count >= (MIN_TRAINING_GROUPS if chart.is_training else MIN_GROUPS)


def _tell(chart: RunStats, curve: Curve, what: str) -> str:
    evidence = f"{chart.lately(curve)}, {what} in {curve.tail.mean:.0%} of groups."
    if (norms := chart.curves.get("grad_norm")) and (idle := list(norms.tail.values).count(0)):
        evidence += f" {idle} of the last {len(norms.tail)} steps had no gradient."
    return evidence
