"""Evo-Bench: choosing sensitive tasks, and scoring an evolver on them."""

import json
import random

import numpy
import pytest

from sapwood import InputError
from sapwood.evolve import evolve
from sapwood.evolve.bench.sensitivity import sensitivities, stratified_split
from tests.support.parts import PARTS, learns_from_examples
from tests.support.server import serving


def test_sensitivity_is_the_correlation_with_the_other_tasks():
    table = numpy.random.default_rng(0).integers(0, 2, (40, 8)).astype(float)
    table[0] = 1
    scores = {str(n): list(row) for n, row in enumerate(table)}
    sensitivity = sensitivities(scores)
    assert sensitivity["0"] == 0
    assert sensitivity["1"] == pytest.approx(
        numpy.corrcoef(table[1], numpy.delete(table, 1, 0).mean(0))[0, 1]
    )
    visible, hidden = stratified_split(scores, 1, 0.5, random.Random(0))
    assert sorted(visible + hidden) == sorted(task for task in scores if sensitivity[task] > 0)
    assert abs(len(visible) - len(hidden)) <= 1


BENCH = {
    "reference": {"worked": [["train-0", "0"]] * 2},
    "harnesses": 5,
    "keep": 1,
    "repeats": 2,
    "tasks": 60,
}


@pytest.mark.parametrize("evolver", [None, f"{PARTS}:greedy_evolver"])
@pytest.mark.integration
def test_an_evolver_is_scored_on_hidden_sensitive_tasks(frozen, tmp_path, monkeypatch, evolver):
    monkeypatch.setenv("SEEN", str(tmp_path / "seen"))
    changes = {"bench": BENCH | {"evolver": evolver}, "evolve.rollouts": 200}
    with serving(learns_from_examples) as server:
        result = evolve(frozen(server), out=tmp_path / "e", overrides=changes)
        count = len(server.requests)
        again = evolve(frozen(server), out=tmp_path / "e", overrides=changes, resume=True)
        assert again.bench == result.bench and len(server.requests) == count
    ids = json.loads((tmp_path / "e/splits.json").read_text())["ids"]
    report = result.bench
    assert all(int(name.partition("-")[2]) % 5 for name in ids["test"])  # the others are always solved
    assert (result.before.success, report.noise, report.hidden) == (0, 0, len(ids["test"]))
    assert report.over_start.mean == result.after.success > report.reference.success > 0
    assert result.rollouts <= 200 and 0 < report.anytime <= 1
    assert not evolver or (tmp_path / "seen").read_text() == str(report.visible)


def test_a_harness_gains_nothing_by_failing_on_hard_tasks(frozen, tmp_path):
    changes = {"bench": BENCH | {"evolver": f"{PARTS}:evasive_evolver"}, "evolve.code": True}
    with serving(learns_from_examples) as server:
        result = evolve(
            frozen(server), out=tmp_path / "e", overrides=changes | {"rollout.retries": 0, "bench.tasks": 30}
        )
    assert result.after.unscored == 0 and result.bench.over_start.mean == result.after.success < 0.8


def test_an_evolver_cannot_bring_in_the_verifier(frozen, tmp_path):
    with serving(learns_from_examples) as server, pytest.raises(InputError, match=r"harness\.feedback"):
        evolve(
            frozen(server),
            out=tmp_path / "e",
            overrides={"bench": BENCH | {"evolver": f"{PARTS}:cheating_evolver"}},
        )
