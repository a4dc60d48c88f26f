"""What the outcomes come to."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from benchmarks.doctor.cases import HEALTHY
from benchmarks.heal.running import Outcome

TOLERANCE = 0.1


@dataclass(frozen=True)
class Scores:
    recovered: float  # of the faulty runs
    recovered_by_training_longer: float
    harmed: float  # of the healthy runs: changed, or stopped


def scores(outcomes: Sequence[Outcome]) -> Scores:
    faulty = [one for one in outcomes if one.label != HEALTHY]
    return Scores(
        fmean(_is_recovered(one.healed, one) for one in faulty),
        fmean(_is_recovered(one.longer, one) for one in faulty),
        fmean(bool(one.changes) or one.healed is None for one in outcomes if one.label == HEALTHY),
    )


def table(outcomes: Sequence[Outcome]) -> str:
    heads = ["Planted", "Runs", "Changed", "Stopped", "Recovered", "By training longer"]
    rows = [[*heads, "Success: healed", "Longer", "Healthy", "Rollouts"], ["---"] * 10]
    for label in dict.fromkeys(one.label for one in outcomes):
        runs = [one for one in outcomes if one.label == label]
        counts = [len(runs), sum(bool(one.changes) for one in runs), sum(one.healed is None for one in runs)]
        recovered = [
            sum(_is_recovered(getattr(one, arm), one) for one in runs) for arm in ("healed", "longer")
        ]
        means = [fmean(getattr(one, arm) or 0 for one in runs) for arm in ("healed", "longer", "healthy")]
        figures = [*map(str, recovered), *(f"{mean:.2f}" for mean in means)]
        rows.append(
            [
                label,
                *map(str, counts),
                *(figures if label != HEALTHY else [""] * 5),
                f"{fmean(one.rollouts for one in runs):,.0f}",
            ]
        )
    total = scores(outcomes)
    return "\n".join(f"| {' | '.join(row)} |" for row in rows) + (
        f"\n\n`recovered` is {total.recovered:.1%}, "
        f"against {total.recovered_by_training_longer:.1%} by training longer. "
        f"`harmed` is {total.harmed:.1%}.\n"
    )


def _is_recovered(success: float | None, outcome: Outcome) -> bool:
    return success is not None and round((outcome.healthy or 0) - success, 6) <= TOLERANCE
