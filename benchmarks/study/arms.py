"""The ways in which an arm is run: trained, evolved and trained, or frozen."""

import json
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.floors import floors
from benchmarks.study.design import Settings, StepMetrics, Study, evolves
from benchmarks.study.rivals import contest
from sapwood import Episode
from sapwood.config.loader import load_recipe
from sapwood.doctor import diagnose
from sapwood.eval.scores import summarise
from sapwood.evolve import evolve
from sapwood.evolve.experiments.harness_failures import penalize_harness_failures
from sapwood.runs.archive import RUN
from sapwood.runs.folder import RunFolder
from sapwood.train import StepReport, evaluate, train

OUT_OF_DOMAIN = "Out of domain"
IN_ITS_OWN = "Score in its own version"
BLIND = "Blind policy in it"


@dataclass(frozen=True)
class Outcome:
    before: float
    after: float
    held_out: Sequence[Episode]
    episodes: int  # of training and of any search
    changes: Settings
    steps: StepMetrics = ()
    measures: dict[str, float] = field(default_factory=dict)


def trained(study: Study, settings: Settings, out: Path) -> Outcome:
    steps = list[dict[str, Any]]()
    folder = RunFolder(out)
    searched = 0
    changes = {}

    def note(report: StepReport) -> None:
        steps.append({**report.metrics, "clock": time.perf_counter()})

    if evolves(settings):
        evolution = evolve(study.recipe, overrides=settings, out=out, on_step=note)
        folder = RunFolder(out / RUN)
        searched = evolution.rollouts
        changes = evolution.changes
    else:
        train(study.recipe, overrides=settings, out=out, on_step=note)
    summary = folder.summary()
    measures = {}
    assert summary
    if summary.ood_before and summary.ood_after:
        measures[f"{OUT_OF_DOMAIN}, at the start"] = summary.ood_before.success or 0.0
        measures[OUT_OF_DOMAIN] = summary.ood_after.success or 0.0
    played = searched + sum(log.read_bytes().count(b"\n") for log in folder.step_episodes().values())
    if any("env.name" in arm for arm in study.arms.values()):  # all are scored in the study's own
        own = {**settings, "env.name": study.settings["env.name"]}
        before = _played(study, own, out / "start")
        after = _played(study, own | {"model.name": summary.model}, out / "end")
        successes = summarise(before).success or 0.0, summarise(after).success or 0.0
        return Outcome(*successes, after, played, changes, steps, {IN_ITS_OWN: summary.after.success or 0.0})
    successes = summary.before.success or 0.0, summary.after.success or 0.0
    if study.headline:
        measures["Held-out success"] = successes[1]
        successes = study.headline.before_and_after(folder)
    if study.findings:
        named = {finding.id for finding in diagnose(folder.path).findings}
        measures |= {f"Doctor names `{name}`": float(name in named) for name in study.findings}
    return Outcome(*successes, folder.episodes("after") or [], played, changes, steps, measures)


def frozen(study: Study, arm: str, settings: Settings, out: Path) -> Outcome:
    """`before` is of the study's own harness, and `after` of the arm's."""
    own = {**{key: settings[key] for key in settings if key not in study.arms[arm]}, **study.settings}
    changes = dict[str, Any]()
    searched = 0
    rival = study.rivals.get(arm)
    if rival:
        keys, searched = contest(rival, load_recipe(study.recipe, settings))
        changes = json.loads(json.dumps({f"harness.{key}": value for key, value in keys.items()}))
    elif evolves(settings):
        evolution = evolve(study.recipe, overrides=settings, out=out)
        changes = evolution.changes
        searched = evolution.rollouts
    final = {**settings, **changes}
    before = _played(study, own, out / "before")
    after = before if final == own or (searched and not changes) else _played(study, final, out / RUN)
    # A harness that solves the task in the model's place would do so for a policy that reads nothing.
    measures = {BLIND: max(floors(load_recipe(study.recipe, final)).values())} if study.searches else {}
    successes = summarise(before).success or 0.0, summarise(after).success or 0.0
    return Outcome(*successes, after, searched, changes, measures=measures)


def _played(study: Study, settings: Settings, out: Path) -> list[Episode]:
    """The held-out tasks, unless an evolution has left them there."""
    if not out.exists():
        evaluate(study.recipe, overrides=settings, out=out)
    return penalize_harness_failures(RunFolder(out).episodes("model") or [])
