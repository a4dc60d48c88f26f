"""What is meant for a GPU, checked on the CPU as far as that goes."""

import logging
from dataclasses import replace

import pytest
import torch

from sapwood import RunError
from sapwood.config.settings import LearnerSettings
from sapwood.learn import optimiser
from sapwood.learn.learner import Learner
from sapwood.learn.packing import pack
from sapwood.learn.passes import infer
from sapwood.model.network import Network
from sapwood.model.sampler import LocalSampler
from sapwood.model.sparse import tree_mask
from sapwood.train import train
from tests.support.models import (
    chains_of,
    gradient_of,
    plain_logprobs,
    plain_model,
    policy_of,
    random_rows,
    relative_error,
)
from tests.support.runs import metrics_of
from tests.support.sampling import ask, request


def with_trunk(rows, length=300):
    """After so long a prompt there are full tiles, in which the kernel skips the mask."""
    trunk = [n % 11 for n in range(length)]

    def longer(row):
        return replace(row, ids=trunk + row.ids, sampled=[length + position for position in row.sampled])

    return [replace(entry, row=longer(entry.row)) for entry in rows]


def tiles_of(counts, columns):
    tiles = torch.zeros(columns.shape[2:], dtype=torch.bool)
    for row, (count, listed) in enumerate(zip(counts[0, 0], columns[0, 0], strict=True)):
        tiles[row, listed[:count]] = True
    return tiles


def as_the_kernel_sees(mask, tile):
    """Full tiles whole, partial ones through the mask's function, and no others."""
    partial, full = (
        tiles_of(*lists).repeat_interleave(tile, 0).repeat_interleave(tile, 1)
        for lists in [(mask.kv_num_blocks, mask.kv_indices), (mask.full_kv_num_blocks, mask.full_kv_indices)]
    )
    queries, keys = map(torch.arange, full.shape)
    return full | (partial & mask.mask_mod(0, 0, queries[:, None], keys))


@pytest.mark.parametrize("window", [None, 3, 11])
@pytest.mark.parametrize("seed", range(8))
def test_the_sparse_mask_shows_each_token_its_root_path_alone(seed, window):
    sequences = [entry.row.ids for entry in random_rows(seed, length=30)]
    chains = chains_of(sorted(sequences) if seed % 2 else sequences)
    chains = chains[seed % 3 :]  # the nodes of the others are then those of earlier passes
    seen = as_the_kernel_sees(tree_mask(chains, window, torch.device("cpu"), tile=4), 4)
    lengths = [
        (chain.path, len(chain.path) - back) for chain in chains for back in reversed(range(chain.count))
    ]
    for row, (path, length) in zip(seen, lengths, strict=False):
        assert row.nonzero().flatten().tolist() == path[:length][-(window or length) :].tolist()
    assert seen.any(1).all()  # padding too


def test_the_sparse_mask_skips_other_branches():
    prompt = list(range(512))
    mask = tree_mask(chains_of(prompt + [1000 + n] * 256 for n in range(32)), None, torch.device("cpu"))
    assert mask.sparsity() > 90 and mask.full_kv_num_blocks.sum() > 4 * mask.kv_num_blocks.sum()


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("architecture", ["qwen3", "gemma3"])
def test_sparse_attention_gives_the_plain_logprobs(architecture):
    rows = with_trunk(random_rows(1, length=40))
    model = plain_model(architecture)
    network = replace(policy_of(architecture, layout="blocks").network, sparse=True)
    batches = pack(rows, 400, as_tree=True)
    assert len(batches) > 1
    ours = infer(batches, lambda some, prefixes: network.logprobs(some, 1.0, prefixes)[0])
    for entry in rows:
        assert relative_error(ours[entry], plain_logprobs(model, entry.row)) < 1e-5


def test_a_gradients_norm_is_summed_in_slices(monkeypatch):
    monkeypatch.setattr(optimiser, "MAX_DOT_ELEMENTS", 4)
    assert optimiser.sum_of_squares(torch.arange(10.0).view(2, 5)) == 285


@pytest.mark.gpu
@pytest.mark.parametrize("checkpointing", [False, True])
def test_sparse_attention_gives_the_gradient_of_dense_blocks(checkpointing):
    gradients = []
    for layout in ("auto", "blocks"):
        policy = policy_of("wide_qwen2", device="cuda", dtype="float32", layout=layout)
        assert policy.network.sparse == (layout == "auto")
        Learner(policy, LearnerSettings(gradient_checkpointing=checkpointing)).backward(
            with_trunk(random_rows(2, length=90))
        )
        gradients.append(gradient_of(policy.network.model))
    assert relative_error(*gradients) < 1e-3


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_sampling_in_bfloat16_leaves_the_master_weights_as_they_were(device):
    policy = policy_of(dtype="bfloat16", device=device)
    masters = policy.trained
    seen = set()
    policy.layers[0].mlp.up_proj.register_forward_hook(lambda linear, *_: seen.add(linear.weight.dtype))
    sampler = LocalSampler(policy)
    seen.clear()
    ask(sampler, request())
    assert seen == {torch.bfloat16} and {weight.dtype for weight in masters.values()} == {torch.float32}
    assert all(policy.trained[name] is weight for name, weight in masters.items())


@pytest.mark.gpu
@pytest.mark.parametrize("lora_rank", [0, 4])
def test_a_run_on_a_gpu_samples_what_it_learns(recipe, tmp_path, lora_rank):
    train(recipe, out=tmp_path / "run", overrides={"model.device": "cuda", "model.lora_rank": lora_rank})
    assert 0 < max(line["logprob_gap/mean"] or 0 for line in metrics_of(tmp_path / "run")) < 0.1


def with_room_for(tokens, monkeypatch):
    def run(network, ids, *rest, run=Network.run_pass):
        if len(ids) > tokens:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return run(network, ids, *rest)

    monkeypatch.setattr(Network, "run_pass", run)


def test_running_out_of_memory_shrinks_the_micro_batch_and_changes_nothing(monkeypatch, caplog):
    rows = random_rows(3, count=30)
    policies = [policy_of(), policy_of()]
    roomy = Learner(policies[0], LearnerSettings()).backward(rows)
    with_room_for(max(len(entry.row.ids) for entry in rows) + 10, monkeypatch)
    with caplog.at_level(logging.WARNING):
        learner = Learner(policies[1], LearnerSettings())
        tight = learner.backward(rows)
        warnings = len(caplog.records)
        learner.backward(rows)
    assert 0 < warnings == len(caplog.records) and tight.micro_batches > roomy.micro_batches
    assert len(tight.entropies) == len(roomy.entropies)
    assert relative_error(*(gradient_of(policy.network.model) for policy in policies)) < 1e-5


def test_a_row_that_does_not_fit_alone_is_named(monkeypatch):
    learner = Learner(policy_of(), LearnerSettings())
    with_room_for(3, monkeypatch)
    with pytest.raises(RunError, match=r"one row of \d+ tokens.*gradient_checkpointing"):
        learner.backward(random_rows(0))


def test_a_sampler_that_runs_out_of_memory_names_its_cache(monkeypatch):
    sampler = LocalSampler(policy_of())
    with_room_for(0, monkeypatch)
    with pytest.raises(RunError, match="cache_gb"):
        ask(sampler, request())
