"""Changing a recipe by experiment: testing a candidate, confirming a fix, evolving, and healing a run."""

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
