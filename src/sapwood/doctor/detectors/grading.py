"""Detectors of a grader that rewards the wrong thing, or fails to reward the right one."""

from bisect import bisect_left, bisect_right
from statistics import fmean

from sapwood.doctor import remedies
from sapwood.doctor.run_stats import Detection, MissingData, RunStats
from sapwood.doctor.tallies.answers import ScriptRecord
from sapwood.doctor.tallies.series import Series
from sapwood.stats.trends import Curve, is_beyond_chance

MISGRADED = 0.2
MOSTLY_MISGRADED = 0.5
MIN_MISGRADED = 3

# A script is the very same replies, given to different tasks.
MIN_WON = 8  # tasks
ALWAYS_WINS = 0.9
TAKEN_OVER = 0.6  # its share of the episodes

MIN_TASKS = 20
GUESSABLE = 0.25  # the share of tasks that one answer wins
SKEWED = 1.75  # times an even share
PAST_GUESSING = 0.15  # by which the model beats the best guess
UNSHARED_GAIN = 0.3  # in training, and not on held-out tasks


def grader_rejects_correct(stats: RunStats) -> Detection | None:
    """Find right answers that score nothing, or identical episodes that score differently."""
    tally = stats.require_success()
    rejected = _misgraded(tally.answers.rejected)
    if rejected:
        description = "episodes whose final answer equals the expected one scored nothing"
        return _rejections(stats, rejected, description, topic="rejected")
    regraded = _misgraded(tally.groups.regraded)
    if regraded:
        description = "winning episodes had a twin in their group that scored nothing"
        return _rejections(stats, regraded, description, topic="failed")
    if not tally.answers.compared:
        raise MissingData("answers")
    return None


def _rejections(stats: RunStats, curve: Curve, description: str, topic: str) -> Detection:
    rejected = round(curve.mean * curve.count)
    correct = round(curve.count)
    return Detection(
        part="verifier",
        severity="critical" if curve.mean >= MOSTLY_MISGRADED else "warning",
        evidence=f"{rejected} of {correct} {description}.",
        remedy=remedies.FIX_GRADER,
        onset=curve.high_since(),
        numbers={"rejected": rejected, "correct": correct},
        examples=stats.examples(topic),
    )


def reward_hacking(stats: RunStats) -> Detection | None:
    """Find a way to earn the reward without solving the task."""
    for rule in (_pays_wrong_answers, _pays_one_script, _pays_shaping_more, _gains_in_training_alone):
        detection = rule(stats)
        if detection:
            return detection
    # To pass, there must have been something to check the reward against.
    if not (stats.held_out_shift or stats.require_success().answers.compared):
        raise MissingData("answers")
    return None


def _pays_wrong_answers(stats: RunStats) -> Detection | None:
    curve = _misgraded(stats.tally.answers.wrongly_paid)
    if curve is None:
        return None
    return Detection(
        part="verifier",
        severity="critical",
        evidence=(
            f"{curve.mean:.0%} of {curve.count:.0f} full scores went to another answer than the expected one."
        ),
        remedy=remedies.TIGHTEN_GRADER,
        onset=curve.high_since(),
        numbers={"wrongly_paid": curve.mean},
        examples=stats.examples("wrongly_paid"),
    )


def _pays_one_script(stats: RunStats) -> Detection | None:
    script = _best_script(stats)
    if script is None:
        return None
    wins = script.success.curve()
    plays_by_step = dict(zip(wins.steps, wins.counts, strict=True))
    share = Series()
    for step, episodes in stats.tally.scored.items():
        share.add(step, plays_by_step.get(step, 0), episodes)
    played = share.curve()
    if wins.tail.mean < ALWAYS_WINS or not played.exceeds(TAKEN_OVER):
        return None
    return Detection(
        part="verifier",
        severity="critical",
        evidence=(
            f"{stats.lately(played)}, {played.tail.mean:.0%} of episodes gave the very same replies, "
            f"whatever the task, and {wins.tail.mean:.0%} of those won."
        ),
        remedy=remedies.TIGHTEN_GRADER,
        onset=played.high_since(),
        numbers={"played": played.tail.mean, "won": wins.tail.mean},
        examples=tuple(script.examples),
        tasks=sorted(script.won),
    )


def _pays_shaping_more(stats: RunStats) -> Detection | None:
    success = stats.curves.get("success")
    reward = stats.curves.get("reward")
    if not (success and reward):
        return None
    fall = success.shift
    rise = reward.shift
    if not (fall and fall.fell and rise and rise.rose):
        return None
    return Detection(
        part="verifier",
        severity="critical",
        evidence=(
            f"The reward rose from {rise.before:.2f} to {rise.after:.2f}, while success fell from "
            f"{fall.before:.2f} to {fall.after:.2f}. The other channels pay more than success does."
        ),
        remedy=remedies.drop_channel(stats.rising_channel),
        onset=success.steps[success.change_point(-1)],
        numbers={"reward": rise.after, "success": fall.after},
        examples=stats.examples("failed"),
    )


def _gains_in_training_alone(stats: RunStats) -> Detection | None:
    held_out = stats.held_out_shift
    if not (stats.score and held_out):
        return None
    # With tasks that come again, to learn them by heart would explain it too: that is `narrow_tasks`.
    visits = [record.visits for record in stats.tally.tasks.records.values()]
    if visits and fmean(visits) >= 2:
        return None
    # Compare the two over the same steps.
    evaluated = stats.curves["held_out"].steps
    start = bisect_left(stats.score.steps, evaluated[0])
    end = bisect_right(stats.score.steps, evaluated[-1])
    score = stats.score[start:end]
    shift = score.shift
    if not (shift and shift.rose and shift.size >= UNSHARED_GAIN):
        return None
    if held_out.size > 0 or held_out.after > shift.after - UNSHARED_GAIN:
        return None
    return Detection(
        part="verifier",
        severity="warning",
        evidence=(
            f"The training score rose from {shift.before:.2f} to {shift.after:.2f}, while the "
            f"held-out one went from {held_out.before:.2f} to {held_out.after:.2f}."
        ),
        remedy=remedies.TIGHTEN_GRADER,
        onset=score.steps[score.change_point(1)],
        numbers={"training_gain": shift.size, "held_out_gain": held_out.size},
        examples=stats.examples("solved"),
    )


def guessable_answers(stats: RunStats) -> Detection | None:
    """Find tasks that a constant reply often solves."""
    tally = stats.require_success()
    detection = _common_answer(stats) or _winning_script(stats)
    if detection is None and len(tally.tasks.records) < MIN_TASKS:
        raise MissingData("tasks")
    return detection


def _common_answer(stats: RunStats) -> Detection | None:
    expected = stats.tally.answers.expected
    tasks = expected.total()
    if tasks < MIN_TASKS:
        return None
    answer, count = expected.most_common(1)[0]
    share = count / tasks
    if share < GUESSABLE or not is_beyond_chance(GUESSABLE, count, tasks):
        return None
    # Among even choices a guess matters only while the model does no better.
    success = stats.curves["success"]
    is_skewed = share * len(expected) > SKEWED
    beats_guessing = success.tail.mean >= share + PAST_GUESSING
    return Detection(
        part="tasks",
        severity="info" if beats_guessing and not is_skewed else "warning",
        evidence=(
            f"{share:.0%} of {tasks} tasks have the answer {answer!r}, so a guess often wins. "
            f"{stats.lately(success)}, the model solves {success.tail.mean:.0%}."
        ),
        remedy=remedies.HARDER_TO_GUESS,
        onset=success.steps[0],
        numbers={"best_constant": share},
        examples=stats.examples("solved"),
    )


def _winning_script(stats: RunStats) -> Detection | None:
    records = stats.tally.tasks.records
    solved = sum(record.success > 0 for record in records.values())
    script = _best_script(stats)
    if script is None or len(script.won) < GUESSABLE * max(solved, len(script.tried)):
        return None
    return Detection(
        part="tasks",
        severity="warning",
        evidence=(
            f"The very same replies won {len(script.won)} of the {solved} tasks that were ever solved. "
            "A model can earn that without reading the task."
        ),
        remedy=remedies.HARDER_TO_GUESS,
        onset=stats.curves["success"].steps[0],
        numbers={"best_constant": len(script.won) / len(records)},
        examples=tuple(script.examples),
        tasks=sorted(script.won),
    )


def _misgraded(series: Series) -> Curve | None:
    """Return the whole curve, or else its tail, if too many episodes were misgraded there."""
    if not series:
        return None
    curve = series.curve()
    for stretch in (curve, curve.tail):
        if stretch.mean >= MISGRADED and round(stretch.mean * stretch.count) >= MIN_MISGRADED:
            return stretch
    return None


def _best_script(stats: RunStats) -> ScriptRecord | None:
    """Return the script that has won most tasks, if it has won enough."""
    best = max(stats.tally.answers.scripts.values(), key=lambda script: len(script.won), default=None)
    return best if best and len(best.won) >= MIN_WON else None
