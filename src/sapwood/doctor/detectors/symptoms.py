"""What went wrong, for when the log cannot show why."""

from statistics import median

from sapwood.core.finding import Severity
from sapwood.doctor import remedies
from sapwood.doctor.detectors.starvation import CUT
from sapwood.doctor.run_stats import SOLVED, Detection, MissingData, RunStats
from sapwood.stats.trends import CLEAR, Curve, Shift

LENGTH_RATIO = 2
MIN_FALL = 0.1
PLATEAU_POINTS = 50
STALLED = 0.1  # of what is left to gain


def collapse_of(chart: RunStats, score: Curve) -> Shift | None:
    """A fall by half. One that comes in the first steps shows only against the evaluation before them."""
    least = 0 if "success" in chart.curves else MIN_FALL  # a reward may hover about 0
    if (fall := score.fall) and fall.fell and -fall.size >= max(least, abs(fall.before) / 2):
        return fall
    if (held_out := chart.held_out_shift) and -held_out.size >= MIN_FALL:
        is_halved = max(held_out.after, score.tail.mean) <= held_out.before / 2
        return held_out if is_halved and score.tail.mean < score.head.mean else None
    return None


def reward_collapse(chart: RunStats) -> Detection | None:
    score = chart.need("rewards", "success", "reward")
    chart.need_trend(score.shift)
    if not (fall := collapse_of(chart, score)):
        return None
    evidence = f"{_name(chart)} fell from {fall.before:.2f} to {fall.after:.2f}."
    return Detection(
        "algorithm",
        "critical",
        evidence,
        remedies.SMALLER_STEPS,
        score.steps[score.change_point(-1)],
        {"before": fall.before, "after": fall.after},
        chart.examples("failed"),
    )


def plateau(chart: RunStats) -> Detection | None:
    """To show no gain is not enough: the curve must be long and quiet enough to rule one out."""
    score = chart.need("rewards", "success", "reward")
    chart.need_trend(score.shift)
    if (chart.level or 0) >= SOLVED or (chart.held_out_shift and chart.held_out_shift.size >= STALLED):
        return None
    room = max(1.0, *score.values) - score.tail.mean
    # A run that learnt and then levelled off has done what most runs do.
    stretches: dict[Severity, Curve] = {"warning": score, "info": score[len(score) // 2 :]}
    for severity, stretch in stretches.items():
        is_enough = len(stretch) >= PLATEAU_POINTS or not stretch.noise
        if is_enough and (shift := stretch.shift) and _is_stalled(shift, room):
            return Detection(
                "tasks",
                severity,
                f"{_name(chart)} has gone from {shift.before:.2f} to {shift.after:.2f} in steps "
                f"{stretch.steps[0]} to {stretch.steps[-1]}.",
                remedies.LOOK_IN_ORDER,
                stretch.steps[0],
                {"before": shift.before, "after": shift.after},
                chart.examples("failed"),
            )
    if len(score) < PLATEAU_POINTS and not chart.is_learning:
        raise MissingData("steps")
    return None


def length_drift(chart: RunStats) -> Detection | None:
    length = chart.need("lengths", "tokens", "characters")
    unit = "tokens" if "tokens" in chart.curves else "characters"
    shift = chart.need_trend(length.shift)
    direction = 1 if shift.size > 0 else -1
    bend = length.change_point(direction)
    before, after = median(length.values[:bend]), length.tail.mean
    if not (shift.rose or shift.fell) or max(before, after) < LENGTH_RATIO * min(before, after):
        return None
    # Longer thought, or a shorter way, may be the very thing that is learnt.
    is_cut = (
        direction > 0 and "token_cap" in chart.curves and chart.curves["token_cap"].exceeds(CUT["token_cap"])
    )
    evidence = (
        f"An episode's replies went from {before:.0f} {unit} to {after:.0f}, "
        f"from step {length.steps[bend]} on."
    )
    return Detection(
        "algorithm",
        "warning" if is_cut else chart.unless_learning("warning"),
        evidence,
        remedies.CURB_LENGTH if direction > 0 else remedies.READ_SHORT_REPLIES,
        length.steps[bend],
        {"before": before, "after": after},
        chart.examples("token_cap") or chart.examples("failed"),
    )


def _is_stalled(shift: Shift, room: float) -> bool:
    return not shift.fell and shift.size + CLEAR / 2 * shift.error <= STALLED * room


def _name(chart: RunStats) -> str:
    return "Success" if "success" in chart.curves else "The reward"
