"""Algorithms as a whole: every name runs and resumes, pieces combine, and a user's own plug in."""

import logging

import pytest
import torch
from safetensors.torch import load_file

from sapwood import InputError, RunError
from sapwood.config.loader import load_recipe
from sapwood.runs.folder import RunFolder
from sapwood.train import dry_run, train
from tests.support.chat import ENVS, METHODS
from tests.support.runs import at_step, history_of, metrics_of
from tests.support.training import COMPLETE_PRESETS

SMALL = {"env.name": f"{METHODS}:Guided", "harness.max_turns": 3, "eval.tasks": 0, "critic.warmup_steps": 1}
STAGED = [{"steps": 1, "algorithm": {"name": "sft"}, "learner": {"lr": 0.01}}]


def weights_of(out):
    return load_file(out / "model" / "model.safetensors")


def stop():
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    "overrides",
    [
        *({"algorithm.name": name} for name in COMPLETE_PRESETS),
        {"algorithm.credit": f"{METHODS}:Counting"},
        {"algorithm.auxiliary": "transitions", "algorithm.auxiliary_every": 2},
        {"stages": STAGED, "algorithm.kl": 0.5},
        {"stages": STAGED, "algorithm.name": "ppo", "algorithm.kl": 0.5, "model.lora_rank": 2},
        {"algorithm.name": "ppo", "algorithm.group_size": 1, "learner.gradient_checkpointing": True},
    ],
    ids=lambda overrides: "-".join(str(value)[-12:] for value in overrides.values()),
)
def test_it_changes_the_weights_and_resumes_as_if_unbroken(recipe, toy_model, tmp_path, overrides):
    whole, broken, overrides = tmp_path / "whole", tmp_path / "broken", SMALL | overrides
    train(recipe, overrides=overrides, out=whole)
    with pytest.raises(KeyboardInterrupt):
        train(recipe, overrides=overrides, out=broken, on_step=at_step(3, stop))
    train(broken / "recipe.yaml", out=broken, resume=True)
    assert history_of(broken) == history_of(whole)
    for key in ("loss", "kl", "critic/loss"):
        assert metrics_of(broken)[-1].get(key) == pytest.approx(metrics_of(whole)[-1].get(key), abs=1e-4)
    start, ours, theirs = load_file(toy_model / "model.safetensors"), weights_of(whole), weights_of(broken)
    moved, apart = (sum((ours[name] - other[name]).norm() for name in ours) for other in (start, theirs))
    assert apart < moved / 100
    assert all((line["logprob_gap/max"] or 0) < 1e-3 for line in metrics_of(whole))


def test_an_outage_leaves_no_mark_on_a_plans_state_or_the_weights(recipe, tmp_path):
    outage = tmp_path / "outage"
    env = {
        "env": {"name": f"{METHODS}:Unsteady", "outage": str(outage)},
        "eval.tasks": 0,
    }
    method = {
        "algorithm.name": "canopy",
        "algorithm.auxiliary": "transitions",
        "algorithm.auxiliary_every": 1,
    }
    train(recipe, overrides=env | method, out=tmp_path / "whole")
    with pytest.raises(RunError, match="could be scored"):
        train(recipe, overrides=env | method, out=tmp_path / "broken", on_step=at_step(1, outage.touch))
    outage.unlink()
    train(recipe, overrides=env | method, out=tmp_path / "broken", resume=True)
    assert history_of(tmp_path / "broken") == history_of(tmp_path / "whole")


def test_a_run_whose_plan_keeps_nothing_says_so(recipe, tmp_path, caplog):
    hopeless = {"env.name": f"{METHODS}:Careless", "reward.process": f"{METHODS}:by_length", "steps": 5}
    train(recipe, overrides=SMALL | hopeless | {"algorithm.name": "grpo_roc"}, out=tmp_path / "run")
    assert "nothing has reached an update" in caplog.text


def test_a_critic_warms_up_alone_and_comes_to_explain_the_returns(recipe, toy_model, tmp_path, caplog):
    learnable = {"env.name": f"{METHODS}:Counter", "reward.process": f"{METHODS}:first_turn"}
    critic = {"critic": {"warmup_steps": 12, "epochs": 4}, "env.channels.process": 3, "steps": 12}
    train(recipe, overrides=SMALL | learnable | critic | {"algorithm.name": "ppo"}, out=tmp_path / "run")
    explained = [line["critic/explained_variance"] for line in metrics_of(tmp_path / "run")]
    assert explained[0] == pytest.approx(0) and max(explained[-3:]) > 0.5
    torch.testing.assert_close(weights_of(tmp_path / "run"), load_file(toy_model / "model.safetensors"))
    assert "warm-up takes all 12 steps" in caplog.text


def test_another_name_brings_its_own_settings_and_keeps_the_budget(recipe, tmp_path):
    train(recipe, overrides=SMALL | {"algorithm.name": "dapo", "steps": 1}, out=tmp_path / "run")
    switched = load_recipe(tmp_path / "run" / "recipe.yaml", {"algorithm.name": "rloo"}).algorithm
    assert switched == load_recipe(recipe, {"algorithm.name": "rloo"}).algorithm
    assert (switched.plan, switched.clip_high, switched.group_size) == ("groups", None, 4)
    assert load_recipe("quickstart", {"algorithm.name": "grpo"}).algorithm.divide_by_std
    assert load_recipe("tapo", {"algorithm.name": "gigpo"}).algorithm.auxiliary == "transitions"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"algorithm.name": "gigp"}, r"no algorithm gigp. Did you mean gigpo\?$"),
        ({"algorithm.credit": "rlo"}, "Did you mean rloo"),
        ({"algorithm.name": "rloo", "algorithm.group_size": 1}, "group_size to 2 or more"),
        ({"algorithm.credit": "tree"}, "set algorithm.plan=tree"),
        ({"algorithm.loss": "dpo"}, "set algorithm.credit=pairs"),
        ({"algorithm.name": "sft", "algorithm.loss": "clip"}, "the model's own samples"),
        ({"algorithm.name": "eto", "algorithm.credit": "gae", "algorithm.loss": "likelihood"}, "own samples"),
        ({"algorithm.name": "dpo", "algorithm.plan": "demonstrations"}, "file of preferences"),
        ({"algorithm.name": "tree_grpo", "algorithm.trees": 3}, "more than 4 leaves"),
        ({"algorithm.minibatches": 3}, "whole groups"),
        ({"algorithm.name": "sft"}, r"Define reference\(task\)"),
        ({"algorithm.credit": f"{METHODS}:misspelt"}, "takes gama.*Did you mean gamma"),
        ({"algorithm.credit": f"{METHODS}:Undeclared"}, "a dataclass"),
        ({"reward.rubric": ["It is polite."]}, "set reward.judge"),
        ({"reward.process": "rule"}, "file.py:name"),
        ({"stages": [{"steps": 9}]}, "more than steps=4"),
        ({"stages": [{"steps": 1, "algorithm": {"los": "dpo"}}]}, "stages.0: .*Did you mean algorithm.loss"),
        ({"stages": [{"steps": 1, "algoritm": {}}]}, "Did you mean algorithm"),
        ({"stages": [{"steps": 0.8}, {"steps": 0.8, "algorithm": "sft"}]}, "lower stages.1.steps"),
        ({"reward.assertion_scale": 3, "algorithm.separate_channels": True}, "weighed apart"),
        ({"reward.assertion_scale": 3, "algorithm.name": "signbalance"}, "success alone"),
        ({"critic.warmup_steps": "epochs"}, "or epoch"),
        ({"stages.1.steps": 2}, "has 0 stages"),
    ],
)
def test_what_means_nothing_is_refused_before_a_model_loads(recipe, overrides, message):
    with pytest.raises(InputError, match=message):
        dry_run(recipe, overrides=overrides | {"model.name": "no/such-model"})


def test_an_option_that_nothing_reads_is_named(recipe, caplog):
    with caplog.at_level(logging.WARNING):
        for name in COMPLETE_PRESETS:
            dry_run(recipe, overrides={"env.name": SMALL["env.name"], "algorithm.name": name})
        assert not caplog.text
        dry_run(recipe, overrides={"algorithm.gamma": 0.9, "critic.lr": 0.1})
    assert "algorithm.gamma has no effect" in caplog.text and "[critic] has no effect" in caplog.text


@pytest.mark.parametrize(
    ("key", "name", "message"),
    [
        ("credit", "crashes", r"raised KeyError: 'rank' \(methods.py, line \d+\)"),
        ("credit", "too_few", "one for each of its 9 sampled tokens"),
        ("credit", "not_a_number", "finite number"),
        ("credit", "bare_numbers", "Credited objects"),
        ("credit", "by_turn_returns", "`returns` for each sampled token"),
        ("credit", "notes_a_word", "ValueError"),
        ("loss", "summed", "a loss for each token"),
        ("plan", "bare_numbers", "async def"),
    ],
)
def test_a_users_faulty_piece_is_named(recipe, tmp_path, key, name, message):
    with pytest.raises(RunError, match=f"algorithm.{key}: .*:{name} .*{message}") as caught:
        train(recipe, overrides=SMALL | {f"algorithm.{key}": f"{METHODS}:{name}"}, out=tmp_path / "run")
    assert caught.value.part == "algorithm"


def test_shuffled_rewards_change_the_update_and_not_the_record(recipe, tmp_path):
    for name, shuffled in (("true", False), ("shuffled", True)):
        train(
            recipe, overrides=SMALL | {"steps": 1, "algorithm.shuffle_rewards": shuffled}, out=tmp_path / name
        )
    true, shuffled = (RunFolder(tmp_path / name).episodes("step-000001") for name in ("true", "shuffled"))
    assert [episode.score for episode in true] == [episode.score for episode in shuffled]
    assert (
        abs(metrics_of(tmp_path / "true")[0]["grad_norm"] - metrics_of(tmp_path / "shuffled")[0]["grad_norm"])
        > 1e-3
    )


def test_an_unscored_episode_is_in_neither_the_baseline_nor_the_loss(recipe, tmp_path):
    rationed = {"env.name": f"{ENVS}:Rationed", "rollout.retries": 0, "algorithm.group_size": 16, "steps": 1}
    train(recipe, overrides=rationed | {"eval.tasks": 0, "algorithm.tasks_per_step": 1}, out=tmp_path / "run")
    (line,) = metrics_of(tmp_path / "run")
    assert (line["episodes/unscored"], line["episodes/credited"], line["grad_norm"]) == (14, 2, 0)
