"""Screening: a cheap test of whether a candidate's layers leave the model something to learn."""

from collections.abc import Sequence

from sapwood.algorithms.groups import has_mixed_outcomes
from sapwood.core.episode import Episode
from sapwood.evolve.experiments.outcomes import mean_outcome
from sapwood.rollout.task_order import group_by_id
from sapwood.runs.archive import Screening
from sapwood.stats.gate import Measure

MIN_MIXED_SHARE = 1 / 3


def screening_of(episodes: Sequence[Episode]) -> Screening:
    """Summarize the episodes that were played under a candidate's layers."""
    groups = group_by_id(episodes)
    mixed_share = sum(map(has_mixed_outcomes, groups)) / len(groups)
    return Screening(success=mean_outcome(episodes), mixed=mixed_share, episodes=len(episodes))


def why_screened_out(screening: Screening, band: tuple[float, float], measure: Measure) -> str | None:
    """Return a sentence that says why the layers are not worth the gate, or None if they are."""
    low, high = band
    if measure == "success" and not low <= screening.success <= high:
        return f"Its success of {screening.success:.2f} is outside evolve.band."
    # A task that goes better in some attempts than in others is solvable, and not solved already.
    if screening.mixed < MIN_MIXED_SHARE:
        symptom = "are never solved, or always" if measure == "success" else "earn the same in every try"
        return f"{1 - screening.mixed:.0%} of its tasks {symptom}."
    return None
