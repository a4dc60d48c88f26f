"""The sampler's paged cache for a GPU, checked on the CPU, where FlexAttention runs in its slow form."""

import gc
import random
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from sapwood.core.sampling import token_ids
from sapwood.model import sparse
from sapwood.model.cache import TreeCache
from sapwood.model.jobs import SamplingJob
from sapwood.model.paged import attention
from sapwood.model.paged.passes import PagedPasses
from sapwood.model.paged.tree import PAGE, PagedTree
from sapwood.model.passes import bytes_per_token
from sapwood.model.sampler import LocalSampler
from sapwood.model.tree_decoder import TreeDecoder
from tests.support.models import policy_of
from tests.support.sampling import ask, converse, request


def as_the_kernel_does(query, keys, values, *, block_mask, scale, enable_gqa):
    """Reads only the listed pages, which the slow form ignores."""
    batch, _, queries, _ = query.shape
    columns = block_mask.kv_indices[:, 0].long()  # [batch, query tiles, pages]
    is_listed = torch.arange(columns.shape[2]) < block_mask.kv_num_blocks[:, 0, :, None]
    listed = torch.zeros_like(is_listed).scatter(2, columns, is_listed)
    listed = listed.repeat_interleave(PAGE, 2).repeat_interleave(sparse.TILE, 1)[:, :queries]
    indices = (
        torch.arange(batch)[:, None, None],
        0,
        torch.arange(queries)[:, None],
        torch.arange(keys.shape[2]),
    )
    visible = listed & block_mask.mask_mod(*indices)
    keys, values = (x.expand(batch, -1, -1, -1) for x in (keys, values))
    return torch.nn.functional.scaled_dot_product_attention(
        query, keys, values, visible[:, None], scale=scale, enable_gqa=enable_gqa
    )


@pytest.fixture
def quick_kernel(monkeypatch):
    monkeypatch.setattr(attention, "flex", lambda *_, **__: as_the_kernel_does)


def sampler_of(policy, pages):
    policy.network = replace(policy.network, sparse=True)
    sampler = LocalSampler(policy, (pages * PAGE + 1) * bytes_per_token(policy.network) / 1e9)
    assert sampler.capacity == PagedPasses.longest_context(pages * PAGE)  # so it has passed its check
    return sampler


def assert_same_samples(ours, expected):
    assert [row.ids for row in ours] == [row.ids for row in expected]
    for one, other in zip(ours, expected, strict=True):
        assert one.sampler_logprobs == pytest.approx(other.sampler_logprobs, abs=1e-4)


@pytest.mark.usefixtures("quick_kernel")
@pytest.mark.parametrize("pages", [7, 24])
@pytest.mark.parametrize("architecture", ["qwen3", "gemma3", "mistral", "gpt2"])
def test_a_paged_cache_samples_what_a_plain_one_does(architecture, pages, monkeypatch):
    monkeypatch.setattr(attention, "_FIRST_ROWS", 4)
    options = {"prompt": [n % 7 for n in range(2 * PAGE - 8)], "episodes": 10}
    sampler = sampler_of(policy_of(architecture, layout="blocks"), pages)
    assert_same_samples(
        converse(sampler, **options), converse(LocalSampler(policy_of(architecture)), **options)
    )
    assert sampler.usage.evicted_tokens or pages > 7


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_so_it_does_through_flex_attention(device):
    sampler = sampler_of(policy_of("qwen3", device=device, dtype="float32", layout="blocks"), 24)
    assert_same_samples(converse(sampler), converse(LocalSampler(policy_of("qwen3"))))


@pytest.mark.usefixtures("quick_kernel")
def test_a_context_whose_prefix_lies_in_many_pages_still_fits():
    sampler = sampler_of(policy_of(layout="blocks"), 7)
    contexts = [[1] * length + [2] for length in range(1, 12)] + [[1] * (sampler.capacity - 1)]
    assert all(ask(sampler, *(request(context, max_tokens=1) for context in contexts)))


@pytest.mark.usefixtures("quick_kernel")
def test_every_decoding_pass_is_the_same_operations_and_never_waits_for_the_device():
    class Trace(TorchDispatchMode):
        def __init__(self):
            self.operations = []

        def __torch_dispatch__(self, function, _, arguments=(), options=None):
            described = [getattr(value, "shape", value) for value in arguments if not isinstance(value, list)]
            self.operations.append((str(function), described))
            return function(*arguments, **(options or {}))

    network = policy_of("gemma3", layout="blocks").network
    decoder = TreeDecoder(network, PagedPasses(network, 24 * PAGE), 0)
    for seed in range(5):
        decoder.add(SamplingJob(request([seed] * (PAGE - 3), max_tokens=3 + seed, seed=seed)))
    advance = torch.inference_mode()(decoder.advance)
    advance()
    traces = []
    plan = decoder.plan

    def traced_plan():
        def traced(images, run=plan()):  # noqa: B008
            with Trace() as trace:
                run(images)
            traces.append(trace.operations)

        return traced

    decoder.plan = traced_plan
    while decoder.busy:
        advance()
    assert len(traces) == 6 and all(trace == traces[0] for trace in traces)
    waits = ("_local_scalar_dense", "nonzero", "unique", "aten.item", "is_nonzero", "aten.equal")
    assert not [name for name, _ in traces[0] if any(wait in name for wait in waits)]


@pytest.mark.usefixtures("quick_kernel")
@pytest.mark.parametrize("is_paged", [False, True])
def test_the_cache_is_freed_as_soon_as_sampling_ends(is_paged):
    policy = policy_of(layout="blocks")
    gc.collect()
    gc.disable()
    try:
        converse(sampler_of(policy, 24) if is_paged else LocalSampler(policy))
        assert not [cache for cache in gc.get_objects() if type(cache) is TreeCache]
    finally:
        gc.enable()


@pytest.mark.parametrize("seed", range(10))
def test_paths_use_prefixes_of_pages_and_never_run_out_of_them(seed):
    rng = random.Random(seed)
    cache = TreeCache(16 * PAGE, PagedTree())
    held = []
    last = []
    for _ in range(150):
        ids = last[: rng.randint(0, 400)] + [rng.randrange(2) for _ in range(rng.randint(1, 150))]
        twins = [cache.hold(token_ids(ids), rng.randint(0, 200)) for _ in range(rng.randint(0, 3))]
        held += filter(None, twins)
        for _ in range(rng.randint(0, 100)):
            for path in held:
                if len(path.ids) < len(path.table):
                    cache.grow(path, int(rng.random() < 0.05))
        assert len(cache.tree.tokens) <= cache.capacity
        for path in held:
            nodes = path.nodes.tolist()
            assert cache.tree.match(path.ids) == nodes
            assert all(
                node % PAGE in (0, before % PAGE + 1)
                for before, node in zip([-1, *nodes], nodes, strict=False)
            )
        if held:
            path = held.pop(rng.randrange(len(held)))
            last = path.ids.tolist()
            cache.release(path)
    assert cache.evicted
