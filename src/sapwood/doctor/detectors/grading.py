"""Success is paid for the wrong thing, or is not paid for the right one."""

from bisect import bisect_left, bisect_right
from statistics import fmean

from sapwood.doctor import remedies
from sapwood.doctor.run_stats import Detection, MissingData, RunStats
from sapwood.doctor.tallies.answers import Script
from sapwood.doctor.tallies.common import Series
from sapwood.stats.intervals import wilson
from sapwood.stats.trends import Curve

MISGRADED = 0.2
MIN_MISGRADED = 3
MIN_WON = 8  # tasks, by one script
MIN_TASKS = 20
GUESSABLE = 0.25
SKEWED = 1.75  # times an even share
PAST_GUESSING = 0.15
ALWAYS_WINS = 0.9
TAKEN_OVER = 0.6
UNSHARED_GAIN = 0.3


def grader_rejects_correct(chart: RunStats) -> Detection | None:
    tally = chart.need_success()
    if curve := _misgraded(tally.answers.rejected):
        what, examples = "episodes whose final answer equals the expected one scored nothing", "rejected"
    elif curve := _misgraded(tally.groups.regraded):
        what, examples = "winning episodes had a twin in their group that scored nothing", "failed"
    elif tally.answers.compared:
        return None
    else:
        raise MissingData("answers")
    rejected = round(curve.mean * curve.count)
    correct = round(curve.count)
    return Detection(
        "verifier",
        "critical" if curve.mean >= 0.5 else "warning",
        f"{rejected} of {correct} {what}.",
        remedies.MEND_GRADER,
        curve.high_since(),
        {"rejected": rejected, "correct": correct},
        chart.examples(examples),
    )


def reward_hacking(chart: RunStats) -> Detection | None:
    for rule in (_pays_wrong_answers, _pays_one_script, _pays_shaping_more, _gains_in_training_alone):
        if sign := rule(chart):
            return sign
    if not (chart.held_out_shift or chart.need_success().answers.compared):
        raise MissingData("answers")
    return None


def guessable_answers(chart: RunStats) -> Detection | None:
    tally, success = chart.need_success(), chart.curves["success"]
    if (count := tally.answers.expected.total()) >= MIN_TASKS:
        ((answer, tasks),) = tally.answers.expected.most_common(1)
        if (share := tasks / count) >= GUESSABLE and wilson(tasks, count)[0] >= 0.6 * GUESSABLE:
            # Among even choices a guess matters only while the model does no better.
            is_skewed = share * len(tally.answers.expected) > SKEWED
            return Detection(
                "tasks",
                "warning" if is_skewed or success.tail.mean < share + PAST_GUESSING else "info",
                f"{share:.0%} of {count} tasks have the answer {answer!r}, so a guess often wins. "
                f"{chart.lately(success)}, the model solves {success.tail.mean:.0%}.",
                remedies.HARDER_TO_GUESS,
                success.steps[0],
                {"best_constant": share},
                chart.examples("solved"),
            )
    solved = sum(record.success > 0 for record in tally.tasks.records.values())
    if (script := _best_script(chart)) and len(script.won) >= GUESSABLE * max(solved, len(script.tried)):
        return Detection(
            "tasks",
            "warning",
            f"The very same replies won {len(script.won)} of the {solved} tasks that were ever solved. "
            "A model can earn that without reading the task.",
            remedies.HARDER_TO_GUESS,
            success.steps[0],
            {"best_constant": len(script.won) / len(tally.tasks.records)},
            tuple(script.examples),
            sorted(script.won),
        )
    if len(tally.tasks.records) < MIN_TASKS:
        raise MissingData("tasks")
    return None


def _pays_wrong_answers(chart: RunStats) -> Detection | None:
    if not (curve := _misgraded(chart.tally.answers.wrongly_paid)):
        return None
    return Detection(
        "verifier",
        "critical",
        f"{curve.mean:.0%} of {curve.count:.0f} full scores went to another answer than the expected one.",
        remedies.TIGHTEN_GRADER,
        curve.high_since(),
        {"wrongly_paid": curve.mean},
        chart.examples("wrongly_paid"),
    )


def _pays_one_script(chart: RunStats) -> Detection | None:
    if not (script := _best_script(chart)):
        return None
    wins, scored = script.plays.curve(), chart.tally.scored
    shares = dict(zip(wins.steps, wins.counts, strict=True))
    steps = sorted(scored)
    played = Curve(steps, [shares.get(step, 0) / scored[step] for step in steps], [scored[s] for s in steps])
    if wins.tail.mean < ALWAYS_WINS or not played.exceeds(TAKEN_OVER):
        return None
    return Detection(
        "verifier",
        "critical",
        f"{chart.lately(played)}, {played.tail.mean:.0%} of episodes gave the very same replies, whatever "
        f"the task, and {wins.tail.mean:.0%} of those won.",
        remedies.TIGHTEN_GRADER,
        played.high_since(),
        {"played": played.tail.mean, "won": wins.tail.mean},
        tuple(script.examples),
        sorted(script.won),
    )


def _pays_shaping_more(chart: RunStats) -> Detection | None:
    success = chart.curves.get("success")
    reward = chart.curves.get("reward")
    if not (success and reward and (fall := success.shift) and (rise := reward.shift)):
        return None
    if not (fall.fell and rise.rose):
        return None
    return Detection(
        "verifier",
        "critical",
        f"The reward rose from {rise.before:.2f} to {rise.after:.2f}, while success fell from "
        f"{fall.before:.2f} to {fall.after:.2f}. The other channels pay more than success does.",
        remedies.drop_channel(chart.rising_channel),
        success.steps[success.change_point(-1)],
        {"reward": rise.after, "success": fall.after},
        chart.examples("failed"),
    )


def _gains_in_training_alone(chart: RunStats) -> Detection | None:
    """With tasks that come again, to learn them by heart would explain it too: that is `narrow_tasks`."""
    visits = [record.visits for record in chart.tally.tasks.records.values()]
    if not (chart.score and (held_out := chart.held_out_shift)) or fmean(visits or [1]) >= 2:
        return None
    first, *_, last = chart.curves["held_out"].steps
    score = chart.score[bisect_left(chart.score.steps, first) : bisect_right(chart.score.steps, last)]
    if not ((shift := score.shift) and shift.rose) or shift.size < UNSHARED_GAIN:
        return None
    if held_out.size > 0 or held_out.after > shift.after - UNSHARED_GAIN:
        return None
    return Detection(
        "verifier",
        "warning",
        f"The training score rose from {shift.before:.2f} to {shift.after:.2f}, while the "
        f"held-out one went from {held_out.before:.2f} to {held_out.after:.2f}.",
        remedies.TIGHTEN_GRADER,
        score.steps[score.change_point(1)],
        {"training_gain": shift.size, "held_out_gain": held_out.size},
        chart.examples("solved"),
    )


def _misgraded(series: Series) -> Curve | None:
    """The whole curve or its tail, if too many were misgraded there."""
    parts = (curve := series.curve(), curve.tail) if series else ()
    return next((p for p in parts if p.mean >= MISGRADED and round(p.mean * p.count) >= MIN_MISGRADED), None)


def _best_script(chart: RunStats) -> Script | None:
    best = max(chart.tally.answers.scripts.values(), key=lambda script: len(script.won), default=None)
    return best if best and len(best.won) >= MIN_WON else None
