"""The end of a search: what was tried, and what came of it."""

from collections.abc import Sequence

from sapwood.cli.show_training import show_change, show_summary
from sapwood.cli.text import clock, say, say_finding, with_interval, with_tokens
from sapwood.evolve import Candidate, Evolution, Healing
from sapwood.evolve.bench.benchmark import BenchReport
from sapwood.evolve.describe import describe_candidate


def show_evolution(evolution: Evolution) -> None:
    _show_candidates(evolution.candidates, evolution.rollouts)
    spent = f" The endpoints cost {evolution.spent:.4g} in all." if evolution.spent else ""
    say(f"  The search made {with_tokens(evolution.usage)}.{spent}")
    if not evolution.changes:
        say("  No change passed the gate, so the winner is the recipe as it was.")
    show_change("held-out", evolution.before, evolution.after)
    if evolution.bench:
        _show_bench(evolution.bench)
    say(f"\nIt took {clock(evolution.seconds)}. The winning recipe is {evolution.winner}")
    if evolution.model:
        say(f"The model is in {evolution.model}")


def show_healing(healing: Healing) -> None:
    show_summary(healing.summary)
    if healing.candidates:
        _show_candidates(healing.candidates, healing.rollouts)
    for finding in healing.findings:
        say_finding(finding)
    if not (healing.candidates or healing.findings):
        say("There was nothing to heal.")


def _show_bench(report: BenchReport) -> None:
    say(f"  reference  {with_interval(report.reference)}")
    for name, gain in (("the start", report.over_start), ("the reference", report.over_reference)):
        if gain:
            say("  Over {}: {:+.2f}  ({:+.2f} to {:+.2f})".format(name, gain.mean, *gain.interval))
    has_success = report.reference.success is not None
    noise = f"{100 * report.noise:.0f} points" if has_success else f"{report.noise:.3g} in total reward"
    say(f"  The same harness, played again, varies by {noise}.")


def _show_candidates(candidates: Sequence[Candidate], rollouts: int) -> None:
    valid = sum(candidate.verdict != "invalid" for candidate in candidates)
    say(f"\nCandidates: {len(candidates)}, of which {valid} valid, in {rollouts:,} rollouts", "bold")
    for candidate in candidates:
        say(
            f"  {describe_candidate(candidate)}",
            "green" if candidate.adopted else "" if candidate.decision else "dim",
        )
