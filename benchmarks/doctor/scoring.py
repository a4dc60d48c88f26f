"""What each doctor said of each run, and what that comes to."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median

from benchmarks.doctor.cases import HEALTHY, Case
from benchmarks.doctor.rival import COVERS, Opinion, rivals_opinion
from sapwood.doctor import Diagnosis, diagnose
from sapwood.doctor.diagnosis import examine
from sapwood.doctor.run_stats import RunStats
from sapwood.doctor.tallies.episodes import EpisodeTally
from sapwood.logs.loader import open_log

NOTHING = "no warning"


@dataclass(frozen=True)
class Verdict:
    label: str
    how: str
    env: str
    seed: int
    onset: int
    found_onset: int | None
    mentioned: list[str]
    warnings: list[str]  # the first is the doctor's answer
    live: dict[str, int]  # the step at which a watched run would have been told of each
    rival: Opinion


@dataclass(frozen=True)
class Scores:
    top1: float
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


def judged(case: Case, folder: Path) -> Verdict:
    diagnosis = diagnose(folder)
    found = {finding.id: finding.onset_step for finding in diagnosis.findings}
    return Verdict(
        case.plant.label,
        case.plant.how,
        case.world.name,
        case.seed,
        case.plant.onset,
        found.get(case.plant.label),
        list(found),
        _warnings(diagnosis),
        _replayed(folder),
        rivals_opinion(folder),
    )


def _warnings(diagnosis: Diagnosis) -> list[str]:
    return [finding.id for finding in diagnosis.findings if finding.severity != "info"]


def _replayed(folder: Path) -> dict[str, int]:
    log, tally, told = open_log(folder), EpisodeTally(), dict[str, int]()
    for step, rollouts in itertools.groupby(log.rollouts(), key=lambda rollout: rollout.step or 0):
        for rollout in rollouts:
            tally.add(rollout)
        chart = RunStats(
            [reading for reading in log.metrics if reading.step <= step], tally, log.success_channel
        )
        told = dict.fromkeys(_warnings(examine(log, chart)), step) | told
    return told


def scores(verdicts: Sequence[Verdict]) -> Scores:
    healthy, faulty = (
        [v for v in verdicts if (v.label == HEALTHY) == is_healthy] for is_healthy in (True, False)
    )
    covered = [v for v in faulty if any(v.label in labels for labels in COVERS.values())]
    by_label = {
        label: [v for v in verdicts if v.label == label] for label in dict.fromkeys(v.label for v in verdicts)
    }

    def is_first(verdict: Verdict) -> bool:
        return verdict.warnings[:1] == [verdict.label]

    def is_rivals_first(verdict: Verdict) -> bool:
        return any(verdict.label in COVERS.get(name, ()) for name in verdict.rival.first)

    def delay(runs: Sequence[Verdict]) -> float | None:
        steps = [v.live[v.label] - v.onset for v in runs if v.label in v.live]
        return median(steps) if steps else None

    return Scores(
        top1=fmean(map(is_first, faulty)),
        false_alarms=fmean(bool(v.warnings) for v in healthy),
        false_alarms_live=fmean(bool(v.live) for v in healthy),
        confusion={
            label: dict(Counter([*v.warnings, NOTHING][0] for v in runs)) for label, runs in by_label.items()
        },
        delay={label: delay(runs) for label, runs in by_label.items() if label != HEALTHY},
        rldoctor_top1=fmean(map(is_rivals_first, faulty)),
        rldoctor_top1_covered=fmean(map(is_rivals_first, covered)),
        mentioned_covered=fmean(v.label in v.mentioned for v in covered),
        rldoctor_mentioned_covered=fmean(
            any(v.label in COVERS.get(name, ()) for name in v.rival.mentioned) for v in covered
        ),
        top1_covered=fmean(map(is_first, covered)),
        rldoctor_false_alarms=fmean(bool(v.rival.first) for v in healthy),
    )


def table(verdicts: Sequence[Verdict]) -> str:
    """The confusion matrix, without its empty cells, and then the totals."""
    total = scores(verdicts)
    rows = [["Planted", "How", "First warning", "Onset", "Onset found", "Steps until told"], ["---"] * 6]
    for label, said in total.confusion.items():
        runs = [verdict for verdict in verdicts if verdict.label == label]
        counts = ", ".join(f"{'right' if name == label else name} {count}" for name, count in said.items())
        found = [verdict.found_onset for verdict in runs if verdict.found_onset is not None]
        times = (
            [runs[0].onset, median(found) if found else None, total.delay[label]]
            if label != HEALTHY
            else [None] * 3
        )
        how = "; ".join(dict.fromkeys(verdict.how for verdict in runs))
        rows.append([label, how, counts, *("" if time is None else f"{time:g}" for time in times)])
    shares = {
        "The first warning is the planted cause": (total.top1, total.rldoctor_top1),
        "The same, of the causes that `rldoctor` covers": (total.top1_covered, total.rldoctor_top1_covered),
        "Those causes are named at all": (total.mentioned_covered, total.rldoctor_mentioned_covered),
        "Healthy runs with a warning": (total.false_alarms, total.rldoctor_false_alarms),
    }
    totals = [["", "Sapwood", "`rldoctor` 0.2.0"], ["---"] * 3]
    totals += [[name, f"{ours:.1%}", f"{theirs:.1%}"] for name, (ours, theirs) in shares.items()]
    totals.append(["Healthy runs with a live warning at some step", f"{total.false_alarms_live:.1%}", ""])
    return "\n\n".join("\n".join(f"| {' | '.join(row)} |" for row in part) for part in (rows, totals)) + "\n"
