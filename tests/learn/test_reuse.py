"""The update takes over the sampler's forward pass, and no bit of its result may show it."""

import random

import pytest
import torch

from sapwood.config.models import ModelSettings
from sapwood.config.settings import LearnerSettings
from sapwood.learn import replica
from sapwood.learn.batches import WeightedRow
from sapwood.learn.learner import Learner
from sapwood.learn.objective import Objective
from sapwood.model.cpu import kernels, llama
from sapwood.model.cpu.linear import Int16Linear
from sapwood.model.policy import Policy
from sapwood.model.sampler import LocalSampler
from tests.support.models import gradient_of, plain_model, policy_of, random_rows
from tests.support.sampling import converse

pytestmark = pytest.mark.usefixtures("with_kernels")


@pytest.fixture
def products(monkeypatch):
    """The number of tokens in each product with a whole layer's weights, or 1 for one in int16."""
    counts = []

    def linear(x, weight, linear=kernels.linear):
        if isinstance(weight, torch.nn.Parameter):
            counts.append(len(x))
        return linear(x, weight)

    def rounded_weight(layer, rounded_weight=Int16Linear.rounded_weight):
        counts.append(1)
        return rounded_weight(layer)

    monkeypatch.setattr(kernels, "linear", linear)
    monkeypatch.setattr(Int16Linear, "rounded_weight", rounded_weight)
    return counts


def sampled_rows(learner, cache_tokens=1000, **options):
    policy = learner.policy
    sampler = LocalSampler(policy, cache_tokens * LocalSampler(policy).token_bytes / 1e9)
    learner.expect_rollouts()
    rows = converse(sampler, **options)
    return [WeightedRow(row, [index - 2.5] * len(row.sampled), 1.0) for index, row in enumerate(rows)]


@pytest.mark.parametrize("lora_rank", [0, 4])
@pytest.mark.parametrize(
    ("architecture", "dtype"),
    [
        *((name, "auto") for name in ("llama", "wide_qwen2", "qwen3", "mistral", "granite")),
        ("wide_qwen2", "int16"),
    ],
)
def test_any_budget_and_any_timing_give_the_same_weights(architecture, dtype, lora_rank, products):
    rng = random.Random(0)
    results = []
    work = []
    examples = policy_of(architecture, dtype=dtype, lora_rank=lora_rank).reusable_outputs.values()
    token_gb = 1e-9 * sum(row.nbytes for rows in examples for row in rows)
    for reuse_gb, options in [
        (0, {}),
        (1, {}),
        (1, {"delay": lambda: rng.uniform(0, 0.02)}),
        (1, {"cache_tokens": 80}),
        (60 * token_gb, {}),
    ]:
        policy = policy_of(architecture, dtype=dtype, lora_rank=lora_rank)
        learner = Learner(policy, LearnerSettings(reuse_gb=reuse_gb, micro_batch_tokens=60), 0.7)
        for _ in range(2):  # the second step knows how large a tree to expect
            rows = sampled_rows(learner, temperature=0.7, **options)
            products.clear()
            stats = learner.learn([rows], 1e-3)
        work.append(sum(products))
        results.append(
            (stats.losses, stats.entropies, [weight.tolist() for weight in policy.trained.values()])
        )
    assert all(result == results[0] for result in results)
    assert work[1] == work[2] == 0 < min(work[3:]) <= max(work[3:]) < work[0]


@pytest.mark.parametrize("architecture", ["llama", "wide_qwen2", "qwen3", "mistral"])
def test_our_own_layers_sample_the_same_bits(architecture):
    policy = policy_of(architecture)
    assert all(map(llama.is_own, policy.layers))
    rows = converse(LocalSampler(policy), prompt=list(range(200)))
    llama.restore_layers(policy.layers)
    assert converse(LocalSampler(policy), prompt=list(range(200))) == rows


def test_a_layer_that_does_more_than_its_name_says_keeps_its_own_code():
    model = plain_model("llama")
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, y: y * 1.0001)
    assert not any(map(llama.is_own, Policy(model, None, ModelSettings(name="x", device="cpu")).layers))


def test_rows_that_the_sampler_never_saw_are_computed():
    gradients = []
    for reuse_gb in (0, 1):
        learner = Learner(policy_of(), LearnerSettings(reuse_gb=reuse_gb))
        rows = sampled_rows(learner)
        rows[0].row.ids[33] += 1
        learner.backward(rows + random_rows(0))
        gradients.append(gradient_of(learner.policy.network.model))
    assert torch.equal(*gradients)


@pytest.mark.parametrize("change", ["updates", "reference", "in place"])
def test_activations_of_other_weights_are_never_used(change):
    results = []
    for reuse_gb in (0, 1):
        learner = Learner(policy_of(), LearnerSettings(reuse_gb=reuse_gb))
        learner.policy.freeze_reference()
        learner.learn([random_rows(0)], 1e-2)
        rows = sampled_rows(learner)
        if change == "in place":
            with torch.no_grad():
                learner.policy.layers[0].mlp.up_proj.weight.mul_(2)
        objective = Objective(kl=0.5 if change == "reference" else 0)
        stats = learner.learn([rows] * (3 if change == "updates" else 1), 1e-2, objective)
        results.append((stats.losses, stats.kls, stats.grad_norms))
    assert results[0] == results[1]


@pytest.mark.parametrize("architecture", ["gpt2", "gemma3", "lfm2"])
def test_a_model_with_arithmetic_of_torchs_keeps_nothing(architecture):
    assert not policy_of(architecture).reusable_outputs


@pytest.mark.parametrize(
    ("free_bytes", "checkpointing", "keeps"), [(1e9, False, True), (1e5, False, False), (1e9, True, False)]
)
@pytest.mark.parametrize("reuse_gb", [None, 1e6])
def test_it_gives_way_where_memory_is_short(monkeypatch, free_bytes, checkpointing, keeps, reuse_gb):
    monkeypatch.setattr(replica, "available_memory_bytes", lambda: free_bytes)
    learner = Learner(policy_of(), LearnerSettings(gradient_checkpointing=checkpointing, reuse_gb=reuse_gb))
    rows = sampled_rows(learner)
    assert bool(learner.policy.activations) == keeps
    learner.learn([rows], 1e-3)
    assert learner.policy.activations is None
