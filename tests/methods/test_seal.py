"""SEAL's labels, weights and guidelines. The figures were worked out from the method's formulas."""

from dataclasses import replace

import pytest

from sapwood import InputError, Score
from sapwood.config.loader import load_recipe
from sapwood.methods.seal import GUIDELINES, Seal, label_of
from sapwood.rollout.harnesses import local_harness
from sapwood.rollout.runner import Runner
from sapwood.rollout.task_order import TaskDataset, evaluation_requests
from sapwood.runtime.examples import play_solution
from sapwood.runtime.lifecycle import open_run
from sapwood.train import dry_run, train
from tests.support.chat import METHODS, Scripted, episode_of, tokenizer_for
from tests.support.runs import all_episodes, metrics_of


@pytest.fixture(scope="module")
def directory():
    with open_run(load_recipe("quickstart", {"harness.max_turn_tokens": 32})) as run:
        yield run


@pytest.mark.parametrize(
    ("replies", "label"),
    [
        (["search {0[name]}", "search {1[name]}", "answer {1[city]}"], "pass"),
        (["hello"], "empty_turn_model_response"),
        (["answer Nowhere"], "instance_mismatch"),
        (["search {0[name]}", "answer {0[city]}"], "response_mismatch"),
        (["search {0[name]}", "search {1[name]}", "answer {0[city]}"], "state_mismatch"),
    ],
)
def test_a_label_comes_from_what_was_called_and_seen(directory, replies, label):
    (loaded_env,), recipe = directory.envs, directory.recipe
    task = loaded_env.tasks.tasks[0]
    sampler = Scripted([reply.format(*task.data["people"]) for reply in replies])
    harness = local_harness(loaded_env, recipe.harness, tokenizer_for("qwen2_5"), sampler, 4096)
    runner = Runner({"": harness}, directory.pools, recipe.rollout)
    (episode,) = directory.wait(
        runner.play_evaluation(evaluation_requests([TaskDataset([task])], seed=0), 1.0)
    )
    reference = directory.wait(play_solution(loaded_env, task))
    assert label_of(episode, reference, harness) == label
    assert label_of(episode, replace(reference, score=Score(0)), harness) is None
    assert label_of(replace(episode, score=None), reference, harness) is None
    called_nothing = replace(reference, exchanges=[])
    assert (label_of(episode, called_nothing, harness) == "spurious_tool_call") == (replies != ["hello"])


def labelled(**counts):
    episode = episode_of(0)
    return [
        replace(episode, label=label.rstrip("_"), score=Score(float(label == "pass_")))
        for label, count in counts.items()
        for _ in range(count)
    ]


def test_a_weight_moves_a_quarter_of_the_way_to_its_clipped_target():
    seal = Seal()
    seal.update(labelled(state_mismatch=16, empty_turn_model_response=40, pass_=8))
    # 1 + 1/4 * 1/2, and 1.5 * (1 + 5/8), which is clipped to 2
    assert seal.weights["state_mismatch"] == 0.75 + 0.25 * 1.125
    assert seal.weights["empty_turn_model_response"] == 0.75 * 1.5 + 0.25 * 2
    assert (seal.weights["pass"], seal.weights["instance_mismatch"]) == (1, pytest.approx(0.6))


def test_guidelines_are_for_failures_that_are_many_and_common():
    seal = Seal()
    seal.update(
        labelled(
            state_mismatch=30, response_mismatch=50, instance_mismatch=9, spurious_tool_call=7, pass_=900
        )
    )
    assert seal.costliest_failures() == ["response_mismatch", "state_mismatch"]


def test_a_run_weighs_by_label_and_has_guidelines_in_training_alone(lock, tmp_path):
    out = tmp_path / "run"
    train(lock, out=out, overrides={"algorithm.plan": "seal", "steps": 2})
    first, *_, last = all_episodes(out)
    guideline = GUIDELINES[last.label]
    assert [guideline in e.turns[0].observation[0].text for e in (first, last)] == [False, True]
    assert last.turns[0].weight == metrics_of(out)[1][f"label_weights/{last.label}"] > 0.9
    assert guideline not in (out / "episodes/after.jsonl").read_text()


def test_it_needs_reference_solutions(recipe):
    for env, message in [({}, "has none"), ({"env.name": f"{METHODS}:Mailer"}, "irreversible tool send")]:
        with pytest.raises(InputError, match=message):
            dry_run(recipe, overrides=env | {"algorithm.plan": "seal"})
