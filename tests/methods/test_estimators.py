"""The critic and SPA's estimator on the tree, and the embedder and exercises of the world models."""

import random
from dataclasses import replace

import pytest
import torch

from sapwood import Credited, InputError
from sapwood.algorithms.gae import Critic
from sapwood.core.message import Message
from sapwood.learn.value_model import ValueModel
from sapwood.methods.rwml import RwmlOptions
from sapwood.methods.spa import ProgressEstimator
from sapwood.methods.tapo import transitions
from sapwood.model.embedder import Embedder
from tests.support.chat import episode_of, recipe_for
from tests.support.models import policy_of


def episodes_with(rng, kept=None):
    """Three turns. The second decides the reward, and the others are noise."""
    replies = [[[rng.randrange(10, 14), 3] for _ in range(3)] for _ in range(24)]
    return [episode_of(float(r[1][0] < 12), id=str(n), replies=r, kept=kept) for n, r in enumerate(replies)]


def fitted(kind, steps, policy=None, kept=None, **settings):
    rng = random.Random(0)
    recipe = recipe_for("Chat", critic__lr=3e-3, **settings)
    estimator = kind(ValueModel(policy or policy_of("llama"), recipe.critic, recipe.learner))
    for _ in range(steps):
        episodes = episodes_with(rng, kept)
        estimator.fit([Credited(episode, 0) for episode in episodes], estimator.estimate(episodes))
    episodes = episodes_with(rng, kept)
    return episodes, estimator.estimate(episodes)


def test_a_critic_knows_the_reward_once_the_deciding_token_is_behind_it():
    episodes, values = fitted(Critic, 30)
    errors = [[abs(value - episode.reward) for value in values[episode.id]] for episode in episodes]
    before, after = (sum(row[at] for row in errors) / len(errors) for at in (2, 3))
    assert before > 0.35 and after < 0.2


def test_progress_adds_up_to_the_reward_and_none_comes_before_the_deciding_turn():
    episodes, shares = fitted(ProgressEstimator, 30)
    won, lost = ([shares[e.id] for e in episodes if e.reward == reward] for reward in (1, 0))
    gaps = torch.tensor(won).mean(0) - torch.tensor(lost).mean(0)
    assert gaps.sum() > 0.7 and gaps[0].abs() < 0.1


@pytest.mark.parametrize("kind", [Critic, ProgressEstimator])
def test_the_tree_and_small_micro_batches_give_the_estimates_of_flat_rows(kind):
    _, flat = fitted(kind, 1, policy_of("llama", layout="flat"), kept=3, critic__epochs=1)
    _, tree = fitted(kind, 1, kept=3, critic__epochs=1, learner__micro_batch_tokens=8)
    assert all(tree[name] == pytest.approx(flat[name], abs=1e-4) for name in flat)
    assert min(abs(value) for values in flat.values() for value in values) > 1e-4


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_a_critic_leaves_the_policy_alone(lora_rank):
    policy = policy_of("llama", lora_rank=lora_rank)
    before = {name: weight.clone() for name, weight in policy.network.model.state_dict().items()}
    fitted(Critic, 1, policy)
    torch.testing.assert_close(policy.network.model.state_dict(), before, rtol=0, atol=0)


def test_the_real_embedder_rewards_a_paraphrase_and_not_another_outcome():
    settings = RwmlOptions()
    truth = "You open the fridge. It is empty."
    guesses = [truth, "You open the fridge, and there is nothing in it.", "Nothing happens.", ""]
    cosines = Embedder(settings.embedder).similarities(guesses, [truth] * 4)
    assert cosines[0] == pytest.approx(1, abs=1e-5)
    assert [1 - cosine < settings.max_distance for cosine in cosines] == [True, True, False, False]


def test_an_embedder_that_is_not_there_is_named(tmp_path):
    with pytest.raises(InputError, match=r"algorithm\.embedder"):
        Embedder(str(tmp_path))


def test_each_different_transition_is_an_exercise_and_the_control_mixes_their_answers():
    def walk(start):
        episode = episode_of(0, replies=[[5], [6]])
        seen = [(Message.of("user", f"room {start + at}"),) for at in range(3)]
        turns = (
            replace(turn, observation=o, reply="on") for turn, o in zip(episode.turns, seen, strict=False)
        )
        return replace(episode, turns=tuple(turns), last_observation=seen[2])

    episodes = [walk(start) for start in (0, 0, 10, 20, 30)]
    true, mixed = (
        transitions(episodes, prediction_prompt="Next?", shuffle_labels=shuffle, rng=random.Random(0))
        for shuffle in (False, True)
    )
    assert len(true) == 8 and true[1].answer == "room 2"
    assert [message.text for message in true[1].messages] == ["room 0", "on", "room 1", "on", "Next?"]
    assert sorted(e.answer for e in mixed) == sorted(e.answer for e in true) and mixed != true
