"""The CPU's own layers against torch's. tests/learn/test_learner.py checks them again inside whole models."""

import os
import subprocess
import sys

import pytest
import torch

from sapwood.config.models import ModelSettings
from sapwood.model import hardware
from sapwood.model.cpu import matmul, upcast
from sapwood.model.cpu.rows import TORCH_KERNELS
from sapwood.model.lean import use_lean_layers
from sapwood.model.recompute import recomputable, recomputing_in_backward
from tests.support.models import plain_model, relative_error


@pytest.mark.parametrize("onednn", sorted({False, matmul.HAS_ONEDNN}))
@pytest.mark.parametrize("shape", [(1, 5, 7), (33, 1, 64), (17, 130, 1), (70, 96, 40)])
def test_matmuls_equal_torchs_in_every_layout(monkeypatch, onednn, shape):
    monkeypatch.setattr(matmul, "prefers_onednn", lambda: onednn)
    torch.manual_seed(0)
    left = torch.randn(shape[:2])
    right = torch.randn(shape[1:])
    for ours in (left, left.T.contiguous().T, left.repeat(1, 2)[:, : shape[1]]):
        for theirs in (right, right.T.contiguous().T):
            assert relative_error(matmul.matmul(ours, theirs), left @ right) < 1e-5
            total = torch.ones(shape[0], shape[2])
            matmul.add_matmul(total, ours, theirs)
            assert relative_error(total, 1 + left @ right) < 1e-5


@pytest.mark.parametrize("length", [1, 40])
def test_upcast_layers_equal_bfloat16s_own(monkeypatch, length):
    monkeypatch.setattr(upcast, "LARGE_WEIGHT", 0)
    monkeypatch.setattr(upcast, "TILE_ELEMENTS", 700)
    model = plain_model("llama", attention_bias=True).bfloat16()
    layer = model.model.layers[0].self_attn.q_proj
    torch.nn.init.normal_(layer.bias)
    x = torch.randn(2, length, layer.in_features)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        plain = layer(x)
        upcast.use_upcast_linears(model)
        assert type(layer) is not torch.nn.Linear
        torch.testing.assert_close(layer(x), plain)


def test_only_modules_that_compute_the_same_are_replaced():
    def replaced(model):
        use_lean_layers(model, TORCH_KERNELS)
        return {type(module).__name__ for module in model.modules() if "forward" in vars(module)}

    assert replaced(plain_model("llama")) == {"LlamaRMSNorm", "LlamaMLP"}
    assert replaced(plain_model("llama", hidden_act="gelu")) == {"LlamaRMSNorm"}
    assert replaced(plain_model("gemma3")) == {"Gemma3RMSNorm"}


def test_a_recomputable_tensor_is_made_once_more_and_gives_the_same_gradient():
    calls = []
    x = torch.arange(6.0).view(2, 3).requires_grad_()
    with recomputing_in_backward():
        y = recomputable(lambda value: calls.append(1) or value * 2, x)
        total = y[1].sin().sum() + y.T.square().sum()
    plain_total = (2 * x)[1].sin().sum() + (2 * x).square().sum()
    assert torch.equal(torch.autograd.grad(total, x)[0], torch.autograd.grad(plain_total, x)[0])
    assert len(calls) == 2


def test_a_recomputable_tensor_that_was_changed_in_place_is_kept():
    x = torch.ones(3, requires_grad=True)
    with recomputing_in_backward():
        total = recomputable(torch.add, x, 1).add_(5).square().sum()
    assert torch.autograd.grad(total, x)[0].tolist() == [14, 14, 14]


@pytest.mark.parametrize(
    ("cuda", "native", "mps", "expected"),
    [
        (True, True, False, "cuda, bfloat16"),
        (True, False, False, "cuda, float32"),
        (False, False, True, "mps, float32"),
        (False, False, False, "cpu, float32"),
    ],
)
def test_the_device_and_the_number_type_follow_the_machine(monkeypatch, cuda, native, mps, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: cuda)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: native)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
    assert str(hardware.choose_hardware(ModelSettings(name="x"))) == expected


@pytest.mark.usefixtures("with_kernels")
def test_the_kernels_threads_get_other_cores_when_openmp_binds_the_caller_to_one():
    program = """
import os, psutil, torch
from sapwood.model.cpu import kernels
x = torch.ones(512, 512) + 1
before = {thread.id for thread in psutil.Process().threads()}
kernels.linear(x, x)
(helper,) = {thread.id for thread in psutil.Process().threads()} - before
print(len(os.sched_getaffinity(0) | os.sched_getaffinity(helper)))
"""
    bound = os.environ | {"OMP_PROC_BIND": "true", "OMP_NUM_THREADS": "2"}
    cores = subprocess.check_output([sys.executable, "-c", program], env=bound, text=True)
    assert int(cores) >= min(2, len(os.sched_getaffinity(0)))
