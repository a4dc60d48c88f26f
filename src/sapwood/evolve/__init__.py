"""Changing a recipe by experiment: testing a candidate, confirming a fix, evolving, and healing a run.

A candidate is a set of changes to a recipe. It is adopted only if it beats its parent at the gate, which is
a paired test on validation tasks. Start at `search.py`, which is the loop:

    findings -> proposals -> admission -> screening -> gate -> archive

commands/         The public functions `evolve`, `heal`, `confirm` and `gate`.
candidates/       The first half of a round, from the doctor's findings to screened candidates.
proposers/        The built-in sources of proposals.
experiments/      Training and scoring a baseline and its candidates. The test itself is `sapwood.stats.gate`.
harnesses/        Ranking many versions of a harness before the best go to the gate.
worlds/           Repairing a world, where claims decide in the place of the gate.
bench/            Scoring a method of search.
alternation       Training and searching in turn.
collapse_monitor  Undoing a provisional change if the run collapses with it.
budget            What `evolve.rollouts` still pays for.
preflight         The checks before a search plays anything.
describe          Candidates and decisions as sentences.
"""

from sapwood.evolve.bench.workshop import Workshop
from sapwood.evolve.candidates.proposals import Evidence, Proposal
from sapwood.evolve.commands.confirm import Confirmation, confirm
from sapwood.evolve.commands.evolve import Evolution, evolve
from sapwood.evolve.commands.gate import Forecast, GateReport, gate
from sapwood.evolve.commands.heal import Healing, heal
from sapwood.runs.archive import Candidate
from sapwood.stats.gate import Decision

__all__ = [
    "Candidate",
    "Confirmation",
    "Decision",
    "Evidence",
    "Evolution",
    "Forecast",
    "GateReport",
    "Healing",
    "Proposal",
    "Workshop",
    "confirm",
    "evolve",
    "gate",
    "heal",
]
