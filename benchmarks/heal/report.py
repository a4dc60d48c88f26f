"""The totals and the table of the healing benchmark."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from benchmarks.doctor.cases import HEALTHY
from benchmarks.doctor.report import markdown_rows
from benchmarks.heal.runner import HealResult

TOLERANCE = 0.1  # a run has recovered if its success is this near that of the same run without its fault


@dataclass(frozen=True)
class Scores:
    recovered: float  # of the faulty runs
    recovered_by_training_longer: float
    harmed: float  # of the healthy runs: changed, or stopped


def scores(runs: Sequence[HealResult]) -> Scores:
    faulty = [run for run in runs if run.label != HEALTHY]
    healthy = [run for run in runs if run.label == HEALTHY]
    return Scores(
        recovered=fmean(_is_recovered(run.healed, run) for run in faulty),
        recovered_by_training_longer=fmean(_is_recovered(run.longer, run) for run in faulty),
        harmed=fmean(bool(run.changes) or run.healed is None for run in healthy),
    )


def table(runs: Sequence[HealResult]) -> str:
    """Return a row for each planted cause, and then the totals, in Markdown."""
    header = ["Planted", "Runs", "Changed", "Stopped", "Recovered", "By training longer"]
    header += ["Success: healed", "Longer", "Healthy", "Rollouts"]
    rows = [header, ["---"] * len(header)]
    for label in dict.fromkeys(run.label for run in runs):
        rows.append(_row(label, [run for run in runs if run.label == label]))
    total = scores(runs)
    return (
        f"{markdown_rows(rows)}\n\n`recovered` is {total.recovered:.1%}, "
        f"against {total.recovered_by_training_longer:.1%} by training longer. "
        f"`harmed` is {total.harmed:.1%}.\n"
    )


def _row(label: str, runs: Sequence[HealResult]) -> list[str]:
    changed = sum(bool(run.changes) for run in runs)
    stopped = sum(run.healed is None for run in runs)
    recovery = [
        str(sum(_is_recovered(run.healed, run) for run in runs)),
        str(sum(_is_recovered(run.longer, run) for run in runs)),
        f"{fmean(run.healed or 0 for run in runs):.2f}",
        f"{fmean(run.longer or 0 for run in runs):.2f}",
        f"{fmean(run.healthy or 0 for run in runs):.2f}",
    ]
    if label == HEALTHY:  # which has no controls
        recovery = [""] * len(recovery)
    rollouts = fmean(run.rollouts for run in runs)
    return [label, str(len(runs)), str(changed), str(stopped), *recovery, f"{rollouts:,.0f}"]


def _is_recovered(success: float | None, run: HealResult) -> bool:
    return success is not None and round((run.healthy or 0) - success, 6) <= TOLERANCE
