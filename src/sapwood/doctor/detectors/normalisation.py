"""The update is not the one that was meant."""

from statistics import median

from sapwood.core.finding import Severity
from sapwood.doctor import remedies
from sapwood.doctor.run_stats import Detection, MissingData, RunStats

LOGPROB_GAP = 0.05
PROB_GAP = 0.01
SPIKE = 20  # times the usual norm
MIN_NORMS = 8
NOT_FINITE = 0.1


def sampler_mismatch(chart: RunStats) -> Detection | None:
    gap = chart.need("logprobs" if chart.is_training else "training", "logprob_gap", "prob_gap")
    limit, what = (LOGPROB_GAP, "log-probs") if "logprob_gap" in chart.curves else (PROB_GAP, "probabilities")
    if gap.tail.mean <= limit:
        return None
    evidence = (
        f"{chart.lately(gap)}, the sampler's and the learner's {what} differ by "
        f"{gap.tail.mean:.3f} on average. Over {limit:g}, the gradient is not that of the policy that played."
    )
    severity: Severity = "critical" if gap.tail.mean > 4 * limit else "warning"
    return Detection(
        "configuration",
        severity,
        evidence,
        remedies.MATCH_SAMPLER,
        gap.high_since(),
        {"gap": gap.tail.mean},
        chart.examples("failed"),
    )


def gradient_blowup(chart: RunStats) -> Detection | None:
    broken = chart.need("gradients" if chart.is_training else "training", "not_finite")
    steps = [step for step, value in zip(broken.steps, broken.values, strict=True) if value]
    # Loss scaling in float16 skips a step now and then, on purpose.
    is_lasting = len(broken) >= 3 and broken[-3:].mean == 1
    if is_lasting or (len(steps) >= 2 and max(broken.mean, broken.tail.mean) >= NOT_FINITE):
        evidence = f"The gradient was not finite in {len(steps)} of {len(broken)} steps."
        return Detection(
            "algorithm",
            "critical",
            evidence,
            remedies.CALM_UPDATES,
            steps[0],
            {"steps": len(steps)},
            chart.examples("outsized"),
        )
    norms = _norms_of_real_updates(chart)
    if len(norms) < MIN_NORMS:
        raise MissingData("updates")
    usual = median(norms.values())
    spikes = [step for step, norm in norms.items() if norm > SPIKE * usual]
    if not spikes:
        return None
    largest = max(norms.values())
    evidence = (
        f"The gradient's norm is usually {usual:.3g}, and was over {SPIKE} times that in {len(spikes)} of "
        f"{len(norms)} updates, up to {largest:.3g}."
    )
    severity: Severity = "warning" if len(spikes) >= max(2, len(norms) / 50) else "info"
    numbers = {"usual_norm": usual, "largest_norm": largest, "spikes": len(spikes)}
    return Detection(
        "algorithm", severity, evidence, remedies.CALM_UPDATES, spikes[0], numbers, chart.examples("outsized")
    )


def _norms_of_real_updates(chart: RunStats) -> dict[int, float]:
    """Where all groups tie, a KL term still leaves a gradient, which is no measure of the others."""
    curve = chart.need("gradients", "grad_norm")
    flat = chart.curves.get("flat") or chart.curves.get("tied_batch")
    tied = (
        {step for step, share in zip(flat.steps, flat.values, strict=True) if share == 1} if flat else set()
    )
    norms = {step: norm for step, norm in zip(curve.steps, curve.values, strict=True) if step not in tied}
    floor = sorted(norms.values())[len(norms) * 3 // 4] / 1000 if norms else 0
    return {step: norm for step, norm in norms.items() if norm > max(0, floor)}
