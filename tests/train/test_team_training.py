"""Training a team: whose weights each role trains, and what a team cannot use."""

import json
import math
from dataclasses import replace
from statistics import fmean

import pytest
import torch
from safetensors.torch import load_file

from sapwood import InputError, RunError
from sapwood.config.loader import load_recipe
from sapwood.config.models import ModelSettings
from sapwood.core.episode import Group
from sapwood.core.players import split_by_player
from sapwood.doctor import diagnose
from sapwood.evolve import evolve
from sapwood.model.policy import load_policy
from sapwood.runs.folder import RunFolder
from sapwood.runtime.lifecycle import open_run
from sapwood.runtime.models import open_agent
from sapwood.runtime.placement import placed_agent
from sapwood.serve import serve
from sapwood.train import dry_run, evaluate, train
from sapwood.train.stage_learner import SHARED
from sapwood.train.trainable import trainable_groups
from tests.support.chat import ENVS
from tests.support.runs import at_step, history_of, largest_gap, metrics_of
from tests.support.server import serving
from tests.support.teams import TEAMS
from tests.support.training import learn_from, state_of


@pytest.fixture
def coins(recipe):
    text = recipe.read_text().replace(f"{ENVS}:Parity", f"{TEAMS}:Coins").replace("steps = 4", "steps = 2")
    recipe.write_text(text.replace("max_turn_tokens = 3", "max_turn_tokens = 8, allowed_actions = true"))
    return recipe


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"roles.od.weights": "own"}, "roles.od is no role of the environment. Did you mean odd"),
        ({"roles.odd.weight": "own"}, "unknown key roles.odd.weight. Did you mean weights"),
        ({"roles.odd": "frozen"}, "such as roles.odd.weights"),
        ({"roles.odd.harness.max_turn": 1}, "roles.odd.harness: unknown key"),
        ({"roles.odd.lr": 0.1}, "roles.odd.lr is for weights that the role trains apart"),
        ({"roles.odd": {"weights": "own", "model": {"name": "m", "url": "http://x"}}}, "cannot be trained"),
        ({"roles.odd.weights": "frozen", "roles.even.weights": "frozen"}, "Every role is frozen"),
        ({"roles.odd.weights": "adapter", "algorithm.name": "ppo"}, "A critic follows one set of weights"),
        ({"roles.odd.weights": "own", "algorithm.staleness": 1}, "algorithm.staleness follows one set"),
        ({"algorithm.name": "tree_grpo", "algorithm.group_size": 8}, "algorithm.plan=tree is for one agent"),
        ({"roles.odd.lora_rank": 2}, "roles.odd.lora_rank is for weights"),
        ({"algorithm.plan": "joint", "env.name": f"{TEAMS}:Post"}, "would replay its irreversible tool"),
        ({"algorithm.plan": "spyrl"}, "Set env.name=spy"),
        ({"harness.search": "best_of"}, "harness.search is for one agent"),
        ({"layers": [{"kind": "note", "text": "hi"}]}, "a team takes only the layer variant"),
    ],
)
def test_what_a_team_cannot_use_is_refused_before_a_model_loads(coins, overrides, message):
    with pytest.raises(InputError, match=message):
        dry_run(coins, overrides=overrides)


@pytest.mark.parametrize("command", [evolve, serve])
def test_a_team_is_neither_evolved_nor_served(coins, command, tmp_path):
    with pytest.raises(InputError, match="is a team"):
        command(coins, overrides={"evolve.proposer": "envrigger"}, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_sft_teaches_a_role_whatever_its_own_reward_and_magrpo_refuses_turns(coins, tmp_path):
    relay = {"env.name": f"{TEAMS}:Relay", "steps": 1, "eval.tasks": 0}
    train(coins, overrides=relay | {"algorithm.name": "sft"}, out=tmp_path / "sft")
    assert metrics_of(tmp_path / "sft")[0]["role/a/grad_norm"] > 0
    with pytest.raises(RunError, match="this team takes turns"):
        train(
            coins,
            overrides=relay | {"algorithm": {"plan": "joint", "credit": "magrpo"}},
            out=tmp_path / "run",
        )


def test_a_frozen_role_stays_the_starting_model_in_the_result_and_for_a_rival(coins, toy_model, tmp_path):
    frozen = {"roles.even.weights": "frozen", "steps": 1, "eval.tasks": 0}
    result = train(coins, overrides=frozen, out=tmp_path / "run").model
    digests = []
    for ours, rival in ((result, None), (str(toy_model), result)):
        recipe = load_recipe(coins, frozen | {"model.name": ours, "eval.against": rival})
        with open_run(recipe) as run, open_agent(run, recipe.eval.against or recipe.model) as agent:
            digests += [agent.policy.digest, agent.role_policies.policies["even"].digest]
    start = load_policy(ModelSettings(name=str(toy_model))).digest
    assert [digest == start for digest in digests] == [False, True] * 2


@pytest.mark.parametrize("apart", ["own", "zero-sum"])
def test_the_doctor_does_not_blame_a_success_that_pays_nobody(coins, apart, tmp_path):
    train(coins, overrides={"env.apart": apart, "steps": 5, "eval.tasks": 0}, out=tmp_path / "run")
    assert [
        finding.id for finding in diagnose(tmp_path / "run").findings if finding.severity == "critical"
    ] == []
    assert metrics_of(tmp_path / "run")[0]["groups/flat"] < 1


def gradient(policy):
    return torch.cat(
        [w.grad.flatten() if w.grad is not None else 0 * w.flatten() for w in policy.trained.values()]
    )


def test_a_roles_norm_is_that_of_its_share_of_the_gradient(coins):
    recipe = load_recipe(
        coins, {"env.scale": 10, "algorithm.per_role": False, "learner.micro_batch_tokens": 90}
    )
    with open_run(recipe) as run, placed_agent(run) as agent:
        state = state_of(agent)
        groups = trainable_groups(state.collect_rollouts(1).groups, recipe.algorithm, None)
        rows = state.learner.weighted_rows(state.method.advantages(groups, {}, {}))
        learner = state.learner.by_owner[SHARED]
        stats = learner.backward(rows, state.method.objective)
        whole = gradient(agent.policy)
        shares = {}
        for role in ("odd", "even"):
            learner.backward([r for r in rows if r.row.role == role], state.method.objective)
            shares[role] = gradient(agent.policy)
    assert dict(stats.role_norms) == pytest.approx({r: g.norm().item() for r, g in shares.items()}, rel=1e-4)
    assert stats.micro_batches > 2 and torch.allclose(whole, sum(shares.values()), atol=1e-6)


def test_a_frozen_role_gets_no_gradient_and_gives_none(coins):
    recipe = load_recipe(coins, {"roles.even.weights": "frozen", "algorithm.kl": 0.1})
    with open_run(recipe) as run, placed_agent(run) as agent:
        state = state_of(agent)
        models = [policy.network.model for policy in (agent.policy, agent.role_policies.policies["even"])]
        before = [[weight.clone() for weight in model.parameters()] for model in models]
        batch = state.collect_rollouts(1)
        update = learn_from(state, batch)
    shared, frozen = (all(map(torch.equal, b, m.parameters())) for b, m in zip(before, models, strict=True))
    assert frozen and not shared and all(weight.grad is None for weight in models[1].parameters())
    assert {entry.row.role for entry in state.learner.weighted_rows(update.credited)} == {"odd"}
    assert all(turn.reply_ids for episode in batch.episodes for turn in episode.turns if turn.role == "even")


def test_adapters_learn_apart_on_one_copy_of_the_weights(coins):
    recipe = load_recipe(coins, {"roles.odd.weights": "adapter", "roles.even.weights": "adapter"})
    with open_run(recipe) as run, placed_agent(run) as agent:
        state = state_of(agent)
        batch = state.collect_rollouts(1)
        only_odd = [Group(g.id, tuple(split_by_player(e)[0] for e in g.episodes)) for g in batch.groups]
        learn_from(state, replace(batch, groups=only_odd))
    odd, even = agent.role_policies.policies.values()
    moved = [any(w.any() for name, w in policy.trained.items() if "lora_B" in name) for policy in (odd, even)]
    assert moved == [True, False] and not agent.policy.trained
    places = [
        {w.data_ptr() for w in p.network.model.parameters() if not w.requires_grad}
        for p in (agent.policy, odd, even)
    ]
    assert places[0] == places[1] == places[2]


def test_roles_with_their_own_weights_are_saved_resumed_and_loaded(coins, toy_model, tmp_path):
    settings = {
        "steps": 3,
        "roles.odd.weights": "adapter",
        "roles.even.model": str(toy_model),
        "checkpoint.every": 1,
    }
    settings |= {"algorithm.credit": "spiral", "algorithm.kl": 0.1, "eval.temperature": 1.0}
    whole = train(coins, overrides=settings, out=tmp_path / "whole")

    def stop():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(coins, overrides=settings, out=tmp_path / "run", on_step=at_step(2, stop))
    train(coins, overrides=settings, out=tmp_path / "run", resume=True)
    assert (
        history_of(tmp_path / "run") == history_of(tmp_path / "whole")
        and largest_gap(tmp_path / "run") < 1e-3
    )
    start = load_file(toy_model / "model.safetensors")
    for role in ("odd", "even"):
        ours, theirs = (
            load_file(tmp_path / run / "model/roles" / role / "model.safetensors") for run in ("run", "whole")
        )
        assert all(torch.allclose(ours[name], theirs[name], atol=1e-6) for name in start)
        assert not all(torch.equal(ours[name], start[name]) for name in start)
    saved = load_file(tmp_path / "whole/model/model.safetensors")
    assert all(torch.equal(saved[name], start[name]) for name in start)

    report = evaluate(coins, overrides=settings | {"model.name": whole.model}, out=tmp_path / "eval")
    assert report.roles == whole.after.roles and set(report.roles) == {"odd", "even"}
    after, again = (
        RunFolder(tmp_path / f).episodes(name)[0].turns for f, name in (("whole", "after"), ("eval", "model"))
    )
    assert [t.sampler_logprobs[0] for t in again] == pytest.approx(
        [t.sampler_logprobs[0] for t in after], abs=1e-4
    )


def test_a_role_behind_a_url_plays_and_is_not_trained(coins, tmp_path):
    with serving(lambda _: "heads") as seen:
        settings = {"roles.even.model": {"name": "m", "url": seen.url}, "algorithm.staleness": 1}
        train(coins, overrides=settings, out=tmp_path / "run")
    assert {request["messages"][0]["content"] for request in seen.requests} == {"two"}
    step = metrics_of(tmp_path / "run")[0]
    assert step["role/odd/grad_norm"] == step["grad_norm"] > 0 and step["role/even/grad_norm"] is None
    line = json.loads(RunFolder(tmp_path / "run").episodes_path(1).read_text().splitlines()[0])
    assert [advantage is None for advantage in line["advantages"]] == [False, True] * 2


@pytest.mark.parametrize("name", ["ppo", "dpo", "gspo", "sft"])
def test_other_algorithms_train_a_team(coins, name, tmp_path):
    settings = {"algorithm.name": name, "steps": 1, "critic.warmup_steps": 0, "eval.tasks": 0}
    train(coins, overrides=settings, out=tmp_path / "run")
    (step,) = metrics_of(tmp_path / "run")
    assert (
        min(step["role/odd/grad_norm"], step["role/even/grad_norm"]) > 0
        and not step["episodes/prefix_breaks"]
    )


@pytest.mark.parametrize("per_role", [True, False])
def test_the_doctor_names_role_imbalance_only_with_one_baseline_for_unequal_roles(coins, per_role, tmp_path):
    algorithm = {"credit": "dr_mas", "per_role": per_role, "tasks_per_step": 7}
    train(coins, overrides={"env.scale": 20, "algorithm": algorithm, "eval.tasks": 0}, out=tmp_path / "run")
    diagnosis = diagnose(tmp_path / "run")
    found = {finding.id: finding for finding in diagnosis.findings}
    assert ("role_imbalance" in diagnosis.passed) == per_role == ("role_imbalance" not in found)
    assert per_role or found["role_imbalance"].settings == {"algorithm.per_role": True}
    steps = metrics_of(tmp_path / "run")
    for role, metrics in diagnosis.roles.items():
        for name in ("reward", "grad_norm"):
            assert math.isclose(
                metrics[name], fmean(step[f"role/{role}/{name}"] for step in steps), rel_tol=1e-3
            )
    assert diagnosis.roles["odd"]["reward"] > 5 * diagnosis.roles["even"]["reward"]


def test_a_fork_shares_its_past_and_refuses_a_script_that_does_not_repeat(coins, tmp_path):
    joint = {"plan": "joint", "credit": "magrpo", "group_size": 3, "tasks_per_step": 1}
    train(coins, overrides={"algorithm": joint, "steps": 1, "eval.tasks": 0}, out=tmp_path / "run")
    episodes = {episode.id: episode for episode in RunFolder(tmp_path / "run").episodes(1)}
    forks = [episode for episode in episodes.values() if episode.branch]
    assert (len(episodes), len(forks)) == (9, 6) and largest_gap(tmp_path / "run") < 1e-3
    for fork in forks:
        assert fork.turns[:2] == episodes[fork.branch.parent].turns[:2] and len(fork.turns) == 4
        assert len(fork.rows()) == 2

    train(coins, overrides={"algorithm": joint, "steps": 1, "env.drifts": True}, out=tmp_path / "drift")
    failures = [episode.failure for episode in RunFolder(tmp_path / "drift").episodes(1) if episode.branch]
    assert failures and all("a replay asked something else" in failure.summary for failure in failures)
