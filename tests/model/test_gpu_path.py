"""What is meant for a GPU, checked on the CPU as far as that goes."""

import logging

import pytest
import torch

from sapwood import RunError
from sapwood.config.settings import LearnerSettings
from sapwood.learn import optimiser
from sapwood.learn.learner import Learner
from sapwood.model.network import Network
from sapwood.model.sampler import LocalSampler
from sapwood.train import train
from tests.support.models import (
    gradient_of,
    policy_of,
    random_rows,
    relative_error,
)
from tests.support.runs import metrics_of
from tests.support.sampling import ask, request


def test_a_gradients_norm_is_summed_in_slices(monkeypatch):
    monkeypatch.setattr(optimiser, "MAX_DOT_ELEMENTS", 4)
    assert optimiser.sum_of_squares(torch.arange(10.0).view(2, 5)) == 285


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_sampling_in_bfloat16_leaves_the_master_weights_as_they_were(device):
    policy = policy_of(dtype="bfloat16", device=device)
    masters = policy.trained
    sampler = LocalSampler(policy)
    seen = set()
    policy.layers[0].mlp.up_proj.register_forward_hook(lambda linear, *_: seen.add(linear.weight.dtype))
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
