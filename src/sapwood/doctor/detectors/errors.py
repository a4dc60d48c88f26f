"""Detectors of broken tasks and broken tools.

Episodes that are lost to errors are told apart by where they fall. On particular tasks, those tasks are
broken. Across all tasks, it is an outage. And if the verifier raised on the reply, the verifier is at fault.
"""

from collections.abc import Mapping
from statistics import fmean

from sapwood.core.finding import Severity
from sapwood.doctor import remedies
from sapwood.doctor.run_stats import Detection, MissingData, RunStats
from sapwood.doctor.tallies.examples import EXAMPLES
from sapwood.doctor.tallies.tasks import TaskRecord
from sapwood.doctor.tallies.tools import ToolRecord

# Episodes without a score.
UNSCORED = 0.1
MOSTLY_UNSCORED = 0.5
MIN_EPISODES = 100  # to judge by the whole run, and not by its tail

# Tasks that are never solved.
NEVER_SOLVED = 0.15
MIN_NEVER_SOLVED = 3
OTHERS_SOLVED = 0.75
MIN_KNOWN_TASKS = 12
MIN_TRIES = 16
MIN_VISITS = 3

# A tool's calls.
FAILING = 0.8
FLAKY = 0.1
CRASHING = 0.1
MIN_CALLS = 20
MIN_DIFFERENT_CALLS = 8


def broken_tasks(stats: RunStats) -> Detection | None:
    """Find particular tasks that raise errors, or that can never be solved."""
    tally = stats.require_episodes(scored=False)
    if not (tally.scored or tally.tasks.errors):
        raise MissingData("rewards")
    if _is_losing_episodes(stats) and not _is_outage(stats):
        return _unscored_tasks(stats)
    return _never_solved(stats.require_success().tasks.records)


def _unscored_tasks(stats: RunStats) -> Detection:
    tasks = stats.tally.tasks
    unscored = stats.curves["unscored"]
    share = unscored.mean
    lost = [task for task, record in tasks.records.items() if not record.scored]
    among_them = f"among them all those of {len(lost)} of {len(tasks.records)} tasks."
    part, error = max(
        tasks.errors, key=tasks.errors.__getitem__, default=("verifier", "no reward was logged")
    )
    if _verifier_raises(stats):
        part = "verifier"
        remedy = remedies.FIX_VERIFIER
        evidence = (
            f"The verifier raised on {share:.0%} of episodes, which count as failed, {among_them} "
            f"The commonest error: {error}"
        )
    else:
        remedy = remedies.FIX_TASKS
        evidence = (
            f"{share:.0%} of episodes have no score, {among_them} The commonest error, in the {part}: {error}"
        )
    return Detection(
        part="verifier" if part == "verifier" else "tasks",
        severity=_severity_of_losing(share),
        evidence=evidence,
        remedy=remedy,
        onset=unscored.high_since(),
        numbers={"unscored": share, "tasks": len(lost)},
        examples=stats.examples("unscored"),
        tasks=lost,
    )


def _never_solved(records: Mapping[str, TaskRecord]) -> Detection | None:
    known = {
        task: record
        for task, record in records.items()
        if record.scored >= MIN_TRIES and record.visits >= MIN_VISITS
    }
    if len(known) < MIN_KNOWN_TASKS:
        raise MissingData("revisits")
    never = [task for task, record in known.items() if not record.success]
    if len(never) < max(MIN_NEVER_SOLVED, NEVER_SOLVED * len(known)):
        return None
    # Only a model that solves the other tasks says anything about these.
    other_rates = [record.success / record.scored for record in known.values() if record.success]
    if len(other_rates) < len(never) or fmean(other_rates) < OTHERS_SOLVED:
        return None
    return Detection(
        part="tasks",
        severity="warning",
        evidence=(
            f"{len(never)} of {len(known)} tasks were never solved in {MIN_TRIES} or more tries, while the "
            f"model solves the others {fmean(other_rates):.0%} of the time. They are broken, or far harder."
        ),
        remedy=remedies.FIX_TASKS,
        onset=min(known[task].first_step or 0 for task in never),
        numbers={"tasks": len(never)},
        examples=tuple(filter(None, (known[task].example for task in never[:EXAMPLES]))),
        tasks=never,
    )


def broken_tool(stats: RunStats) -> Detection | None:
    """Find an outage, a bug in a tool, or a tool that fails whatever the model sends."""
    tally = stats.require_episodes(scored=False)
    if _is_losing_episodes(stats) and _is_outage(stats):
        return _outage(stats)
    stats.require("moves", "invalid")
    bug = _tool_bug(stats)
    if bug:
        return bug
    for name, tool in tally.tools.records.items():
        failure = _failing_tool(stats, name, tool)
        if failure:
            return failure
    return None


def _outage(stats: RunStats) -> Detection:
    errors = stats.tally.tasks.errors
    part, error = max(errors, key=errors.__getitem__)
    unscored = stats.curves["unscored"]
    share = unscored.tail.mean
    return Detection(
        part=part,
        severity=_severity_of_losing(share),
        evidence=(
            f"{stats.lately(unscored)}, {share:.0%} of episodes had no score, whatever their task. "
            f"The commonest error, in the {part}: {error}"
        ),
        remedy=remedies.FIX_OUTAGE,
        onset=unscored.high_since(),
        numbers={"unscored": share},
        examples=stats.examples("unscored"),
    )


def _tool_bug(stats: RunStats) -> Detection | None:
    """Report an error that is known to be the tool's own. That needs no statistics, however rare it is."""
    records = stats.tally.tools.records
    name = max(records, key=lambda name: records[name].bugs.total(), default=None)
    if name is None or not records[name].bugs:
        return None
    tool = records[name]
    crashing = tool.crashing.curve()
    if not crashing.tail.mean:  # it has been fixed
        return None
    error, _ = tool.bugs.most_common(1)[0]
    return Detection(
        part="state",
        severity="critical" if crashing.exceeds(CRASHING) else "warning",
        evidence=(
            f"{stats.lately(crashing)}, {crashing.tail.mean:.0%} of the calls of {name or 'a tool'} "
            f"met an error in the tool's own code: {error}"
        ),
        remedy=remedies.FIX_TOOL,
        onset=min(step for step, share in crashing.by_step().items() if share),
        numbers={"failing": crashing.tail.mean},
        examples=stats.examples(f"bug of {name}"),
    )


def _failing_tool(stats: RunStats, name: str, tool: ToolRecord) -> Detection | None:
    """Report failures that the model's arguments cannot explain."""
    failing = tool.failing.curve()
    if not tool.errors or failing.tail.count < MIN_CALLS:
        return None
    share = failing.tail.mean
    error, times = tool.errors.most_common(1)[0]
    has_one_error = 2 * times >= tool.errors.total()
    flaky = tool.flaky.curve() if tool.flaky else None
    evidence = f"{stats.lately(failing)}, {share:.0%} of the calls of {name or 'a tool'} failed"
    if flaky and flaky.exceeds(FLAKY):
        evidence += ". The same call, after the same history, works in one episode and fails in the next"
        onset = flaky.high_since()
    elif has_one_error and len(tool.calls) >= MIN_DIFFERENT_CALLS and tool.raising.curve().exceeds(FAILING):
        evidence += ", whatever their arguments"
        onset = failing.high_since(FAILING)
    else:
        return None
    return Detection(
        part="state",
        severity="critical" if share >= FAILING else "warning",
        evidence=f"{evidence}: {error}",
        remedy=remedies.FIX_TOOL,
        onset=onset,
        numbers={"failing": share},
        examples=stats.examples(f"failure of {name}"),
    )


def _is_losing_episodes(stats: RunStats) -> bool:
    if not (stats.tally.scored or stats.tally.tasks.errors):  # the log simply has no rewards
        return False
    unscored = stats.curves["unscored"]
    return unscored.exceeds(UNSCORED) or (unscored.mean >= UNSCORED and unscored.count >= MIN_EPISODES)


def _verifier_raises(stats: RunStats) -> bool:
    """Return whether most errors are those of a verifier that raised on the reply."""
    tasks = stats.tally.tasks
    return 2 * tasks.verifier_errors > tasks.errors.total()


def _is_outage(stats: RunStats) -> bool:
    """Return whether the lost episodes are spread over the tasks, or have come all at once."""
    if _verifier_raises(stats) or not stats.tally.tasks.errors:
        return False
    records = stats.tally.tasks.records.values()
    lost = sum(record.unscored for record in records)
    # One lost episode may be chance, so a task counts as failing only after two, with none scored.
    on_failing_tasks = sum(record.unscored for record in records if not record.scored and record.unscored > 1)
    has_lost_last_steps = stats.curves["unscored"][-2:].mean == 1
    return 2 * on_failing_tasks < lost or has_lost_last_steps


def _severity_of_losing(share: float) -> Severity:
    return "critical" if share >= MOSTLY_UNSCORED else "warning"
