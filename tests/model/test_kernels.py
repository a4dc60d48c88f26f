"""Our own CPU kernels, against torch in float64, and against themselves in other batches."""

import logging
import os
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.nn.functional import rms_norm, silu
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from sapwood.config.settings import LearnerSettings
from sapwood.core.tree import TokenTree
from sapwood.learn.learner import Learner
from sapwood.learn.optimiser import Optimiser
from sapwood.model.attention import Scoring
from sapwood.model.chain import Chain
from sapwood.model.cpu import kernels
from sapwood.model.cpu.attention import KernelAttention
from sapwood.model.cpu.kernels import adam, int16
from sapwood.model.cpu.kernels.library import library
from tests.support.models import gradient_of, policy_of, random_rows, relative_error

pytestmark = pytest.mark.usefixtures("with_kernels")


def forget_the_library():
    library.cache_clear()
    kernels._kernel.cache_clear()


@pytest.fixture(params=[(1, None), (3, None), (2, 4), (2, 16)], ids=str, autouse=True)
def threads_and_lanes(request, monkeypatch):
    """This processor's own vectors, and emulated ones of the widths of NEON and AVX-512."""
    threads, lanes = request.param
    if lanes:
        monkeypatch.setenv("CC", f"{os.environ.get('CC', 'cc')} -DEMULATED_LANES={lanes}")
        forget_the_library()
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    torch.manual_seed(threads)
    yield
    torch.set_num_threads(before)
    if lanes:
        forget_the_library()


def doubles(*tensors):
    return [tensor.detach().double().requires_grad_() for tensor in tensors]


def assert_close(ours, expected):
    for one, other in zip(ours, expected, strict=True):
        assert relative_error(one, other) < 3e-6


@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 7, 5), (16, 64, 48), (33, 130, 101), (150, 2100, 50)])
def test_a_linear_layer_is_right_and_gives_a_token_the_same_bits_in_any_batch(shape):
    tokens, inputs, outputs = shape
    x = torch.randn(tokens, inputs)
    weight = torch.randn(outputs, inputs)
    whole = kernels.linear(x, weight)
    assert_close([whole], [x.double() @ weight.double().T])
    for size in (1, 5, 17):
        assert torch.equal(torch.cat([kernels.linear(part, weight) for part in x.split(size)]), whole)
    assert torch.equal(kernels.linear(x, weight[outputs // 2 :]), whole[:, outputs // 2 :])


def both_layouts(matrix):
    return matrix, matrix.T.contiguous().T


@pytest.mark.parametrize("shape", [(1, 1, 1), (7, 5, 3), (13, 257, 200), (100, 513, 70), (197, 256, 33)])
def test_a_product_in_int16_is_close_and_gives_a_token_the_same_bits_in_any_batch(shape):
    tokens, inputs, outputs = shape
    # Each line has a scale of its own, so one that is far smaller than the others is no less exact.
    x = torch.randn(tokens, inputs) * 10 ** torch.linspace(-9, 6, tokens)[:, None]
    weight = torch.randn(outputs, inputs) * 10 ** torch.linspace(3, -3, outputs)[:, None]
    exact = x.double() @ weight.double().T
    lengths = x.norm(dim=1)[:, None] * weight.norm(dim=1)
    for left in both_layouts(x):
        for right in both_layouts(weight.T):
            total = exact.float()
            int16.add_matmul(total, left, right)
            for error in (int16.matmul(left, right) - exact, total - 2 * exact):
                assert (error / lengths).abs().max() < 7e-5

    whole = int16.matmul(x, weight.T)
    rounded = int16.rounded(weight.T)
    for size in (1, 5, 17):
        assert torch.equal(torch.cat([int16.matmul(part, rounded) for part in x.split(size)]), whole)
    assert torch.equal(int16.matmul(x, weight[outputs // 2 :].T), whole[:, outputs // 2 :])


@pytest.mark.parametrize("size", [1e-30, 1e-22, 1e-18, 1, 1e17])
def test_no_sum_in_int16_overflows(size):
    # A line with itself gives the largest sum, and one with a single number has the largest number.
    x = size * torch.stack([torch.ones(600), -torch.eye(600)[7], torch.randn(600), torch.zeros(600)])
    for left in both_layouts(x):
        expected = x.double() @ x.double().T / size
        torch.testing.assert_close(
            int16.matmul(left, left.T / size), expected.float(), rtol=1e-3, atol=1e-2 * size + 1e-16
        )


@pytest.mark.parametrize("value", [torch.nan, torch.inf, 1e30])
def test_int16_passes_on_what_is_not_finite_and_spares_other_rows(value):
    x = torch.randn(3, 300)
    x[1, 290] = value
    for left in both_layouts(x):
        assert int16.matmul(left, torch.randn(300, 5)).isfinite().any(1).tolist() == [True, False, True]


def test_adam_in_bfloat16_follows_torchs_and_repeats():
    # The gradient shrinks, so the second moment falls by less at each step than bfloat16 can tell.
    slopes = torch.randn(400, 1101) + 0.3
    slopes[50:] *= 0.1

    def run(is_compact):
        weight = torch.nn.Parameter(torch.ones(1101))
        unused = torch.nn.Parameter(torch.ones(3))
        settings = LearnerSettings(weight_decay=0.1, max_grad_norm=20, betas=(0.9, 0.999))
        optimiser = Optimiser({"weight": weight, "unused": unused}, settings, is_compact=is_compact)
        for slope in slopes:
            weight.grad = slope.clone()
            optimiser.step(1e-3)
        assert unused.tolist() == [1, 1, 1] and weight._version >= is_compact * len(slopes)
        return weight.detach() - 1, optimiser.moments[weight]["exp_avg_sq"]

    (change, squares), (plain_change, plain_squares) = run(True), run(False)
    assert squares.dtype == torch.bfloat16
    assert relative_error(change, plain_change) < 0.01
    assert squares.float().mean().item() == pytest.approx(plain_squares.mean().item(), rel=0.005)
    assert torch.equal(run(True)[0], change)


def test_threads_of_the_caller_can_use_the_kernels_at_once():
    threads = torch.get_num_threads()
    weight = torch.randn(300, 200)
    inputs = [torch.randn(count, 200) for count in range(1, 120)]
    with ThreadPoolExecutor(3, initializer=torch.set_num_threads, initargs=[threads]) as pool:
        results = list(pool.map(lambda x: kernels.linear(x, weight), inputs))
    assert all(torch.equal(y, kernels.linear(x, weight)) for x, y in zip(inputs, results, strict=True))


@pytest.mark.parametrize("shape", [(1, 3), (5, 16), (2, 70, 203)])
def test_the_norm_and_the_gate_are_right_both_ways(shape):
    x, up, slope = (torch.randn(shape) * 3 for _ in range(3))
    weight = torch.randn(shape[-1])

    plain = doubles(x, weight)
    y = rms_norm(plain[0], shape[-1:], plain[1], 0.1)
    assert_close([kernels.rms_norm(x, weight, 0.1)], [y])
    assert_close(kernels.rms_norm_backward(slope, x, weight, 0.1), torch.autograd.grad(y, plain, slope))

    plain = doubles(x, up)
    y = silu(plain[0]) * plain[1]
    assert_close([kernels.silu_gate(x, up)], [y])
    assert_close(kernels.silu_gate_backward(slope, x, up), torch.autograd.grad(y, plain, slope))


@pytest.mark.parametrize("head_dim", [2, 20, 64])
def test_the_rotary_embedding_has_the_bits_of_transformers(head_dim):
    x = torch.randn(7, 3, head_dim)
    cos, sin = torch.randn(2, 1, 7, head_dim)
    expected, _ = apply_rotary_pos_emb(x[None], x[None], cos, sin, unsqueeze_dim=2)
    assert torch.equal(kernels.rotate(x, cos, sin), expected[0])


def test_the_gate_is_right_far_from_zero_and_passes_on_what_is_not_finite():
    x = torch.tensor([[-1e4, -100, -59, -20, 0, 20, 61, 100, 1e4, torch.nan]])
    ours = kernels.silu_gate(x, torch.ones_like(x))
    torch.testing.assert_close(ours, silu(x), rtol=1e-6, atol=1e-20, equal_nan=True)


@pytest.mark.parametrize("width", [1, 13, 50_001])
def test_a_softmaxs_summary_is_right(width):
    logits = torch.randn(9, width) * torch.arange(1, 10)[:, None] - 30
    entropy = torch.distributions.Categorical(logits=logits.double()).entropy()
    expected = torch.stack([logits.double().logsumexp(1), entropy], 1)
    torch.testing.assert_close(kernels.softmax_summary(logits), expected.float(), rtol=1e-6, atol=2e-6)


@pytest.mark.parametrize("window", [None, 1, 5, 64, 100])
@pytest.mark.parametrize(("heads", "kv_heads", "head_dim"), [(9, 3, 64), (2, 2, 6), (4, 1, 20)])
def test_attention_is_right_both_ways_and_gives_a_row_the_same_bits_in_any_pass(
    heads, kv_heads, head_dim, window
):
    tree = TokenTree()
    paths = {}
    for entry in random_rows(heads, length=110):
        path = np.array(tree.insert([1] * 40 + entry.row.ids), np.int32)
        paths |= {node: path[: depth + 1] for depth, node in enumerate(path.tolist())}
    assert max(map(len, paths.values())) > 128
    inputs = [
        torch.randn(len(tree), count, head_dim, requires_grad=True) for count in (heads, kv_heads, kv_heads)
    ]

    def attend(nodes):
        chains = [Chain(paths[node], 1) for node in nodes]
        return KernelAttention(chains, window)(None, inputs[0][nodes], *inputs[1:], Scoring(0.3))

    visible = torch.zeros(len(tree), len(tree), dtype=torch.bool)
    for node, path in paths.items():
        visible[node, path[-(window or len(path)) :]] = True
    plain = doubles(*inputs)
    expected = torch.nn.functional.scaled_dot_product_attention(
        *(x.transpose(0, 1) for x in plain), visible, scale=0.3, enable_gqa=True
    ).transpose(0, 1)
    whole = attend(list(range(len(tree))))
    assert_close([whole], [expected])
    slope = torch.randn_like(whole)
    gradients = torch.autograd.grad(whole, inputs, slope), torch.autograd.grad(expected, plain, slope)
    for ours, theirs in zip(*gradients, strict=True):
        torch.testing.assert_close(ours, theirs.float(), rtol=1e-4, atol=1e-4)

    for count in (1, 7, 50):
        nodes = random.Random(count).sample(range(len(tree)), count)
        assert torch.equal(attend(nodes), whole[nodes])

    # As in the sampler's cache, where each head's rows lie together.
    inputs[1:] = [x.transpose(0, 1).contiguous().transpose(0, 1) for x in inputs[1:]]
    by_head = attend(list(range(len(tree))))
    assert torch.equal(by_head, whole)
    assert all(map(torch.equal, torch.autograd.grad(by_head, inputs, slope), gradients[0]))


def test_a_tensor_of_another_kind_or_shape_never_reaches_a_kernel():
    with pytest.raises(TypeError, match="float32"):
        kernels.linear(torch.ones(2, 3).bfloat16(), torch.ones(4, 3))
    with pytest.raises(TypeError, match="shape"):
        kernels.linear(torch.ones(2, 3), torch.ones(4, 5))


@pytest.mark.parametrize("compiler", ["false", "no-such-compiler"])
def test_without_a_compiler_torchs_kernels_give_the_same_gradient(monkeypatch, caplog, compiler):
    policies = [policy_of("wide_qwen2")]
    monkeypatch.setenv("CC", compiler)
    library.cache_clear()
    try:
        with caplog.at_level(logging.INFO):
            policies.append(policy_of("wide_qwen2"))
    finally:
        monkeypatch.undo()
        library.cache_clear()
    assert "C compiler" in caplog.text
    assert [bool(policy.reusable_outputs) for policy in policies] == [True, False]
    for policy in policies:
        Learner(policy, LearnerSettings()).backward(random_rows(0))
    assert relative_error(*(gradient_of(policy.network.model) for policy in policies)) < 1e-5


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("shape", [(1,), (3, 7), (600,)])
def test_gathered_rows_are_those_of_the_table(shape, dtype):
    table = torch.randn(90, 3, *shape).to(dtype)[:, 1]
    rows = torch.randint(90, (200,), dtype=torch.int32)
    assert kernels.gather(table.numpy(), rows.numpy()).equal(table[rows].float())


@pytest.mark.parametrize("count", [1, 4096, 300_001])
def test_a_gradients_sum_of_squares_is_right(count):
    gradient = torch.randn(count)
    assert_close([adam.sum_of_squares(gradient)], [gradient.double().square().sum()])
