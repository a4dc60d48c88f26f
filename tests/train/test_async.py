"""Play that goes on through updates, and what corrects for it."""

import json
import random
from concurrent.futures import Future
from dataclasses import replace

import pytest
import torch

from sapwood import Group, InputError
from sapwood.config.loader import load_recipe
from sapwood.config.settings import LearnerSettings
from sapwood.config.stages import stages_of
from sapwood.core.background import BackgroundLoop
from sapwood.core.episode import Row
from sapwood.learn.learner import Learner
from sapwood.learn.objective import Objective, Tokens, importance_weights
from sapwood.methods.sao import gated
from sapwood.model.sampler import LocalSampler
from sapwood.model.scalar import ScalarModel
from sapwood.model.tree_decoder import TreeDecoder
from sapwood.train import train
from sapwood.train.buffer import RolloutBatch, RolloutBuffer
from tests.methods.test_losses import assert_matches
from tests.support.chat import ENVS, METHODS, episode_of
from tests.support.models import gradient_of, policy_of, random_rows, relative_error
from tests.support.runs import all_episodes, largest_gap, metrics_of
from tests.support.sampling import request
from tests.support.training import credit
from tests.support.vectors import near, vectors

STALE = {"algorithm.staleness": 2, "steps": 6}


@vectors("sao_dis_loss")
def test_the_gate_of_sao(inputs, expected):
    assert_matches(inputs, expected, gated)


@vectors("truncated_is")
def test_truncated_importance_weights(inputs, expected):
    mask = torch.tensor(inputs["mask"]).bool()
    old, drawn = (torch.tensor(inputs[key]).float()[mask] for key in ("trainer_old_logp", "sampler_logp"))
    episodes = mask.nonzero()[:, 0]
    tokens = Tokens(old, old, old, episodes, episodes, drawn)
    ours = importance_weights(tokens, inputs["cap"], by_episode=inputs["level"] == "sequence")
    assert ours.tolist() == near(torch.tensor(expected["weights"])[mask].tolist())


def test_sao_looks_further_in_a_longer_episode_and_its_critic_learns_whole_returns():
    short, long = episode_of(1, id="s"), episode_of(1, id="l", replies=[[5, 6], [7, 8]])
    first, second = credit("sao", [short, long], values={"s": [0.2, 0.6], "l": [0.5] * 4}, whiten=False)
    assert first.advantage == near([0.4 + 2 / 3 * 0.4, 0.4])
    assert second.advantage == near([0.5 * (5 / 6) ** n for n in (3, 2, 1, 0)])
    assert (first.returns, second.returns) == (near([1, 1]), near([1] * 4))


@pytest.mark.parametrize(
    "overrides",
    [{"algorithm.name": "sao"}, {"stages": [{"steps": 12, "algorithm": "sao"}]}],
    ids=["run", "stage"],
)
def test_sao_brings_its_critics_schedule_and_keeps_the_budget(overrides):
    recipe = stages_of(load_recipe("quickstart", overrides | {"critic.epochs": 3}))[0].recipe
    assert (recipe.algorithm.tasks_per_step, recipe.algorithm.group_size) == (32, 1)
    assert dict(recipe.critic).items() >= {"warmup_steps": 10, "freeze_attention": True, "epochs": 3}.items()


def test_naming_sao_again_changes_nothing(tmp_path):
    path = tmp_path / "r.toml"
    path.write_text("model = 'tiny'\nenv = 'directory'\nalgorithm = { name = 'sao', tasks_per_step = 16 }")
    assert load_recipe(path, {"algorithm.name": "sao"}) == load_recipe(path)


def test_a_critic_with_frozen_attention_leaves_the_policy_its_own():
    policy = policy_of()
    names = " ".join(ScalarModel(policy.network, 1e-3, freeze_attention=True).trained)
    assert "mlp" in names and "self_attn" not in names and "self_attn" in " ".join(policy.trained)


def test_importance_weights_scale_the_gradient_and_stale_tokens_show_no_gap():
    policy, rows, gradients = policy_of(), random_rows(0), []
    learner = Learner(policy, LearnerSettings())
    for entry in rows:
        entry.row.sampler_logprobs = (policy.network.logprobs([entry.row], 1.0)[0] - 5).tolist()
        entry.row.versions = [-1] * len(entry.row.sampled)
    for importance in ("none", "token"):
        measures = learner.backward(rows, Objective(importance=importance, importance_cap=3))
        gradients.append(gradient_of(policy.network.model).clone())
    assert relative_error(gradients[1], 3 * gradients[0]) < 1e-5 and measures.logprob_gaps == []


def test_a_reply_goes_on_under_new_weights_and_each_token_says_which(monkeypatch):
    policy, loop, pause, passes = policy_of(), BackgroundLoop(), Future(), []

    def advance(decoder, advance=TreeDecoder.advance):
        passes.append(advance(decoder))
        if len(passes) == 3:
            pause.set_result(None)
        return passes[-1]

    monkeypatch.setattr(TreeDecoder, "advance", advance)
    sampler, asked, old = (
        LocalSampler(policy),
        replace(request(max_tokens=8), stop_ids=frozenset()),
        policy_of(),
    )
    reply = loop.submit(sampler.sample(asked))
    sampler.sample_until_done(pause)
    Learner(policy, LearnerSettings()).learn([random_rows(0)], 1e-2)
    sample = sampler.sample_until_done(reply)
    loop.close()
    row = Row([*asked.context, *sample.ids], [len(asked.context) + n for n in range(8)])
    before, after = (model.network.logprobs([row], asked.temperature)[0].tolist() for model in (old, policy))
    assert sample.versions == (0,) * 3 + (1,) * 5
    assert sample.logprobs == pytest.approx(before[:3] + after[3:], abs=1e-4) != before


@pytest.mark.parametrize("seed", range(10))
def test_the_buffer_gives_out_nothing_too_old_or_twice_and_counts_the_rest(seed):
    rng, version, put, taken, dropped = random.Random(seed), 0, 0, [], 0
    bound = rng.randrange(3)
    buffer = RolloutBuffer(bound)
    for _ in range(30):
        version = version + 2 * rng.randrange(2)
        buffer.advance(version)
        while len(buffer) < 2 or rng.random() < 0.5:
            put = put + 1
            episode = episode_of(0, id=str(put))
            turn = replace(episode.turns[0], policy_version=max(0, version - 2 * rng.randrange(4)))
            episode = replace(episode, turns=(turn,))
            buffer.put(RolloutBatch([episode], [Group(episode.id, (episode,))]))
        batch = buffer.take(2)
        taken, dropped = (
            taken + [episode.id for episode in batch.episodes],
            dropped + batch.metrics["dropped/stale"],
        )
        assert all(version - episode.turns[0].policy_version <= 2 * bound for episode in batch.episodes)
    assert len(set(taken)) == len(taken) == 60 == put - dropped - len(buffer)


@pytest.mark.parametrize("name", ["grpo", "sao", "tree_grpo", "dapo"])
def test_a_stale_run_keeps_its_bound_and_its_groups_whole(recipe, tmp_path, name):
    train(recipe, out=tmp_path / "run", overrides=STALE | {"algorithm.name": name, "critic.warmup_steps": 0})
    lines, played = metrics_of(tmp_path / "run"), all_episodes(tmp_path / "run")
    assert 0 < max(line["staleness/max"] for line in lines) <= 2
    assert len({episode.id for episode in played}) == len(played)
    assert all(line["episodes/count"] == line["groups/count"] * (1 if name == "sao" else 4) for line in lines)
    assert largest_gap(tmp_path / "run") < 1e-3
    assert any("update/importance" in line for line in lines) == (name != "sao")


@pytest.mark.parametrize("overdue", ["drop", "wait"])
def test_a_task_that_is_too_slow_is_dropped_or_waited_for(recipe, tmp_path, overdue):
    file, seconds = tmp_path / "slow", 600 if overdue == "drop" else 1.5
    slow = {
        "env.name": f"{ENVS}:Straggler",
        "env.slowest": str(file),
        "env.seconds": seconds,
        "eval.tasks": 0,
    }
    train(recipe, out=tmp_path / "run", overrides=STALE | slow | {"algorithm.overdue": overdue})
    played = {episode.task.id for episode in all_episodes(tmp_path / "run")}
    dropped = sum(line["dropped/overdue"] for line in metrics_of(tmp_path / "run"))
    assert (file.read_text() in played, dropped > 0) == (overdue == "wait", overdue == "drop")


def test_a_resumed_stale_run_plays_no_task_twice(recipe, tmp_path):
    train(recipe, out=tmp_path / "run", overrides=STALE | {"steps": 2})
    dealt = json.loads((tmp_path / "run/checkpoints/step-000002/state.json").read_text())["dealt"]
    train(recipe, out=tmp_path / "run", overrides=STALE | {"steps": 4}, resume=True)
    ids = [episode.id for episode in all_episodes(tmp_path / "run")]
    assert len(set(ids)) == len(ids) == 32
    assert min(int(name.partition(".")[0]) for name in ids[16:]) > dealt > 4


def test_a_plan_that_cannot_go_task_by_task_is_refused(recipe, tmp_path):
    (tmp_path / "plan.py").write_text("async def whole(table): return []")
    for plan, message in [("adaptive", "whole step"), (f"{tmp_path}/plan.py:whole", "tasks_per_step")]:
        with pytest.raises(InputError, match=message):
            train(recipe, out=tmp_path / "run", overrides=STALE | {"algorithm.plan": plan})


def test_a_reply_that_crashes_the_verifier_is_trained_as_a_failure_though_it_was_played_alone(
    recipe, tmp_path
):
    algorithm = {"name": "reinforce", "staleness": 1, "tasks_per_step": 12, "group_size": 1}
    overrides = {"env.name": f"{METHODS}:Brittle", "algorithm": algorithm, "steps": 1, "eval.tasks": 0}
    train(recipe, overrides=overrides, out=tmp_path / "run")
    (line,) = metrics_of(tmp_path / "run")
    assert 0 < line["episodes/verifier_errors"] < 12
    assert (line["episodes/unscored"], line["episodes/credited"]) == (0, 12)
