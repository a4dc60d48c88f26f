"""Recurrent layers on the tree, against the models' own code on plain rows."""

import asyncio
import random

import pytest
import torch

from sapwood.config.models import ModelSettings
from sapwood.config.settings import LearnerSettings
from sapwood.core.episode import Row
from sapwood.learn.learner import Learner
from sapwood.model.policy import Policy
from sapwood.model.recurrent import segments
from sapwood.model.sampler import LocalSampler
from tests.support.models import (
    ARCHITECTURES,
    gradient_of,
    plain_logprobs,
    plain_model,
    policy_of,
    random_rows,
    relative_error,
    serve,
)
from tests.support.sampling import request

_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
KIN = {
    "qwen3_5": ARCHITECTURES["qwen3_5"],
    "qwen3_5_moe": ("qwen3_5_moe_text", ARCHITECTURES["qwen3_5"][1] | _EXPERTS),
    "qwen3_next": ("qwen3_next", ARCHITECTURES["qwen3_5"][1] | _EXPERTS),
    "lfm2": ("lfm2", ARCHITECTURES["lfm2"][1] | {"conv_bias": True}),
    "lfm2_moe": ("lfm2_moe", ARCHITECTURES["lfm2"][1] | _EXPERTS | {"num_dense_layers": 1}),
}


@pytest.mark.parametrize(("seed", "family"), list(enumerate(KIN)))
@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_gradient_is_that_of_flat_rows_across_micro_batches(seed, family, checkpointing, monkeypatch):
    monkeypatch.setitem(ARCHITECTURES, family, KIN[family])
    monkeypatch.setattr("sapwood.model.prefixes.MIN_PASS", 1)
    rows = random_rows(seed, length=100)
    gradients = []
    for layout in ("auto", "flat"):
        policy = Policy(plain_model(family), None, ModelSettings(name=family, device="cpu", layout=layout))
        assert policy.network.is_recurrent == (layout == "auto")
        settings = LearnerSettings(micro_batch_tokens=150, gradient_checkpointing=checkpointing)
        assert Learner(policy, settings).backward(rows).micro_batches > 1
        gradients.append(gradient_of(policy.network.model))
    assert relative_error(*gradients) < 1e-4


def episodes_of(sampler, seed, count, turns, rewind):
    """Each turn goes on from a point up to `rewind` tokens before the end of the last."""

    async def episode(index):
        rng = random.Random(100 * seed + index)
        ids = list(range(20, 50 + index % 3 * 7))
        rows = []
        for _ in range(turns):
            sample = await sampler.sample(request(ids, rng.randint(1, 6), seed=rng.randrange(3)))
            rows.append(
                Row(ids + list(sample.ids), range(len(ids), len(ids) + len(sample.ids)), sample.logprobs)
            )
            kept = len(rows[-1].ids) - rng.randint(0, rewind)
            ids = rows[-1].ids[:kept] + [rng.randrange(3) for _ in range(rng.randint(1, 12))]
        return rows

    async def all_at_once():
        return [row for rows in await asyncio.gather(*map(episode, range(count))) for row in rows]

    return serve(sampler, all_at_once())


@pytest.mark.parametrize("architecture", ["qwen3_5", "lfm2"])
@pytest.mark.parametrize("seed", range(6))
def test_the_sampler_is_right_wherever_paths_fork_and_whatever_it_has_evicted(
    seed, architecture, monkeypatch
):
    rng = random.Random(seed)
    policy = policy_of(architecture)
    monkeypatch.setattr(type(policy.hardware), "tokens_per_pass", rng.choice([7, 40, 768]))
    monkeypatch.setattr(segments, "MAX_LENGTH", rng.choice([2, 5, 64]))
    sampler = LocalSampler(policy)
    sampler.capacity = rng.choice([130, 5000])
    sampler._states = [2, 7, 100][seed % 3]
    plain = plain_model(architecture)
    for row in episodes_of(sampler, seed, count=6, turns=4, rewind=9):
        assert torch.allclose(torch.tensor(row.sampler_logprobs), plain_logprobs(plain, row), atol=1e-4)


@pytest.mark.parametrize(("rewind", "most"), [(0, 1), (3, 2.2)])
def test_a_turn_is_computed_once_or_at_most_twice_if_the_template_drops_its_end(rewind, most):
    computed = []
    for architecture in ("qwen3_5", "llama"):
        sampler = LocalSampler(policy_of(architecture))
        episodes_of(sampler, 0, count=1, turns=25, rewind=rewind)
        computed.append(sampler.usage.computed_tokens)
    assert computed[0] <= most * computed[1]
