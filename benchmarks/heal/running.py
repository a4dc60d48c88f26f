"""A case of the doctor's benchmark: with `--heal`, without its fault, and simply trained for longer."""

import logging
import math
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.doctor.cases import HEALTHY, Case, Settings
from benchmarks.doctor.running import with_model
from sapwood import RunError
from sapwood.config.loader import load_recipe
from sapwood.evolve import heal
from sapwood.runs.archive import FORMAT, Archive
from sapwood.train import train

# The causes that a setting or a layer can mend, each with the settings that are its fault. The others need
# code to be changed, or cost the run nothing.
MENDABLE = {
    "dense_reward_collapse": ("env.fault", "algorithm.divide_by_std"),
    "gradient_blowup": ("env.fault", "learner.max_grad_norm"),
    "all_fail_groups": (),  # its harder tasks go with its label
    "truncation": ("harness.max_turn_tokens",),
    "entropy_collapse": ("rollout.temperature",),
    "broken_tasks": ("env.fault",),
    "narrow_tasks": ("pool.tasks",),
}
_MEASURING = {"eval.every": 0, "eval.tasks": 100, "checkpoint.every": 4, "checkpoint.keep": 100}


@dataclass(frozen=True)
class Outcome:
    label: str
    env: str
    seed: int
    healed: float | None  # its held-out success; None if it was stopped
    changes: list[str]  # the keys
    verdicts: list[str]  # of the candidates
    rollouts: int  # in all: of training, of training that was gone back on, and of the search
    healthy: float | None = None  # of the same run without its fault
    longer: float | None = None  # of the faulty run, trained for as many rollouts as healing took


def outcome_of(case: Case) -> Outcome:
    logging.getLogger("sapwood").setLevel(logging.ERROR)
    settings = {**with_model(case), **_MEASURING}
    with tempfile.TemporaryDirectory() as out:
        try:
            success = heal("quickstart", overrides=settings, out=out).summary.after.success
        except RunError:
            success = None
        archive = Archive.of(Path(out)) or Archive(FORMAT, 0)
        rollouts = sum(log.read_bytes().count(b"\n") for log in Path(out).rglob("step-*.jsonl"))
    verdicts, searched = [str(one.verdict) for one in archive.candidates], archive.rollouts
    outcome = Outcome(
        case.plant.label,
        case.world.name,
        case.seed,
        success,
        [*archive.changes],
        verdicts,
        rollouts + searched,
    )
    if case.plant.label == HEALTHY:
        return outcome
    recipe = load_recipe("quickstart", settings)
    steps = max(recipe.steps, math.ceil(outcome.rollouts / recipe.algorithm.episodes_per_step))
    longer = _trained({**settings, "steps": steps}) if searched or success is None else success
    return replace(
        outcome, healthy=_trained({**with_model(_without_fault(case)), **_MEASURING}), longer=longer
    )


def _without_fault(case: Case) -> Case:
    kept = {key: value for key, value in case.plant.settings.items() if key not in MENDABLE[case.plant.label]}
    return replace(case, plant=replace(case.plant, label=HEALTHY, settings=kept))


def _trained(settings: Settings) -> float | None:
    with tempfile.TemporaryDirectory() as out:
        try:
            return train(
                "quickstart", overrides={**settings, "checkpoint.every": 10**6}, out=out
            ).after.success
        except RunError:
            return None
