"""Each of the GPU's kernels against the plain formula in float64."""

import random

import numpy as np
import pytest
import torch
from torch.nn.functional import silu

from sapwood.model.attention import Scoring
from sapwood.model.block_attention import BlockAttention
from sapwood.model.chain import nodes_of
from sapwood.model.gpu.attention import SparseAttention
from sapwood.model.gpu.kernels import cached, rows
from sapwood.model.gpu.kernels.softmax import in_one_width
from sapwood.model.gpu.tiles import plan_tiles
from tests.support.gpu import IS_INTERPRETED
from tests.support.models import chains_of, random_rows, relative_error

HARDWARE = [
    *([("cpu", torch.float32)] if IS_INTERPRETED else []),
    pytest.param("cuda", torch.float32, marks=pytest.mark.gpu),
    pytest.param("cuda", torch.bfloat16, marks=pytest.mark.gpu),
]
TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 1e-2}
# Heads, those of keys, the width of keys and of values, window, soft cap, sinks.
SHAPES = {
    "qwen3": (4, 2, 128, 128, None, None, False),
    "smollm": (3, 1, 64, 64, None, None, False),
    "gpt_oss": (8, 1, 64, 64, 20, None, True),
    "gemma2": (2, 1, 256, 256, 70, 1.5, False),
    "deepseek": (2, 2, 24, 8, None, None, False),
}


def random_chains(seed, length=60):
    sequences = [entry.row.ids for entry in random_rows(seed, count=6, length=length)]
    chains = chains_of(sorted(sequences) if seed % 2 else sequences)
    return chains[seed % 3 :] or chains  # the nodes of the others are then those of earlier passes


def visible_by(chains, nodes, window):
    ends = [(chain.path, len(chain.path) - back) for chain in chains for back in reversed(range(chain.count))]
    visible = torch.zeros(len(ends), nodes, dtype=torch.bool)
    for row, (path, end) in zip(visible, ends, strict=True):
        row[path[:end][-(window or end) :].tolist()] = True
    return visible


def plain_attention(query, keys, values, sinks, visible, cap):
    keys, values = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (keys, values))
    logits = 0.2 * torch.einsum("qhd,khd->hqk", query, keys)
    if cap:
        logits = cap * torch.tanh(logits / cap)
    sink_logits = sinks[:, None, None].expand(-1, len(query), 1)
    weights = torch.cat([logits.masked_fill(~visible, -torch.inf), sink_logits], 2).softmax(2)
    return torch.einsum("hqk,khd->qhd", weights[:, :, :-1], values)


def attention_case(shape, chains, device, dtype):
    """Return our inputs, the same in float64, the scoring, and the plain output."""
    heads, kv_heads, key_width, value_width, window, cap, has_sinks = SHAPES[shape]
    nodes = 1 + int(nodes_of(chains).max())
    sizes = [
        (len(nodes_of(chains)), heads, key_width),
        (nodes, kv_heads, key_width),
        (nodes, kv_heads, value_width),
    ]
    torch.manual_seed(0)
    ours = [torch.randn(size).to(device, dtype).requires_grad_() for size in [*sizes, (heads,)]]
    exact = [x.detach().cpu().double().requires_grad_() for x in ours]
    sinks = exact[3] if has_sinks else torch.full([heads], -torch.inf)
    expected = plain_attention(*exact[:3], sinks, visible_by(chains, nodes, window), cap)
    count = 3 + has_sinks
    return ours[:count], exact[:count], Scoring(0.2, cap, ours[3] if has_sinks else None), expected


def assert_same_with_gradients(output, inputs, expected, exact):
    weights = torch.randn(expected.shape).to(output)
    ours = [output, *torch.autograd.grad(output, inputs, weights)]
    plain = [expected, *torch.autograd.grad(expected, exact, weights.to(expected))]
    for one, other in zip(ours, plain, strict=True):
        assert relative_error(one.cpu(), other) < TOLERANCES[output.dtype]


@pytest.mark.parametrize("window", [None, 3, 11])
@pytest.mark.parametrize("seed", range(8))
def test_the_listed_tiles_show_each_token_its_root_path_alone(seed, window):
    chains = random_chains(seed, 30)
    nodes = 1 + int(nodes_of(chains).max())
    tiles = plan_tiles(chains, nodes, window, side=4)

    def pairs(lists, count):
        return {(tile, other) for tile in range(count) for other in lists[lists[tile] : lists[tile + 1]]}

    listed = pairs(tiles.keys_by_query, len(tiles.queries))
    assert {pair[::-1] for pair in pairs(tiles.queries_by_key, len(tiles.keys))} == listed
    seen = np.zeros((len(tiles.queries), 4, len(tiles.keys), 4), bool)
    for query_tile, key_tile in listed:
        rank, depth = tiles.queries[query_tile, :, :, None]
        first, last, key_depth = tiles.keys[key_tile]
        in_reach = (key_depth <= depth) & (depth - key_depth < (window or nodes))
        seen[query_tile, :, key_tile] = (first <= rank) & (rank <= last) & in_reach
    expected = visible_by(chains, nodes, window)
    assert seen.reshape(4 * len(seen), -1).nonzero()[0].size == expected.sum()  # so padding sees nothing
    assert np.array_equal(seen.reshape(4 * len(seen), -1)[: len(expected), :nodes], expected)


def test_the_tiles_of_other_branches_are_skipped():
    chains = chains_of(list(range(512)) + [1000 + n] * 256 for n in range(32))
    tiles = plan_tiles(chains, 512 + 32 * 256, None, side=64)
    trunk = 8 * 9 // 2
    branch = 4 * 8 + 4 * 5 // 2
    assert len(tiles.keys_by_query) - len(tiles.queries) - 1 == trunk + 32 * branch


@pytest.mark.parametrize(("device", "dtype"), HARDWARE)
@pytest.mark.parametrize("attention", [SparseAttention, BlockAttention])
@pytest.mark.parametrize(("seed", "shape"), list(enumerate(SHAPES)))
def test_the_learners_attention_is_the_plain_one(seed, shape, attention, device, dtype):
    chains = random_chains(seed, 50 if device == "cpu" else 400)
    inputs, exact, scoring, expected = attention_case(shape, chains, device, dtype)
    output = attention(chains, SHAPES[shape][4])(None, *inputs[:3], scoring)
    assert_same_with_gradients(output, inputs, expected, exact)


@pytest.mark.parametrize(("device", "dtype"), HARDWARE)
@pytest.mark.parametrize("min_programs", [1, 4096])
@pytest.mark.parametrize(("seed", "shape"), list(enumerate(SHAPES)))
@torch.no_grad()
def test_the_samplers_attention_is_the_plain_one(seed, shape, min_programs, device, dtype, monkeypatch):
    monkeypatch.setattr(cached, "_MIN_PROGRAMS", min_programs)
    monkeypatch.setattr(cached, "_MAX_PROGRAMS", 3)
    monkeypatch.setattr(cached, "_MAX_SPLITS", 2 if device == "cpu" else 16)
    rng = random.Random(seed)
    whole = random_chains(seed, 120 if device == "cpu" else 1500)[-3:]
    chains = [type(chain)(chain.path, rng.choice([1, 3, min(20, len(chain.path))])) for chain in whole]
    inputs, _, scoring, expected = attention_case(shape, chains, device, dtype)
    query, keys, values = in_one_width(*inputs[:3])

    cache = torch.full((2, len(keys) + 5, *keys.shape[1:]), torch.nan, dtype=dtype, device=device)
    addresses = torch.tensor([part.data_ptr() for part in cache], device=device)
    nodes = torch.cat([torch.randperm(len(keys)), torch.tensor([-1])]).to(device)
    cached.store(addresses, nodes, keys[nodes], values[nodes])
    assert cache[:, len(keys) :].isnan().all()

    tables = [torch.tensor(chain.path, device=device) for chain in chains]
    most_rows = cached.block_rows(query.shape[1] // keys.shape[1])
    layout = cached.lay_out_blocks(chains, [table.data_ptr() for table in tables], len(query) + 2, most_rows)
    blocks = cached.Blocks(torch.tensor(layout, device=device), most_rows)
    padded = torch.cat([query, query[:2]])
    output = cached.attend(addresses, padded, keys.shape[1], blocks, SHAPES[shape][4], scoring).cpu()
    assert relative_error(output[:-2, :, : expected.shape[2]], expected) < TOLERANCES[dtype]
    assert not output[-2:].any()


@pytest.mark.parametrize(("device", "dtype"), HARDWARE)
@pytest.mark.parametrize("shape", [(1, 3, 16), (37, 3, 96), (3, 1, 2560)])
def test_the_row_kernels_are_the_plain_ones(shape, device, dtype, monkeypatch):
    monkeypatch.setattr(rows, "_MAX_PARTS", 2)
    torch.manual_seed(0)
    x, other, gradient = torch.randn(3, *shape).to(device, dtype)
    weight = torch.randn(shape[2], device=device, requires_grad=True)
    angles = torch.randn(1, shape[0], shape[2] // 2, device=device).repeat(1, 1, 2)

    def check(ours, formula, *inputs):
        exact = [tensor.detach().double().requires_grad_() for tensor in inputs]
        output = formula(*exact)
        plain = [output, *torch.autograd.grad(output, exact, gradient.double())]
        for one, expected in zip(ours, plain, strict=True):
            assert relative_error(one, expected) < TOLERANCES[dtype]

    def rotated(x):
        first, second = x.chunk(2, 2)
        return x * angles[0, :, None].cos() + torch.cat([-second, first], 2) * angles[0, :, None].sin()

    normed = [rows.rms_norm(x, weight, 0.1, dtype), *rows.rms_norm_backward(gradient, x, weight, 0.1)]
    check(normed, lambda x, weight: weight * x * (x.square().mean(2, True) + 0.1).rsqrt(), x, weight)
    gated = [rows.silu_gate(x, other), *rows.silu_gate_backward(gradient, x, other)]
    check(gated, lambda gate, up: silu(gate) * up, x, other)
    turns = [rows.rotate(x, angles.cos(), angles.sin()), rows.rotate(gradient, angles.cos(), -angles.sin())]
    check(turns, rotated, x)
