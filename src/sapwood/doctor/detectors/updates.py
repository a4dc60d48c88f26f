"""Detectors of updates that are not the ones that were meant."""

from statistics import median

from sapwood.doctor import remedies
from sapwood.doctor.run_stats import Detection, MissingData, RunStats
from sapwood.stats.trends import Curve

LOGPROB_GAP = 0.05
PROB_GAP = 0.01
CRITICAL_GAP = 4  # times either of those
SPIKE = 20  # times the usual norm
MIN_NORMS = 8
UPDATES_TO_A_SPIKE = 50  # with fewer spikes than one in so many, it is no warning
NEGLIGIBLE_NORM = 1000  # times below the upper quartile
NOT_FINITE = 0.1  # a share of steps
LASTING_STEPS = 3


def sampler_mismatch(stats: RunStats) -> Detection | None:
    """Find a learner whose log-probs are not those of the sampler, which makes its update off-policy."""
    gap = stats.require("logprobs" if stats.is_training else "training", "logprob_gap", "prob_gap")
    if "logprob_gap" in stats.curves:
        limit = LOGPROB_GAP
        quantity = "log-probs"
    else:
        limit = PROB_GAP
        quantity = "probabilities"
    size = gap.tail.mean
    if size <= limit:
        return None
    return Detection(
        part="configuration",
        severity="critical" if size > CRITICAL_GAP * limit else "warning",
        evidence=(
            f"{stats.lately(gap)}, the sampler's and the learner's {quantity} differ by "
            f"{size:.3f} on average. Over {limit:g}, the gradient is not that of the policy that played."
        ),
        remedy=remedies.MATCH_SAMPLER,
        onset=gap.high_since(),
        numbers={"gap": size},
        examples=stats.examples("failed"),
    )


def gradient_blowup(stats: RunStats) -> Detection | None:
    """Find gradients that are not finite, or whose norm spikes."""
    not_finite = stats.require("gradients" if stats.is_training else "training", "not_finite")
    return _not_finite(stats, not_finite) or _spikes(stats)


def _not_finite(stats: RunStats, curve: Curve) -> Detection | None:
    steps = [step for step, value in curve.by_step().items() if value]
    # Loss scaling in float16 skips a step now and then, on purpose.
    is_lasting = len(curve) >= LASTING_STEPS and curve[-LASTING_STEPS:].mean == 1
    is_frequent = len(steps) >= 2 and max(curve.mean, curve.tail.mean) >= NOT_FINITE
    if not (is_lasting or is_frequent):
        return None
    return Detection(
        part="algorithm",
        severity="critical",
        evidence=f"The gradient was not finite in {len(steps)} of {len(curve)} steps.",
        remedy=remedies.BOUND_UPDATES,
        onset=steps[0],
        numbers={"steps": len(steps)},
        examples=stats.examples("outsized"),
    )


def _spikes(stats: RunStats) -> Detection | None:
    norms = _norms_of_real_updates(stats)
    if len(norms) < MIN_NORMS:
        raise MissingData("updates")
    usual = median(norms.values())
    spikes = [step for step, norm in norms.items() if norm > SPIKE * usual]
    if not spikes:
        return None
    largest = max(norms.values())
    is_frequent = len(spikes) >= max(2, len(norms) / UPDATES_TO_A_SPIKE)
    return Detection(
        part="algorithm",
        severity="warning" if is_frequent else "info",
        evidence=(
            f"The gradient's norm is usually {usual:.3g}, and was over {SPIKE} times that in {len(spikes)} "
            f"of {len(norms)} updates, up to {largest:.3g}."
        ),
        remedy=remedies.BOUND_UPDATES,
        onset=spikes[0],
        numbers={"usual_norm": usual, "largest_norm": largest, "spikes": len(spikes)},
        examples=stats.examples("outsized"),
    )


def _norms_of_real_updates(stats: RunStats) -> dict[int, float]:
    """Return the gradient norms by step, without the steps that had no advantages.

    Where all groups tie, a KL term still leaves a small gradient, beside which any other looks like a spike.
    """
    norms = stats.require("gradients", "grad_norm").by_step()
    flat = stats.curves.get("flat") or stats.curves.get("tied_batch")
    if flat:
        tied_steps = {step for step, share in flat.by_step().items() if share == 1}
        if "ignores_rewards" in stats.curves:
            tied_steps -= set(stats.curves["ignores_rewards"].steps)
        norms = {step: norm for step, norm in norms.items() if step not in tied_steps}
    if not norms:
        return {}
    # A log may not say which steps tied, so those with next to no gradient go too.
    upper_quartile = sorted(norms.values())[len(norms) * 3 // 4]
    floor = max(0, upper_quartile / NEGLIGIBLE_NORM)
    return {step: norm for step, norm in norms.items() if norm > floor}
