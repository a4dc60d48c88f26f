"""python -m benchmarks.gate PART: how often the gate errs, and what `--confirm` says of real faults."""

import argparse
import itertools
import json
import logging
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from statistics import fmean
from typing import Any

from numpy.random import Generator, default_rng

from sapwood.evolve import confirm, gate
from sapwood.stats.gate import Gate, Pair, has_fallen_behind
from sapwood.train import train

TASKS = 100  # on which a simulated run is scored
TRIALS = 1000
REAL_TRIALS = 40
TINY = {"model.name": "tiny"}
# With the baseline's seed it would repeat the baseline, and could never be confirmed.
PLACEBO = {"placebo": {"learner.weight_decay": 0.01, "seed": 1}}
# Each cause's recipe, its changes, and how long the confirming runs are.
CAUSES: dict[str, tuple[str, dict[str, Any], int]] = {
    "entropy_collapse": ("quickstart", TINY | {"rollout.temperature": 0.02}, 24),
    "dense_reward_collapse": ("dark-room", {}, 32),
    "narrow_tasks": ("quickstart", TINY | {"pool.tasks": 4}, 24),
    "truncation": ("quickstart", {"harness.max_turn_tokens": 2, "steps": 2, "eval.tasks": 30}, 3),  # SmolLM2
}


@dataclass(frozen=True)
class Case:
    """A simulated comparison. A run's success varies with its seed.

    A share of the candidate's runs end at 0.
    """

    base: float
    gain: float  # of the runs that do not collapse
    collapses: float = 0.0
    deviation: float = 0.04

    @property
    def true_gain(self) -> float:
        return (1 - self.collapses) * (self.base + self.gain) - self.base

    def baseline(self, rng: Generator) -> float:
        return self._measured(rng, self.base)

    def candidate(self, rng: Generator) -> float:
        return 0.0 if rng.random() < self.collapses else self._measured(rng, self.base + self.gain)

    def pairs(self, rng: Generator) -> Iterator[Pair]:
        while True:
            baseline = self.baseline(rng)
            yield Pair(self.candidate(rng) - baseline, baseline)

    def _measured(self, rng: Generator, mean: float) -> float:
        rate = min(1.0, max(0.0, rng.normal(mean, self.deviation)))
        return int(rng.binomial(TASKS, rate)) / TASKS


CASES = [
    Case(0.4, 0.0),
    Case(0.5, 0.1, 0.2),
    Case(0.8, 0.15, 0.2),
    Case(0.7, 0.2, 0.3),
    Case(0.2, 0.3, 0.6),
    Case(0.05, 0.6, 0.93),
    Case(0.5, 0.1),
    Case(0.4, 0.3),
    Case(0.2, 0.3),
    Case(0.0, 0.3),
]


def trials_of(case: Case, seeds: int) -> dict[str, Any]:
    """Count the gate's verdicts on a case, and what becomes of the provisional ones."""
    rng = default_rng(0)
    counts = Counter[str]()
    for _ in range(TRIALS):
        pairs = list(itertools.islice(case.pairs(rng), seeds))
        verdict = Gate("seed", seeds).compare(pairs).verdict
        counts[verdict] += 1
        if verdict == "provisional":
            # One more run stands for the real one, and is checked once.
            solved = round(TASKS * case.candidate(rng))
            scores = [1.0] * solved + [0.0] * (TASKS - solved)
            is_undone = has_fallen_behind(scores, fmean(pair.baseline or 0 for pair in pairs))
            state = "sound" if solved else "collapsed"
            fate = "undone" if is_undone else "kept"
            counts[f"{state} and {fate}"] += 1
    return {**asdict(case), "true_gain": round(case.true_gain, 3), "seeds": seeds, **counts}


def simulated() -> list[dict[str, Any]]:
    return [trials_of(case, seeds) for case in CASES for seeds in (6, 24)]


def real() -> dict[str, Any]:
    """Count the verdicts on a candidate that trains as its baseline does."""
    verdicts = Counter[str]()
    for trial in range(REAL_TRIALS):
        settings = TINY | {"seed": 2 * trial, "eval.tasks": 50}
        # The same seed would repeat the baseline to the token, so the candidate has another.
        report = gate(
            "quickstart", {"unchanged": {"seed": 2 * trial + 1}}, overrides=settings, steps=8, budget=4
        )
        verdicts[report.decisions["unchanged"].verdict] += 1
    return dict(verdicts)


def confirmed(cause: str) -> dict[str, Any]:
    """Train a run with this fault, and test the doctor's fixes and a placebo on it."""
    recipe, settings, steps = CAUSES[cause]
    with tempfile.TemporaryDirectory() as out:
        train(recipe, overrides=settings, out=out)
        result = confirm(out, fixes=PLACEBO, steps=steps)
    decisions = result.gate.decisions if result.gate else {}
    return {name: {"fix": result.fixes[name], **asdict(decision)} for name, decision in decisions.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["simulated", "real", *CAUSES])
    part = parser.parse_args().part
    logging.getLogger("sapwood").setLevel(logging.ERROR)
    if part == "simulated":
        print(json.dumps(simulated()))
    elif part == "real":
        print(json.dumps(real()))
    else:
        print(json.dumps(confirmed(part)))


if __name__ == "__main__":
    main()
