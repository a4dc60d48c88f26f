"""The GPU's kernels, on a GPU or in Triton's interpreter, which has no bfloat16."""

import os

import pytest

from sapwood.model.gpu.tuning import tune_for_gpu
from tests.support.models import policy_of

IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
ON_GPU = pytest.param("cuda", marks=pytest.mark.gpu)
DEVICES = [pytest.param("cpu", marks=pytest.mark.integration), ON_GPU] if IS_INTERPRETED else [ON_GPU]


def policy_with_kernels(architecture, device, **settings):
    settings = {"dtype": "float32"} | settings
    if device == "cuda":
        policy = policy_of(architecture, device=device, **settings)
    else:
        policy = policy_of(architecture, layout="blocks", tuned=False, **settings)
        policy.network = tune_for_gpu(policy.network, with_layers=True)
    assert policy.network.sparse_attention
    return policy
