"""Advantages and losses, against values computed independently."""

import json
import random
from pathlib import Path

import pytest
import torch
from scipy.stats import binomtest

from sapwood.core.episode import Credited
from sapwood.credit.grpo import centre, grpo
from sapwood.learn.batches import pack, weigh
from sapwood.learn.losses import Tokens, clipped_surrogate, kl_k3
from sapwood.rollout.plan import group_by_id
from sapwood.stats.intervals import wilson
from tests.support.chat import episode_of

VECTORS = json.loads((Path(__file__).parent / "data" / "advantage-vectors.json").read_text())["methods"]


def cases(*methods, where=lambda inputs: True):
    chosen = [case for method in methods for case in VECTORS[method] if where(case["inputs"])]
    assert chosen
    return [pytest.param(case["inputs"], case["expected"], id=case["name"]) for case in chosen]


def advantages_of(rewards, groups, divide_by_std=True):
    episodes = [
        episode_of(r, group=g, id=str(n)) for n, (r, g) in enumerate(zip(rewards, groups, strict=True))
    ]
    return {int(c.episode.id): c.advantage for c in grpo(group_by_id(episodes), divide_by_std=divide_by_std)}


@pytest.mark.parametrize(
    ("inputs", "expected"),
    cases(
        "grpo_std",
        "grpo_mean_only",
        where=lambda i: (i["ddof"], i["eps"], i["singleton"]) == (1, 1e-6, "zero"),
    ),
)
def test_grpo_matches_the_vectors(inputs, expected):
    ours = advantages_of(inputs["rewards"], inputs["group"], inputs["divide_by_std"])
    assert ours == pytest.approx(dict(enumerate(expected["advantages"])), abs=1e-5)


@pytest.mark.parametrize(("inputs", "expected"), cases("ppo_clip_loss", where=lambda i: not i["dual_clip"]))
def test_the_clipped_loss_matches_the_vectors(inputs, expected):
    batch = [
        Credited(episode_of(0, replies=[[5] * sum(mask)]), advantage)
        for mask, advantage in zip(inputs["mask"], inputs["advantage"], strict=True)
    ]
    rows = weigh(batch, inputs["aggregation"], inputs.get("constant") or 0)
    logprobs, mask = (
        torch.tensor(inputs["logp"]).float().requires_grad_(),
        torch.tensor(inputs["mask"]).bool(),
    )
    advantages, weights = torch.tensor([(e.advantage, e.weight) for e in rows for _ in e.row.sampled]).T
    tokens = Tokens(logprobs[mask], torch.tensor(inputs["old_logp"])[mask], advantages)
    (loss := (clipped_surrogate(tokens, clip=inputs["clip_low"]) * weights).sum()).backward()
    assert loss.item() == pytest.approx(expected["loss"], abs=1e-5)
    torch.testing.assert_close(logprobs.grad, torch.tensor(expected["grad_logp"]), atol=1e-5, rtol=0)


@pytest.mark.parametrize(("inputs", "expected"), cases("kl_k3"))
def test_kl_matches_the_vectors(inputs, expected):
    kl = kl_k3(torch.tensor(inputs["logp"]), torch.tensor(inputs["ref_logp"]))
    assert kl.tolist() == pytest.approx(expected["kl"], abs=1e-5)


@pytest.mark.parametrize("rewards", [[1, 1, 1], [0.1 + 0.2, 0.3, 0.3], [0.1 + 0.2 - 0.3, 0], [5], []])
@pytest.mark.parametrize("divide_by_std", [True, False])
def test_a_flat_group_has_exactly_no_advantage(rewards, divide_by_std):
    assert centre(rewards, divide_by_std=divide_by_std) == [0.0] * len(rewards)


def test_an_unscored_episode_is_in_neither_the_baseline_nor_the_loss():
    assert advantages_of([-1, None, -3], "aaa", divide_by_std=False) == {0: 1, 2: -1}


@pytest.mark.parametrize("seed", range(5))
def test_rewards_stay_with_their_tokens_through_shuffling_and_packing(seed):
    episodes = [episode_of(n % 4 * (1 + n // 4), group=str(n // 4), replies=[[100 + n]]) for n in range(12)]
    random.Random(seed).shuffle(episodes)
    rows = weigh(grpo(group_by_id(episodes), divide_by_std=False), "token_mean", 1)
    packed = {e.row.ids[-1] - 100: e.advantage for batch in pack(rows, 2, as_tree=False) for e in batch.rows}
    assert packed == {n: (n % 4 - 1.5) * (1 + n // 4) for n in range(12)}


@pytest.mark.parametrize("aggregation", ["token_mean", "sequence_mean", "constant"])
def test_splitting_an_episode_into_rows_does_not_multiply_its_weight(aggregation):
    def weights(kept):
        batch = [
            Credited(episode_of(0, replies=[[5, 6], [7], [8]], kept=kept), 1.0),
            Credited(episode_of(0), -1.0),
        ]
        rows = weigh(batch, aggregation, 10)
        return len(rows), [entry.weight for entry in rows for _ in entry.row.sampled]

    assert (weights(None)[0], weights(1)[0]) == (2, 4)
    assert weights(None)[1] == weights(1)[1]


@pytest.mark.parametrize("aggregation", ["token_mean", "sequence_mean", "constant"])
def test_episodes_without_tokens_divide_nothing_by_zero(aggregation):
    empty = [Credited(episode_of(0, replies=replies), 1.0) for replies in ([], [[]])]
    assert weigh(empty, aggregation, 2) == []
    assert [entry.weight for entry in weigh([*empty, Credited(episode_of(0), 1.0)], aggregation, 2)] == [0.5]


@pytest.mark.parametrize(("successes", "trials"), [(0, 10), (16, 100), (100, 100), (1, 1)])
def test_the_interval_is_wilsons(successes, trials):
    expected = binomtest(successes, trials).proportion_ci(method="wilson")
    assert wilson(successes, trials) == pytest.approx(tuple(expected), abs=1e-4)
