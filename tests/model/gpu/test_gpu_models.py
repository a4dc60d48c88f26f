"""Whole models on the GPU's kernels, against the same models on a CPU without them."""

import gc
import logging

import pytest
import torch

from sapwood.config.settings import LearnerSettings
from sapwood.core.episode import Row
from sapwood.learn.learner import Learner
from sapwood.model.cache import TreeCache
from sapwood.model.gpu import tables
from sapwood.model.gpu.kernels import cached, rows, sparse
from sapwood.model.gpu.tuning import tune_for_gpu
from sapwood.model.lean import is_lean
from sapwood.model.sampler import LocalSampler
from tests.support.gpu import DEVICES, IS_INTERPRETED, policy_with_kernels
from tests.support.models import gradient_of, policy_of, random_rows, relative_error
from tests.support.sampling import PROMPT, ask, converse, request


@pytest.fixture(autouse=True)
def quick_in_the_interpreter(monkeypatch):
    if IS_INTERPRETED:
        monkeypatch.setattr("sapwood.model.gpu.tuning._PREFIX", 4)
        monkeypatch.setattr("sapwood.model.gpu.tuning._BRANCH", 3)
        monkeypatch.setattr(cached, "_MIN_PROGRAMS", 1)
        monkeypatch.setattr(cached, "_MAX_PROGRAMS", 2)


def with_random_adapters(policy):
    generator = torch.Generator().manual_seed(0)
    for name, weight in policy.trained.items():
        if "lora_" in name:
            weight.data.copy_(0.1 * torch.randn(weight.shape, generator=generator))
    return policy


def assert_same_samples(ours, expected):
    assert [row.ids for row in ours] == [row.ids for row in expected]
    for one, other in zip(ours, expected, strict=True):
        assert one.sampler_logprobs == pytest.approx(other.sampler_logprobs, abs=1e-3)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("lora_rank", "checkpointing"), [(0, False), (4, True)])
def test_the_kernels_give_the_gradient_of_flat_rows(lora_rank, checkpointing, device):
    ours = policy_with_kernels("qwen3", device, lora_rank=lora_rank)
    assert is_lean(ours.layers[0].mlp) and "forward" in vars(ours.layers[0].self_attn)
    flat = policy_of("qwen3", layout="flat", tuned=False, lora_rank=lora_rank)
    settings = LearnerSettings(gradient_checkpointing=checkpointing, micro_batch_tokens=40)
    for policy in (ours, flat):
        stats = Learner(with_random_adapters(policy), settings).backward(random_rows(0, count=5, length=40))
        assert stats.micro_batches > 1
    assert relative_error(gradient_of(ours.network.model), gradient_of(flat.network.model)) < 1e-4


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("architecture", "is_tight"), [("mistral", True), ("qwen3_5", False)])
def test_the_sampler_draws_the_same_while_its_cache_moves(architecture, is_tight, device, monkeypatch):
    monkeypatch.setattr(tables, "_MIN_ENTRIES", 1)
    sampler = LocalSampler(policy_with_kernels(architecture, device))
    assert sampler._runner
    episodes = 3 if device == "cpu" else 40
    expected = converse(LocalSampler(policy_of(architecture)), episodes=episodes)
    if is_tight:
        sampler.capacity = max(len(row.ids) for row in expected) + 5
    if device == "cuda":
        converse(sampler, episodes=episodes)  # Triton's compiler leaves its callers in cycles
    gc.collect()
    gc.disable()
    try:
        assert_same_samples(converse(sampler, episodes=episodes), expected)
        assert not [
            cache for cache in gc.get_objects() if type(cache) is TreeCache
        ]  # the learner has its memory
    finally:
        gc.enable()
    assert bool(sampler.usage.evicted_tokens) == is_tight


@pytest.mark.parametrize("device", DEVICES)
def test_a_kernel_that_is_wrong_is_not_used(device, monkeypatch, caplog):
    def tuned():
        caplog.clear()
        policy = policy_of(device=device, dtype="float32", layout="blocks", tuned=False)
        policy.network = tune_for_gpu(policy.network, with_layers=True)
        return policy

    caplog.set_level(logging.WARNING)
    monkeypatch.setattr(
        cached,
        "store",
        lambda addresses, nodes, key, value, store=cached.store: store(addresses, nodes, value, key),
    )
    assert not LocalSampler(tuned())._runner and "sampler's attention runs in dense blocks" in caplog.text
    monkeypatch.setattr(rows, "rotate", lambda x, cos, sin: x.clone())
    assert not is_lean(tuned().layers[0].mlp) and "keeps its own layers" in caplog.text
    monkeypatch.setattr(sparse, "attend_backward", lambda _, inputs, *rest: (*inputs, None))
    assert not tuned().network.sparse_attention and "Attention runs in dense blocks" in caplog.text


@pytest.mark.gpu
@pytest.mark.parametrize("lora_rank", [0, 4])
def test_graphs_outlast_an_update_and_follow_weights_that_move(lora_rank):
    policy = with_random_adapters(
        policy_with_kernels("wide_qwen2", "cuda", dtype="bfloat16", lora_rank=lora_rank)
    )
    sampler = LocalSampler(policy)
    runs = []
    policy.layers[0].register_forward_hook(lambda *_: runs.append(1))

    def sample():
        runs.clear()
        (reply,) = ask(sampler, request(max_tokens=20))
        return reply, len(runs)

    def gap_to_the_learner(reply):
        row = Row(PROMPT + list(reply.ids), range(len(PROMPT), len(PROMPT) + len(reply.ids)))
        with torch.no_grad():
            logprobs, _ = policy.network.logprobs([row], 1.0)
        return (logprobs.cpu() - torch.tensor(reply.logprobs)).abs().mean()

    before, _ = sample()
    policy.freeze_reference()
    Learner(policy, LearnerSettings()).learn([random_rows(0)], 0.02)
    after, python_runs = sample()
    assert not python_runs and 5 * gap_to_the_learner(after) < gap_to_the_learner(before)
    with policy.as_reference():
        assert sample()[0].logprobs == before.logprobs
    assert sample()[0].logprobs == after.logprobs


@pytest.mark.gpu
def test_a_model_that_waits_for_the_device_samples_without_graphs():
    policy = policy_with_kernels("llama", "cuda")
    assert LocalSampler(policy)._runner.graphs
    policy.layers[0].register_forward_hook(lambda _, __, output: output.sum().item() and None)
    sampler = LocalSampler(policy)
    assert not sampler._runner.graphs
    assert_same_samples(converse(sampler), converse(LocalSampler(policy_of())))


@pytest.mark.gpu
def test_an_update_repeats_to_the_last_bit():
    gradients = []
    for _ in range(2):
        policy = policy_with_kernels("wide_qwen2", "cuda", dtype="bfloat16")
        hidden, _ = policy.network.forward([entry.row.ids for entry in random_rows(0, length=150)])
        hidden.float().sin().sum().backward()
        gradients.append(gradient_of(policy.layers[0]))
    assert torch.equal(*gradients)
