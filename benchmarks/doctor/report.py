"""What each doctor said of each run, and what that comes to."""

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median

from benchmarks.doctor.cases import HEALTHY, Case
from benchmarks.doctor.rival import COVERS, RivalResult, run_rival
from sapwood.doctor import Diagnosis, diagnose
from sapwood.doctor.diagnosis import examine
from sapwood.doctor.run_stats import RunStats
from sapwood.doctor.tallies.episodes import EpisodeTally
from sapwood.logs.loader import open_log

NOTHING = "no warning"


@dataclass(frozen=True)
class RunResult:
    """What was planted in one run, and what both doctors found."""

    label: str
    how: str
    env: str
    seed: int
    onset: int
    found_onset: int | None
    mentioned: list[str]
    warnings: list[str]  # the first is the doctor's answer
    live: dict[str, int]  # the step at which a watched run would have been told of each
    rival: RivalResult


@dataclass(frozen=True)
class Scores:
    """The totals over a set of runs."""

    top1: float  # the share of faulty runs whose first warning is the planted cause
    false_alarms: float
    false_alarms_live: float  # at any step
    confusion: dict[str, dict[str, int]]  # by label, then by first warning
    delay: dict[str, float | None]  # the median steps from the onset to the right live warning
    rldoctor_top1: float
    rldoctor_top1_covered: float
    top1_covered: float  # ours, on those same runs
    rldoctor_false_alarms: float
    mentioned_covered: float  # at any place and severity
    rldoctor_mentioned_covered: float


def diagnose_case(case: Case, folder: Path) -> RunResult:
    diagnosis = diagnose(folder)
    found = {finding.id: finding.onset_step for finding in diagnosis.findings}
    return RunResult(
        label=case.condition.label,
        how=case.condition.how,
        env=case.setup.name,
        seed=case.seed,
        onset=case.condition.onset,
        found_onset=found.get(case.condition.label),
        mentioned=list(found),
        warnings=_warnings(diagnosis),
        live=_replay(folder),
        rival=run_rival(folder),
    )


def _warnings(diagnosis: Diagnosis) -> list[str]:
    return [finding.id for finding in diagnosis.findings if finding.severity != "info"]


def _replay(folder: Path) -> dict[str, int]:
    """Diagnose the run after each of its steps, and return the step at which each warning first came."""
    log = open_log(folder)
    tally = EpisodeTally()
    first_steps: dict[str, int] = {}
    for step, rollouts in itertools.groupby(log.rollouts(), key=lambda rollout: rollout.step or 0):
        for rollout in rollouts:
            tally.add(rollout)
        metrics = [row for row in log.metrics if row.step <= step]
        for warning in _warnings(examine(log, RunStats(metrics, tally, log.success_channel))):
            first_steps.setdefault(warning, step)
    return first_steps


def scores(runs: Sequence[RunResult]) -> Scores:
    healthy = [run for run in runs if run.label == HEALTHY]
    faulty = [run for run in runs if run.label != HEALTHY]
    covered = [run for run in faulty if _rival_names(run.label, COVERS)]
    by_label = _by_label(runs)

    def is_first(run: RunResult) -> bool:
        return _first_warning(run) == run.label

    def is_rivals_first(run: RunResult) -> bool:
        return _rival_names(run.label, run.rival.first)

    return Scores(
        top1=fmean(map(is_first, faulty)),
        false_alarms=fmean(bool(run.warnings) for run in healthy),
        false_alarms_live=fmean(bool(run.live) for run in healthy),
        confusion={label: dict(Counter(map(_first_warning, alike))) for label, alike in by_label.items()},
        delay={label: _delay(alike) for label, alike in by_label.items() if label != HEALTHY},
        rldoctor_top1=fmean(map(is_rivals_first, faulty)),
        rldoctor_top1_covered=fmean(map(is_rivals_first, covered)),
        mentioned_covered=fmean(run.label in run.mentioned for run in covered),
        rldoctor_mentioned_covered=fmean(_rival_names(run.label, run.rival.mentioned) for run in covered),
        top1_covered=fmean(map(is_first, covered)),
        rldoctor_false_alarms=fmean(bool(run.rival.first) for run in healthy),
    )


def _by_label(runs: Sequence[RunResult]) -> dict[str, list[RunResult]]:
    by_label: dict[str, list[RunResult]] = {}
    for run in runs:
        by_label.setdefault(run.label, []).append(run)
    return by_label


def _first_warning(run: RunResult) -> str:
    return run.warnings[0] if run.warnings else NOTHING


def _rival_names(label: str, detectors: Iterable[str]) -> bool:
    """Return whether any of these detectors of `rldoctor` counts as naming the planted cause."""
    return any(label in COVERS.get(detector, ()) for detector in detectors)


def _delay(runs: Sequence[RunResult]) -> float | None:
    steps = [run.live[run.label] - run.onset for run in runs if run.label in run.live]
    return median(steps) if steps else None


def table(runs: Sequence[RunResult]) -> str:
    """Return the confusion matrix, without its empty cells, and then the totals, in Markdown."""
    total = scores(runs)
    rows = [["Planted", "How", "First warning", "Onset", "Onset found", "Steps until told"], ["---"] * 6]
    for label, alike in _by_label(runs).items():
        how = "; ".join(dict.fromkeys(run.how for run in alike))
        counts = [f"{'right' if name == label else name} {n}" for name, n in total.confusion[label].items()]
        steps: list[float | None] = [None, None, None]
        if label != HEALTHY:
            onsets = [run.found_onset for run in alike if run.found_onset is not None]
            steps = [alike[0].onset, median(onsets) if onsets else None, total.delay[label]]
        cells = ["" if step is None else f"{step:g}" for step in steps]
        rows.append([label, how, ", ".join(counts), *cells])
    shares = {
        "The first warning is the planted cause": (total.top1, total.rldoctor_top1),
        "The same, of the causes that `rldoctor` covers": (total.top1_covered, total.rldoctor_top1_covered),
        "Those causes are named at all": (total.mentioned_covered, total.rldoctor_mentioned_covered),
        "Healthy runs with a warning": (total.false_alarms, total.rldoctor_false_alarms),
    }
    totals = [["", "Sapwood", "`rldoctor` 0.2.0"], ["---"] * 3]
    totals += [[name, f"{ours:.1%}", f"{theirs:.1%}"] for name, (ours, theirs) in shares.items()]
    totals.append(["Healthy runs with a live warning at some step", f"{total.false_alarms_live:.1%}", ""])
    return f"{markdown_rows(rows)}\n\n{markdown_rows(totals)}\n"


def markdown_rows(rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)
