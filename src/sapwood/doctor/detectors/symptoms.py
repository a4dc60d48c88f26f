"""Detectors of what went wrong in the curves, for when the log cannot show why."""

from statistics import median

from sapwood.core.finding import Severity
from sapwood.doctor import remedies
from sapwood.doctor.detectors.no_signal import TRUNCATED
from sapwood.doctor.run_stats import Detection, MissingData, RunStats
from sapwood.stats.trends import CLEAR, Curve, Shift

LENGTH_RATIO = 2
MIN_FALL = 0.1
PLATEAU_POINTS = 50
STALLED = 0.1  # of what is left to gain


def reward_collapse(stats: RunStats) -> Detection | None:
    """Find a score that has fallen by half."""
    score = stats.require_score()
    stats.require_shift(score)
    fall = collapse_of(stats, score)
    if fall is None:
        return None
    return Detection(
        part="algorithm",
        severity="critical",
        evidence=f"{_score_name(stats)} fell from {fall.before:.2f} to {fall.after:.2f}.",
        remedy=remedies.SMALLER_STEPS,
        onset=score.steps[score.change_point(-1)],
        numbers={"before": fall.before, "after": fall.after},
        examples=stats.examples("failed"),
    )


def collapse_of(stats: RunStats, score: Curve) -> Shift | None:
    """Return the score's fall, if it has fallen by half."""
    least = 0 if "success" in stats.curves else MIN_FALL  # a reward may hover about 0
    fall = score.fall
    if fall and fall.fell and -fall.size >= max(least, abs(fall.before) / 2):
        return fall
    # A fall in the first steps shows only against the evaluation before them.
    held_out = stats.held_out_shift
    if held_out and -held_out.size >= MIN_FALL:
        is_halved = max(held_out.after, score.tail.mean) <= held_out.before / 2
        if is_halved and score.tail.mean < score.head.mean:
            return held_out
    return None


def plateau(stats: RunStats) -> Detection | None:
    """Find a score that has stopped rising.

    To show no gain is not enough: the curve must be long and quiet enough to rule one out.
    """
    score = stats.require_score()
    stats.require_shift(score)
    held_out = stats.held_out_shift
    if stats.is_solved or (held_out and held_out.size >= STALLED):
        return None
    room = max(1.0, *score.values) - score.tail.mean
    # A run that learnt and then levelled off has done what most runs do.
    stretches: dict[Severity, Curve] = {"warning": score, "info": score[len(score) // 2 :]}
    for severity, stretch in stretches.items():
        is_long_enough = len(stretch) >= PLATEAU_POINTS or not stretch.noise
        shift = stretch.shift
        if is_long_enough and shift and _is_stalled(shift, room):
            return Detection(
                part="tasks",
                severity=severity,
                evidence=(
                    f"{_score_name(stats)} has gone from {shift.before:.2f} to {shift.after:.2f} in steps "
                    f"{stretch.steps[0]} to {stretch.steps[-1]}."
                ),
                remedy=remedies.LOOK_IN_ORDER,
                onset=stretch.steps[0],
                numbers={"before": shift.before, "after": shift.after},
                examples=stats.examples("failed"),
            )
    if len(score) < PLATEAU_POINTS and not stats.is_learning:
        raise MissingData("steps")
    return None


def _is_stalled(shift: Shift, room: float) -> bool:
    largest_likely_gain = shift.size + CLEAR / 2 * shift.error
    return not shift.fell and largest_likely_gain <= STALLED * room


def length_drift(stats: RunStats) -> Detection | None:
    """Find replies that have doubled or halved in length."""
    length = stats.require("lengths", "tokens", "characters")
    unit = "tokens" if "tokens" in stats.curves else "characters"
    shift = stats.require_shift(length)
    if not (shift.rose or shift.fell):
        return None
    start = length.change_point(1 if shift.rose else -1)
    before = median(length.values[:start])
    after = length.tail.mean
    if max(before, after) < LENGTH_RATIO * min(before, after):
        return None
    # Longer thought, or a shorter way, may be the very thing that is learnt. To run into the cap is not.
    truncated = stats.curves.get("token_cap")
    hits_cap = shift.rose and truncated is not None and truncated.exceeds(TRUNCATED["token_cap"])
    onset = length.steps[start]
    return Detection(
        part="algorithm",
        severity="warning" if hits_cap else stats.unless_learning("warning"),
        evidence=f"An episode's replies went from {before:.0f} {unit} to {after:.0f}, from step {onset} on.",
        remedy=remedies.CURB_LENGTH if shift.rose else remedies.READ_SHORT_REPLIES,
        onset=onset,
        numbers={"before": before, "after": after},
        examples=stats.examples("token_cap") or stats.examples("failed"),
    )


def _score_name(stats: RunStats) -> str:
    return "Success" if "success" in stats.curves else "The reward"
