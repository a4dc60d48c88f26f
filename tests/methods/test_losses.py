"""Losses and their weights, against values computed independently."""

import math
import random

import pytest
import torch

from sapwood.algorithms.extras import explained_variance
from sapwood.algorithms.gae import value_losses
from sapwood.algorithms.losses import clipped
from sapwood.core.episode import Credited
from sapwood.learn.batches import minibatches, weighted_rows
from sapwood.learn.objective import Tokens, kl_k3
from sapwood.learn.packing import pack
from sapwood.methods.cispo import cispo
from sapwood.methods.dpo import dpo
from sapwood.methods.gspo import gspo
from tests.support.chat import episode_of
from tests.support.training import with_keys
from tests.support.vectors import near, vectors


def loss_and_gradient(inputs, loss, **options):
    batch = [
        Credited(episode_of(0, replies=[[5] * sum(mask)]), advantage)
        for mask, advantage in zip(inputs["mask"], inputs["advantage"], strict=True)
    ]
    rows = weighted_rows(batch, inputs["aggregation"], inputs.get("constant") or 0)
    logprobs, mask = (
        torch.tensor(inputs["logp"]).double().requires_grad_(),
        torch.tensor(inputs["mask"]).bool(),
    )
    advantages, weights, episodes, groups = (
        torch.tensor(column)
        for column in zip(
            *[(a, e.weight, e.episode, e.group) for e in rows for a in e.advantages], strict=True
        )
    )
    tokens = Tokens(logprobs[mask], torch.tensor(inputs["old_logp"])[mask], advantages, episodes, groups)
    total = (with_keys(loss, **options)(tokens) * weights).sum()
    total.backward()
    return [total.item(), *logprobs.grad.flatten().tolist()]


def assert_matches(inputs, expected, loss, **options):
    ours = loss_and_gradient(inputs, loss, clip=inputs["clip_low"], clip_high=inputs["clip_high"], **options)
    assert ours == near([expected["loss"], *(slope for row in expected["grad_logp"] for slope in row)])


@vectors("ppo_clip_loss")
def test_the_clipped_loss(inputs, expected):
    assert_matches(inputs, expected, clipped, dual_clip=inputs["dual_clip"])


@vectors("gspo_loss")
def test_gspo(inputs, expected):
    assert_matches(inputs, expected, gspo)


@vectors("cispo_loss")
def test_cispo(inputs, expected):
    assert_matches(inputs, expected, cispo)


@vectors("kl_k3")
def test_kl(inputs, expected):
    assert kl_k3(torch.tensor(inputs["logp"]), torch.tensor(inputs["ref_logp"])).tolist() == near(
        expected["kl"]
    )


@pytest.mark.parametrize(
    ("logprobs", "margin"), [([[-1, -1, -1], [-1, -9, -9]], 0), ([[-0.5, -1, -0.2], [-3, 0, 0]], 3.3)]
)
def test_dpo_is_the_textbook_loss_of_a_pair_whatever_its_lengths(logprobs, margin):
    pair = {"logp": logprobs, "old_logp": logprobs, "mask": [[1, 1, 1], [1, 0, 0]], "advantage": [1, -1]}
    ours = loss_and_gradient(pair | {"aggregation": "sequence_mean"}, dpo, reference=-torch.ones(4), beta=0.5)
    pull = 0.5 / (1 + math.exp(0.5 * margin))
    assert ours == near([math.log(1 + math.exp(-0.5 * margin)), -pull, -pull, -pull, pull, 0, 0])


def test_a_value_that_has_moved_too_far_towards_its_target_is_held():
    values = torch.tensor([0.1, 0.9, -0.9], requires_grad=True)
    losses = value_losses(values, torch.zeros(3), torch.ones(3), 0.5)
    losses.sum().backward()
    assert losses.tolist() == near([0.405, 0.125, 1.805]) and values.grad.tolist() == near([-0.9, 0, -1.9])


def test_explained_variance():
    assert explained_variance([0.25, 0.75], [0, 1]) == near(0.75)
    assert explained_variance([1, 0], [0, 1]) == near(-3)
    assert explained_variance([0.2, 0.3], [1, 1]) is None


def test_minibatches_hold_every_episode_once_and_split_no_group():
    batch = [Credited(episode_of(0, group=str(n % 5), id=str(n)), 1.0) for n in range(20)]
    parts = minibatches(batch, 2, random.Random(0))
    assert sorted(int(entry.episode.id) for part in parts for entry in part) == list(range(20))
    assert [len({entry.episode.group_id for entry in part}) for part in parts] == [3, 2]


def test_each_token_keeps_its_advantage_when_an_episode_is_split_into_rows():
    entry = Credited.by_turn(episode_of(0, replies=[[5, 6], [7], [8]], kept=1), [1, 2, 3])
    assert [list(row.advantages) for row in weighted_rows([entry])] == [[1, 1], [2], [3]]


@pytest.mark.parametrize("seed", range(5))
def test_rewards_stay_with_their_tokens_through_shuffling_and_packing(seed):
    episodes = [episode_of(n % 4 * (1 + n // 4), group=str(n // 4), replies=[[100 + n]]) for n in range(12)]
    random.Random(seed).shuffle(episodes)
    rows = weighted_rows([Credited(e, e.reward) for e in episodes])
    packed = {
        e.row.ids[-1] - 100: e.advantages[0] for batch in pack(rows, 2, as_tree=False) for e in batch.rows
    }
    assert packed == {n: n % 4 * (1 + n // 4) for n in range(12)}


@pytest.mark.parametrize("aggregation", ["token_mean", "sequence_mean", "constant"])
def test_splitting_an_episode_into_rows_does_not_multiply_its_weight(aggregation):
    def weights(kept):
        batch = [
            Credited(episode_of(0, replies=[[5, 6], [7], [8]], kept=kept), 1.0),
            Credited(episode_of(0), -1.0),
        ]
        rows = weighted_rows(batch, aggregation, 10)
        return len(rows), [entry.weight for entry in rows for _ in entry.row.sampled]

    assert (weights(None)[0], weights(1)[0]) == (2, 4)
    assert weights(None)[1] == weights(1)[1]


@pytest.mark.parametrize("aggregation", ["token_mean", "sequence_mean", "constant"])
def test_episodes_without_tokens_divide_nothing_by_zero(aggregation):
    empty = [Credited(episode_of(0, replies=replies), 1.0) for replies in ([], [[]])]
    assert weighted_rows(empty, aggregation, 2) == []
    assert [
        entry.weight for entry in weighted_rows([*empty, Credited(episode_of(0), 1.0)], aggregation, 2)
    ] == [0.5]
