"""EnvACE: the model as its own environment, in training and in rehearsal."""

from dataclasses import replace

import pytest

from sapwood import Group, InputError
from sapwood.config.loader import load_recipe
from sapwood.config.stages import stages_of
from sapwood.harness.simulation import SIMULATOR_INSTRUCTIONS
from sapwood.methods.envace import imagine, within_roles
from sapwood.rollout.harnesses import local_harness
from sapwood.rollout.runner import Runner
from sapwood.rollout.shaping import RewardShaper
from sapwood.rollout.table import Table
from sapwood.runtime.lifecycle import open_run
from sapwood.train import dry_run, train
from tests.support.chat import ENVS, Scripted, episode_of, play, tokenizer_for
from tests.support.runs import all_episodes, largest_gap, metrics_of
from tests.support.training import with_keys


def imagined(replies, journal, replay_share=0):
    """One episode of a lock of two. The agent's replies and the simulator's take turns."""
    changes = {
        "env": {"name": f"{ENVS}:OneKey", "length": 2, "journal": str(journal)},
        "harness.max_turns": 3,
    }
    recipe = load_recipe(ENVS.with_name("bare.toml"), changes)
    with open_run(recipe) as run:
        harnesses = {
            "": local_harness(run.envs[0], recipe.harness, tokenizer_for("qwen2_5"), Scripted(replies), 4096)
        }
        runner = Runner(harnesses, run.pools, recipe.rollout)
        table = Table(stages_of(recipe)[0], run.datasets("train"), runner, RewardShaper(recipe, {}), 1)
        keys = {"tasks_per_step": 1, "group_size": 1, "prediction_tokens": 32, "replay_share": replay_share}
        (group,) = run.wait(with_keys(imagine, frozen_model=None, **keys)(table))
        return *group.episodes, table.metrics


def test_the_real_environment_plays_only_the_reference(tmp_path):
    journal = tmp_path / "journal"
    agent, simulator, metrics = imagined(["echoA", "again", "echoA"], journal)
    assert (agent.kind, agent.results[0], agent.solved, metrics) == ("imagined", "again", True, {})
    assert ([turn.role for turn in simulator.turns], simulator.reward) == (["environment"], 1)
    shown = [message.text for message in simulator.turns[0].observation]
    assert shown == [SIMULATOR_INSTRUCTIONS, "hello\nechoA", "there", "hello\nechoA"]
    assert journal.read_text().count("reset") == 1


def test_a_simulator_that_announces_success_earns_nothing(tmp_path):
    agent, simulator, _ = imagined(["hello", "You have won."] * 3, tmp_path / "journal")
    assert (agent.reward, simulator.reward) == (0, 0)


@pytest.mark.parametrize(
    ("replies", "agreement", "real"),
    [(["echoA", "there", "echoA"], 1, 1), (["done", "again", "echoA", "there", "echoA"], 0, 0)],
)
def test_a_replay_measures_how_far_it_is_off(replies, agreement, real, tmp_path):
    *_, metrics = imagined(replies, tmp_path / "journal", replay_share=1)
    assert (metrics["imagined/agreement"], metrics["imagined/real_success"]) == (agreement, real)
    assert metrics["imagined/overrating"] == 1 - real


def test_each_role_has_the_mean_of_its_own_turns_as_its_baseline():
    def played(role, reward, turns):
        episode = episode_of(reward, replies=[(5,)] * turns)
        return replace(episode, turns=tuple(replace(turn, role=role) for turn in episode.turns))

    group = Group("g", (played("a", 1, 3), played("a", 0, 1), played("b", 1, 1), played("b", 0, 1)))
    advantages = [entry.token_advantages for entry in within_roles([group], divide_by_std=False)]
    assert advantages == [[0.25] * 3, [-0.75], [0.5], [-0.5]]


@pytest.mark.parametrize("simulator", ["policy", "frozen"])
def test_only_a_simulator_that_is_the_policy_is_trained(lock, simulator, tmp_path):
    algorithm = {
        "plan": "imagine",
        "credit": "roles",
        "simulator": simulator,
        "prediction_tokens": 2,
        "kl": 0.1,
    }
    harness = {"allowed_actions": False, "max_turns": 2}
    changes = {"algorithm": algorithm, "harness": harness, "steps": 1, "env.name": f"{ENVS}:AnyKey"}
    out = tmp_path / "run"
    train(lock, out=out, overrides=changes)
    assert {episode.kind for episode in all_episodes(out)} == {
        "imagined",
        *(["prediction"] if simulator == "policy" else []),
    }
    assert largest_gap(out) < 1e-3 and metrics_of(out)[0]["imagined/similarity"] < 1


def test_a_rehearsal_is_shown_before_the_task_and_touches_nothing(tmp_path):
    options = {"harness__rehearsals": 2, "harness__max_turns": 1, "env__journal": str(tmp_path / "journal")}
    (episode,) = play("Chat", ["done", "there"], **options)
    assert episode.turns[0].seen == "You imagined this, which may be wrong: done (there)\n\nhello"
    assert (len(episode.turns), (tmp_path / "journal").read_text().count("step")) == (1, 1)


@pytest.mark.parametrize(
    ("algorithm", "message"), [({}, "algorithm.credit=roles"), ({"credit": "roles"}, "free replies")]
)
def test_what_cannot_be_imagined_is_refused(lock, algorithm, message):
    with pytest.raises(InputError, match=message):
        dry_run(lock, overrides={"algorithm": algorithm | {"plan": "imagine"}})
