"""Changing a recipe by experiment: testing a candidate, confirming a fix, evolving, and healing a run."""

from sapwood.evolve.bench.workshop import Workshop
from sapwood.evolve.confirming import Confirmation, confirm
from sapwood.evolve.evolving import Evolution, evolve
from sapwood.evolve.gating import Forecast, GateReport, gate
from sapwood.evolve.healing import Healing, heal
from sapwood.evolve.proposals import Evidence, Proposal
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
