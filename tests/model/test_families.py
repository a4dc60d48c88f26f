"""Today's families of models, with all their features, against their own code on plain rows."""

import pytest
import torch

from benchmarks.models import tree
from benchmarks.models.families import FAMILIES
from sapwood.model.sampler import LocalSampler


@pytest.mark.parametrize(
    ("device", "dtype"),
    [
        pytest.param("cpu", "float32", marks=pytest.mark.integration),
        pytest.param("cuda", "float32", marks=pytest.mark.gpu),
        pytest.param("cuda", "bfloat16", marks=pytest.mark.gpu),
    ],
)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_samples_and_learns_on_the_tree(family, device, dtype, caplog):
    policy = tree.policy_of(family, device=device, dtype=dtype)
    assert policy.network.why_flat is None
    rows = tree.rollouts(LocalSampler(policy), group=2)
    assert "kernels failed" not in caplog.text

    with torch.no_grad():
        logprobs, _ = policy.network.logprobs([entry.row for entry in rows], 1.0)
    drawn = torch.tensor([logprob for entry in rows for logprob in entry.row.sampler_logprobs])
    gap = (logprobs.cpu() - drawn).abs().mean()
    error = tree.gradient_error(policy, family, rows)
    if dtype == "float32":
        assert gap < 1e-4 and error < 1e-4
    else:  # sharp weights and the choice of experts magnify rounding, so compare with what flat rows lose
        flat = tree.policy_of(family, device=device, dtype=dtype, layout="flat")
        assert gap < 0.1 and error < 2 * tree.gradient_error(flat, family, rows)
