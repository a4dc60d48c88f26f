"""The tasks, the tools or the harness are at fault."""

import itertools
from statistics import fmean

from sapwood.core.finding import Severity
from sapwood.doctor import remedies
from sapwood.doctor.run_stats import Detection, MissingData, RunStats
from sapwood.doctor.tallies.common import EXAMPLES
from sapwood.doctor.tallies.tasks import TaskRecord
from sapwood.stats.intervals import paired

UNSCORED = 0.1
NEVER_SOLVED = 0.15
MIN_TRIES = 16
MIN_VISITS = 3
FAILING = 0.8
FLAKY = 0.1
CRASHING = 0.1
MIN_CALLS = 8  # different ones
MIN_COMPARED = 20
FEW_TASKS = 12
OVERFIT = 0.3
HARNESS_SPREAD = 0.1
MIN_SHARED_TASKS = 8


def broken_tasks(chart: RunStats) -> Detection | None:
    tally = chart.need_episodes(scored=False)
    records, errors = tally.tasks.records, tally.tasks.errors
    if not (tally.scored or errors):
        raise MissingData("rewards")
    lost = [task for task, record in records.items() if not record.scored]
    if _is_losing_episodes(chart) and _verifier_raises(chart):
        (_, error), _ = errors.most_common(1)[0]
        share = chart.curves["unscored"].mean
        return Detection(
            "verifier",
            "critical" if share >= 0.5 else "warning",
            f"The verifier raised on {share:.0%} of episodes, which count as failed, "
            f"among them all those of {len(lost)} of {len(records)} tasks. The commonest error: {error}",
            remedies.MEND_VERIFIER,
            chart.curves["unscored"].high_since(),
            {"unscored": share, "tasks": len(lost)},
            chart.examples("unscored"),
            lost,
        )
    if _is_losing_episodes(chart) and not _is_an_outage(chart):
        (part, error), _ = (errors.most_common(1) or [(("verifier", "no reward was logged"), 0)])[0]
        share = chart.curves["unscored"].mean
        evidence = (
            f"{share:.0%} of episodes have no score, "
            f"among them all those of {len(lost)} of {len(records)} tasks. "
            f"The commonest error, in the {part}: {error}"
        )
        return Detection(
            "verifier" if part == "verifier" else "tasks",
            "critical" if share >= 0.5 else "warning",
            evidence,
            remedies.MEND_TASKS,
            chart.curves["unscored"].high_since(),
            {"unscored": share, "tasks": len(lost)},
            chart.examples("unscored"),
            lost,
        )
    return _never_solved(chart.need_success().tasks.records)


def broken_tool(chart: RunStats) -> Detection | None:
    tally = chart.need_episodes(scored=False)
    if _is_losing_episodes(chart) and _is_an_outage(chart):
        (part, error), _ = tally.tasks.errors.most_common(1)[0]
        curve = chart.curves["unscored"]
        evidence = (
            f"{chart.lately(curve)}, {curve.tail.mean:.0%} of episodes had no score, whatever their task. "
            f"The commonest error, in the {part}: {error}"
        )
        return Detection(
            part,
            "critical" if curve.tail.mean >= 0.5 else "warning",
            evidence,
            remedies.MEND_OUTAGE,
            curve.high_since(),
            {"unscored": curve.tail.mean},
            chart.examples("unscored"),
        )
    chart.need("moves", "invalid")
    if sign := _has_a_bug(chart):
        return sign
    for name, tool in tally.tools.records.items():
        failing = tool.failing.curve()
        flaky = tool.flaky.curve() if tool.flaky else None
        if not tool.errors or failing.tail.count < MIN_COMPARED:
            continue
        ((error, times),) = tool.errors.most_common(1)
        evidence = (
            f"{chart.lately(failing)}, {failing.tail.mean:.0%} of the calls of {name or 'a tool'} failed"
        )
        if flaky and flaky.exceeds(FLAKY):
            evidence += ". The same call, after the same history, works in one episode and fails in the next"
            onset = flaky.high_since()
        elif (
            tool.raising.curve().exceeds(FAILING)
            and len(tool.calls) >= MIN_CALLS
            and 2 * times >= tool.errors.total()
        ):
            evidence += ", whatever their arguments"
            onset = failing.high_since(FAILING)
        else:
            continue
        return Detection(
            "state",
            "critical" if failing.tail.mean >= FAILING else "warning",
            f"{evidence}: {error}",
            remedies.MEND_TOOL,
            onset,
            {"failing": failing.tail.mean},
            chart.examples(f"failure of {name}"),
        )
    return None


def shallow_env(chart: RunStats) -> Detection | None:
    tally = chart.need_episodes()
    chart.need("moves", "invalid")
    tools = {name: tool for name, tool in tally.tools.records.items() if not tool.errors}
    deaf = [name for name, tool in tools.items() if len(tool.results) == 1 and len(tool.calls) >= MIN_CALLS]
    # One tool may only ever say "done", if another shows what it did.
    if deaf and all(len(tool.results) == 1 for tool in tally.tools.records.values()):
        tool = tools[deaf[0]]
        evidence = (
            f"{deaf[0] or 'The environment'} gave one and the same result "
            f"to {len(tool.calls)} or more different calls, and no tool varies."
        )
        return Detection(
            "state",
            chart.unless_learning("warning"),
            evidence,
            remedies.DEEPEN,
            tool.first_step,
            {"calls": len(tool.calls)},
            chart.examples(f"call of {deaf[0]}"),
        )
    if not tally.groups.without_tools:
        return None
    unaided = tally.groups.without_tools.curve()
    aided = tally.groups.with_tools.curve()
    if min(unaided.count, aided.count) < MIN_COMPARED or unaided.mean < max(0.5, aided.mean):
        return None
    evidence = (
        f"On the same tasks, episodes that used no tool succeeded {unaided.mean:.0%} of the time, "
        f"and those that did {aided.mean:.0%}. The tasks do not need the environment."
    )
    numbers = {"without_tools": unaided.mean, "with_tools": aided.mean}
    return Detection(
        "tasks", "warning", evidence, remedies.DEEPEN, unaided.steps[0], numbers, chart.examples("solved")
    )


def narrow_tasks(chart: RunStats) -> Detection | None:
    if not chart.is_training:
        raise MissingData("training")
    records = chart.need_episodes().tasks.records
    success = chart.need("rewards", "success", "reward")
    if len(records) == 1:
        raise MissingData("ids")
    if (visits := fmean(record.visits for record in records.values())) < MIN_VISITS + 1:
        return None
    evidence = f"There are {len(records)} tasks, and each has come in {visits:.0f} steps."
    numbers = {"tasks": len(records), "visits": visits}
    held_out = chart.curves.get("held_out")
    gap = (
        success.tail.mean - held_out.values[-1]
        if held_out and held_out.steps[-1] >= success.tail.steps[0] and chart.level is not None
        else None
    )
    if held_out and gap is not None and gap >= OVERFIT:
        evidence += (
            f" The model solves {success.tail.mean:.0%} of them, "
            f"and {held_out.values[-1]:.0%} of held-out ones."
        )
        numbers["gap"] = gap
    elif len(records) > FEW_TASKS:
        if gap is None:
            raise MissingData("held_out")
        return None
    severity: Severity = "info" if gap is not None and gap < OVERFIT and chart.is_learning else "warning"
    return Detection(
        "tasks", severity, evidence, remedies.MORE_TASKS, success.steps[0], numbers, chart.examples("solved")
    )


def harness_sensitivity(chart: RunStats) -> Detection | None:
    rates = {
        harness: {task: total / count for task, (total, count) in sums.items()}
        for harness, sums in chart.need_episodes().tasks.by_harness.items()
    }
    gaps = {
        (first, second): [rates[first][task] - rates[second][task] for task in shared]
        for first, second in itertools.permutations(rates, 2)
        if len(shared := rates[first].keys() & rates[second].keys()) >= MIN_SHARED_TASKS
    }
    if not gaps:
        raise MissingData("harnesses")
    (best, worst), widest = max(gaps.items(), key=lambda pair: fmean(pair[1]))
    low, high = paired(widest, level=0.05 / (len(gaps) // 2))
    if low <= 0 or (spread := fmean(widest)) < HARNESS_SPREAD:
        return None
    evidence = (
        f"On the same {len(widest)} tasks, the harness {best} solves {100 * spread:.0f} points "
        f"more than {worst} ({100 * low:.0f} to {100 * high:.0f})."
    )
    onset = min(chart.tally.scored)
    return Detection(
        "harness",
        "warning",
        evidence,
        remedies.CHOOSE_HARNESS,
        onset,
        {"spread": spread},
        chart.examples("failed"),
    )


def _has_a_bug(chart: RunStats) -> Detection | None:
    """The tool's own error needs no statistics to show, however few calls meet it."""
    records = chart.tally.tools.records
    name = max(records, key=lambda name: records[name].bugs.total(), default=None)
    if name is None or not records[name].bugs:
        return None
    crashing = records[name].crashing.curve()
    if not crashing.tail.mean:  # it has been mended
        return None
    ((error, _),) = records[name].bugs.most_common(1)
    evidence = (
        f"{chart.lately(crashing)}, {crashing.tail.mean:.0%} of the calls of {name or 'a tool'} "
        f"met an error in the tool's own code: {error}"
    )
    return Detection(
        "state",
        "critical" if crashing.exceeds(CRASHING) else "warning",
        evidence,
        remedies.MEND_TOOL,
        next(step for step, share in zip(crashing.steps, crashing.values, strict=True) if share),
        {"failing": crashing.tail.mean},
        chart.examples(f"bug of {name}"),
    )


def _is_losing_episodes(chart: RunStats) -> bool:
    unscored = chart.curves["unscored"]
    has_scores = bool(chart.tally.scored or chart.tally.tasks.errors)
    return has_scores and (
        unscored.exceeds(UNSCORED) or (unscored.mean >= UNSCORED and unscored.count >= 100)
    )


def _verifier_raises(chart: RunStats) -> bool:
    tasks = chart.tally.tasks
    return 2 * tasks.raised > tasks.errors.total()


def _is_an_outage(chart: RunStats) -> bool:
    """Whether the lost episodes are spread over the tasks or come all at once, and so are no task's own."""
    if _verifier_raises(chart):
        return False
    records = chart.tally.tasks.records.values()
    unscored = chart.curves["unscored"]
    own = sum(record.unscored for record in records if not record.scored and record.unscored > 1)
    is_spread = 2 * own < sum(record.unscored for record in records)
    return bool(chart.tally.tasks.errors) and (is_spread or unscored[-2:].mean == 1)


def _never_solved(records: dict[str, TaskRecord]) -> Detection | None:
    """Only a model that solves the other tasks says anything about these."""
    known = {task: r for task, r in records.items() if r.scored >= MIN_TRIES and r.visits >= MIN_VISITS}
    if len(known) < FEW_TASKS:
        raise MissingData("revisits")
    never = [task for task, record in known.items() if not record.success]
    others = [record.success / record.scored for record in known.values() if record.success]
    if len(never) < max(3, NEVER_SOLVED * len(known)) or len(others) < len(never) or fmean(others) < 0.75:
        return None
    evidence = (
        f"{len(never)} of {len(known)} tasks were never solved in {MIN_TRIES} or more tries, "
        f"while the model solves the others {fmean(others):.0%} of the time. They are broken, or far harder."
    )
    examples = tuple(filter(None, (known[task].example for task in never[:EXAMPLES])))
    onset = min(known[task].first_step or 0 for task in never)
    return Detection(
        "tasks", "warning", evidence, remedies.MEND_TASKS, onset, {"tasks": len(never)}, examples, never
    )
