"""The harness's parts in whole runs: their settings, their training and their evaluation."""

import json

import pytest

from sapwood import InputError
from sapwood.doctor import diagnose
from sapwood.runs.folder import RunFolder
from sapwood.train import dry_run, evaluate, train
from tests.support.chat import ENVS, tokenizer_for
from tests.support.parts import PARTS, learns_from_examples
from tests.support.runs import largest_gap, metrics_of
from tests.support.server import serving


@pytest.mark.parametrize(
    ("harness", "message"),
    [
        ({"observation_format": "{observation} {goal}"}, "no field goal"),
        ({"observation_format": "{task}"}, "would hide"),
        ({"observation_edits": [["(", ""]]}, "no regular expression"),
        ({"observation_edits": [["a", r"\2"]]}, "observation_edits"),
        ({"observation_edits": [["(a{999}){999}", ""]]}, "counted repeats"),
        ({"worked": [["a question"]]}, "in pairs"),
        ({"tools": {"serch": "x"}}, "Did you mean search"),
        ({"approve": ["answer"]}, "at the terminal, and there is none"),
        ({"guards": [{"on": "input", "patern": "x"}]}, "Did you mean pattern"),
        ({"guards": [{"on": "input", "function": f"{PARTS}:vague"}]}, r"function of \(text\)"),
        ({"approve": ["answer"], "search": "lats"}, "irreversible tool answer"),
        ({"code": "def edit(text): return 1 / 0"}, "ZeroDivisionError"),
        ({"memory": "rewrite", "max_context_tokens": 100}, "lower harness.chunk_tokens"),
    ],
)
def test_a_bad_part_is_refused_before_any_work(harness, message):
    with pytest.raises(InputError, match=message):
        dry_run("quickstart", overrides={"harness": harness})


@pytest.mark.parametrize(
    ("harness", "algorithm"),
    [
        ({"search": "lats", "attempts": 2, "branches": 2, "context": "window", "retries": 1}, "grpo"),
        ({"plan_tokens": 3, "context": "summary", "max_turns": 3}, "tree_grpo"),
        ({"memory": "rewrite", "memory_tokens": 3, "worked": [["a", "b"]], "search": "reflexion"}, "gigpo"),
    ],
)
def test_parts_combine_in_training(recipe, tmp_path, harness, algorithm):
    changes = {"steps": 1, "eval.tasks": 1, "algorithm.name": algorithm, "algorithm.group_size": 4}
    train(
        recipe,
        out=tmp_path / "run",
        overrides=changes | {"harness": harness | {"window": 1, "aside_tokens": 3}},
    )
    assert largest_gap(tmp_path / "run") < 1e-3 and metrics_of(tmp_path / "run")[0]["grad_norm"] > 0
    episodes = RunFolder(tmp_path / "run").episodes(1)
    assert {turn.purpose for episode in episodes for turn in episode.turns} > {"action"}


def test_one_role_can_be_trained_alone(recipe, tmp_path):
    changes = {"steps": 1, "eval.tasks": 0, "harness.plan_tokens": 3, "reward.only_for": ["plan"]}
    train(recipe, out=tmp_path / "run", overrides=changes)
    lines = RunFolder(tmp_path / "run").episodes_path(1).read_text().splitlines()
    plans, *actions = zip(*(json.loads(line)["advantages"] for line in lines), strict=True)
    assert any(plans) and not any(map(any, actions))


def test_a_demonstration_is_cut_to_the_window(recipe, tmp_path):
    harness = {"context": "window", "window": 1, "max_turns": 3}
    changes = {"steps": 1, "eval.tasks": 0, "env.name": f"{PARTS}:Safe", "algorithm.name": "sft"}
    train(recipe, out=tmp_path / "run", overrides=changes | {"harness": harness})
    last = tokenizer_for("qwen2_5").decode(RunFolder(tmp_path / "run").episodes(1)[0].rows()[-1].ids)
    assert "typed ba<" in last and "typed b<" not in last


def test_the_spread_of_harnesses_reaches_the_doctor(tmp_path):
    harnesses = {"taught": {"worked": [["train-0", "0"]] * 3}, "terse": {"instructions": "Go."}}
    with serving(learns_from_examples) as server:
        changes = {"model.url": server.url, "env.name": f"{PARTS}:Doubling", "eval.harnesses": harnesses}
        report = evaluate(ENVS.with_name("bare.toml"), overrides=changes, out=tmp_path / "e")
    assert report.spread == pytest.approx(0.6) and report.harnesses["terse"].gain.mean == 0
    (finding,) = (
        finding for finding in diagnose(tmp_path / "e").findings if finding.id == "harness_sensitivity"
    )
    assert "taught solves 60 points" in finding.evidence
