"""The runner of studies, for arms that train nothing."""

from dataclasses import replace

import pytest

from benchmarks.floors import floors
from benchmarks.study.arms import frozen
from benchmarks.study.design import Results, Run, Study
from benchmarks.study.report import finished, table
from benchmarks.study.rivals import best_of_random_edits, gepa
from benchmarks.study.running import Job
from benchmarks.study.studies import STUDIES
from sapwood.config.loader import load_recipe
from tests.support.parts import PARTS, learns_from_examples
from tests.support.server import serving


def heeds_advice(request):
    """It also doubles every number if it is told to, as it tells GEPA to."""
    first, last = request["messages"][0]["content"], request["messages"][-1]["content"]
    if "write a new instruction" in last:
        return "```\nDouble it.\n```"
    return str(2 * int(last.rpartition("-")[2])) if "Double" in first else learns_from_examples(request)


@pytest.mark.parametrize(
    ("rival", "part"), [(gepa, "instructions"), (best_of_random_edits, "worked"), (None, "worked")]
)
@pytest.mark.integration
def test_each_evolver_gains_within_the_same_budget(rival, part, tmp_path):
    with serving(heeds_advice) as server:
        model = {"name": "m", "url": server.url}
        settings = {"env.name": f"{PARTS}:Counting", "harness.allowed_actions": False, "model": model}
        settings |= {"evolve.model": model, "evolve.ranking_tasks": 10}
        settings |= {"evolve.rollouts": 240, "evolve.pairs": 20}
        arms, rivals = {"arm": {} if rival else {"evolve.proposer": "hsi"}}, {"arm": rival} if rival else {}
        study = Study("any", "hsi", settings, arms, None, frozen=True, rivals=rivals)
        outcome = frozen(study, "arm", Job(study, "arm", 0, {}).settings, tmp_path)
    assert outcome.before == pytest.approx(0.2) and outcome.after >= 0.6
    assert f"harness.{part}" in outcome.changes and 100 < outcome.episodes <= 240


def test_an_arm_that_lacks_a_seed_is_named_and_not_scored():
    study = Study("any", "hsi", {}, {"whole": {}, "partial": {}}, None, seeds=range(2))
    scores = [("whole", 0, 0.1, 0.4), ("whole", 1, 0.1, 0.6), ("partial", 0, 0.7, 0.9)]
    runs = [Run(arm, seed, {}, "", before, after, {}, {}, 0, 0) for arm, seed, before, after in scores]
    results = Results(floors={"best constant": 0.0}, runs=runs)
    text = table(study, results)
    assert "| whole | 0.50 |" in text and "| partial" not in text
    assert "scores 0.10" in text and "Not run in every seed: partial." in text
    assert not finished(replace(study, baseline="partial"), results)


def test_a_blind_policy_gets_the_help_of_the_rule_on_repeats():
    def blind(repeats):
        settings = {"env.name": f"{PARTS}:Safe", "env.code": "ab", "harness.repeats": repeats}
        return floors(load_recipe("hsi", settings))["best constant"]

    assert (blind("allow"), blind("never")) == (0, 1)


@pytest.mark.parametrize("study", STUDIES.values(), ids=STUDIES)
def test_a_studys_arms_are_recipes_and_all_differ(study):
    assert len({Job(study, arm, 0, {}).digest for arm in study.arms}) == len(study.arms)
