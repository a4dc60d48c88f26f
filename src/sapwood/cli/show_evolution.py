"""The output of `sapwood evolve` and of `sapwood train --heal`: the candidates and their results."""

from collections.abc import Sequence

from sapwood.cli.output import echo, format_duration, format_gain, format_outcome, format_usage, show_finding
from sapwood.cli.show_training import show_change, show_summary
from sapwood.evolve import Candidate, Evolution, Healing
from sapwood.evolve.bench.benchmark import BenchReport
from sapwood.evolve.describe import describe_candidate


def show_evolution(evolution: Evolution) -> None:
    _show_candidates(evolution.candidates, evolution.rollouts)
    spent = f" The endpoints cost {evolution.spent:.4g} in all." if evolution.spent else ""
    echo(f"  The search made {format_usage(evolution.usage)}.{spent}")
    if not evolution.changes:
        echo("  No change passed the gate, so the winner is the recipe as it was.")
    show_change("held-out", evolution.before, evolution.after)
    if evolution.bench:
        _show_bench(evolution.bench)
    echo(f"\nIt took {format_duration(evolution.seconds)}. The winning recipe is {evolution.winner}")
    if evolution.model:
        echo(f"The model is in {evolution.model}")


def show_healing(healing: Healing) -> None:
    show_summary(healing.summary)
    if healing.candidates:
        _show_candidates(healing.candidates, healing.rollouts)
    for finding in healing.findings:
        show_finding(finding)
    if not (healing.candidates or healing.findings):
        echo("There was nothing to heal.")


def _show_bench(report: BenchReport) -> None:
    echo(f"  reference  {format_outcome(report.reference)}")
    for name, gain in (("the start", report.over_start), ("the reference", report.over_reference)):
        if gain:
            echo(f"  Over {name}: {format_gain(gain)}")
    has_success = report.reference.success is not None
    noise = f"{100 * report.noise:.0f} points" if has_success else f"{report.noise:.3g} in total reward"
    echo(f"  The same harness, played again, varies by {noise}.")


def _show_candidates(candidates: Sequence[Candidate], rollouts: int) -> None:
    valid = sum(candidate.verdict != "invalid" for candidate in candidates)
    echo(f"\nCandidates: {len(candidates)}, of which {valid} valid, in {rollouts:,} rollouts", "bold")
    for candidate in candidates:
        echo(f"  {describe_candidate(candidate)}", _style_of(candidate))


def _style_of(candidate: Candidate) -> str:
    if candidate.adopted:
        return "green"
    reached_gate = candidate.decision is not None
    return "" if reached_gate else "dim"
