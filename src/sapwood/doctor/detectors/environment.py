"""Detectors of an environment or a harness that works, but cannot teach what it should."""

import itertools
from statistics import fmean

from sapwood.doctor import remedies
from sapwood.doctor.run_stats import Detection, MissingData, RunStats
from sapwood.stats.intervals import paired
from sapwood.stats.trends import Curve

MIN_DIFFERENT_CALLS = 8
MIN_COMPARED = 20  # episodes with tools, and without
SOLVED_WITHOUT_TOOLS = 0.5
MANY_VISITS = 4
FEW_TASKS = 12
OVERFIT = 0.3  # the training score less the held-out one
HARNESS_SPREAD = 0.1
HARNESS_LEVEL = 0.05  # the chance of a false alarm, over all pairs of harnesses
MIN_SHARED_TASKS = 8


def shallow_env(stats: RunStats) -> Detection | None:
    """Find tools that reveal nothing, or that the tasks do not need."""
    stats.require_episodes()
    stats.require("moves", "invalid")
    return _constant_results(stats) or _needless_tools(stats)


def _constant_results(stats: RunStats) -> Detection | None:
    tools = stats.tally.tools.records
    # One tool may only ever say "done", if another shows what it did.
    if any(len(tool.results) != 1 for tool in tools.values()):
        return None
    for name, tool in tools.items():
        if not tool.errors and len(tool.calls) >= MIN_DIFFERENT_CALLS:
            return Detection(
                part="state",
                severity=stats.unless_learning("warning"),
                evidence=(
                    f"{name or 'The environment'} gave one and the same result "
                    f"to {len(tool.calls)} or more different calls, and no tool varies."
                ),
                remedy=remedies.DEEPEN,
                onset=tool.first_step,
                numbers={"calls": len(tool.calls)},
                examples=stats.examples(f"call of {name}"),
            )
    return None


def _needless_tools(stats: RunStats) -> Detection | None:
    groups = stats.tally.groups
    if not groups.without_tools:
        return None
    without_tools = groups.without_tools.curve()
    with_tools = groups.with_tools.curve()
    if min(without_tools.count, with_tools.count) < MIN_COMPARED:
        return None
    if without_tools.mean < max(SOLVED_WITHOUT_TOOLS, with_tools.mean):
        return None
    return Detection(
        part="tasks",
        severity="warning",
        evidence=(
            f"On the same tasks, episodes that used no tool succeeded {without_tools.mean:.0%} of the time, "
            f"and those that did {with_tools.mean:.0%}. The tasks do not need the environment."
        ),
        remedy=remedies.DEEPEN,
        onset=without_tools.steps[0],
        numbers={"without_tools": without_tools.mean, "with_tools": with_tools.mean},
        examples=stats.examples("solved"),
    )


def narrow_tasks(stats: RunStats) -> Detection | None:
    """Find a set of tasks that is so small that the model can learn it by heart."""
    if not stats.is_training:
        raise MissingData("training")
    records = stats.require_episodes().tasks.records
    score = stats.require_score()
    if len(records) == 1:
        raise MissingData("ids")
    visits = fmean(record.visits for record in records.values())
    if visits < MANY_VISITS:
        return None
    evidence = f"There are {len(records)} tasks, and each has come in {visits:.0f} steps."
    numbers = {"tasks": len(records), "visits": visits}
    held_out = _late_held_out_score(stats, score)
    generalises = False
    if held_out is None:
        if len(records) > FEW_TASKS:
            raise MissingData("held_out")
    elif score.tail.mean - held_out >= OVERFIT:
        evidence += f" The model solves {score.tail.mean:.0%} of them, and {held_out:.0%} of held-out ones."
        numbers["gap"] = score.tail.mean - held_out
    elif len(records) > FEW_TASKS:
        return None
    else:
        generalises = True
    return Detection(
        part="tasks",
        severity=stats.unless_learning("warning") if generalises else "warning",
        evidence=evidence,
        remedy=remedies.MORE_TASKS,
        onset=score.steps[0],
        numbers=numbers,
        examples=stats.examples("solved"),
    )


def _late_held_out_score(stats: RunStats, score: Curve) -> float | None:
    """Return the last held-out score, if it can be compared with the tail of the training score."""
    held_out = stats.curves.get("held_out")
    if held_out is None or held_out.steps[-1] < score.tail.steps[0] or stats.solved_share is None:
        return None
    return held_out.values[-1]


def harness_sensitivity(stats: RunStats) -> Detection | None:
    """Find two harnesses in which the same model does differently on the same tasks."""
    rates = {
        harness: {task: total / count for task, (total, count) in sums.items()}
        for harness, sums in stats.require_episodes().tasks.by_harness.items()
    }
    differences = {}  # task by task, for each pair of harnesses in both orders
    for first, second in itertools.permutations(rates, 2):
        shared = rates[first].keys() & rates[second].keys()
        if len(shared) >= MIN_SHARED_TASKS:
            differences[first, second] = [rates[first][task] - rates[second][task] for task in shared]
    if not differences:
        raise MissingData("harnesses")
    best, worst = max(differences, key=lambda pair: fmean(differences[pair]))
    widest = differences[best, worst]
    spread = fmean(widest)
    # The widest gap was picked from all pairs, so its level is divided among them.
    low, high = paired(widest, level=HARNESS_LEVEL / (len(differences) // 2))
    if low <= 0 or spread < HARNESS_SPREAD:
        return None
    return Detection(
        part="harness",
        severity="warning",
        evidence=(
            f"On the same {len(widest)} tasks, the harness {best} solves {100 * spread:.0f} points "
            f"more than {worst} ({100 * low:.0f} to {100 * high:.0f})."
        ),
        remedy=remedies.CHOOSE_HARNESS,
        onset=min(stats.tally.scored),
        numbers={"spread": spread},
        examples=stats.examples("failed"),
    )
