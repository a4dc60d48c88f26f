"""Attention and the KV cache over the token tree."""

import random

import numpy as np
import pytest

from sapwood.core.sampling import token_ids
from sapwood.core.tree import TokenTree
from sapwood.model.blocks import plan_buckets
from sapwood.model.cache import TreeCache
from tests.support.models import chains_of, random_rows


@pytest.mark.parametrize("window", [None, 1, 7, 100])
@pytest.mark.parametrize("seed", range(8))
def test_each_node_sees_exactly_its_root_path(seed, window):
    chains = chains_of(entry.row.ids for entry in random_rows(seed, count=12, length=200))
    paths = [c.path[: depth + 1] for c in chains for depth in range(len(c.path) - c.count, len(c.path))]
    covered = set()
    for bucket in plan_buckets(chains, window):
        for rows, keys, visible in zip(bucket.rows, bucket.keys, bucket.visible, strict=True):
            for row, seen in zip(rows, visible, strict=True):
                assert sorted(keys[seen]) == sorted(paths[row][-window if window else 0 :])
                covered.add(row)
    assert covered == set(range(len(paths)))


def test_attention_work_grows_with_the_tree_and_not_with_its_square():
    def pairs(episodes):
        chains = chains_of([*range(100), *range(1000 * n, 1000 * n + 80)] for n in range(1, episodes + 1))
        return sum(np.prod(bucket.visible.shape) for bucket in plan_buckets(chains, None))

    assert pairs(200) < 11 * pairs(20)


@pytest.mark.parametrize("seed", range(10))
def test_the_cache_keeps_within_its_capacity_and_never_drops_a_held_path(seed):
    rng = random.Random(seed)
    cache = TreeCache(40)
    held = []
    last_ids = {}
    for _ in range(600):
        # A conversation goes on from a part of its last path, of which eviction may have taken any.
        conversation = rng.choice("abc")
        ids = last_ids.get(conversation, [])[: rng.randint(0, 12)]
        ids += [rng.randrange(3) for _ in range(rng.randint(1, 6))]
        growth = rng.randint(0, 4)
        wants_one = rng.random() < 0.6
        path = cache.hold(token_ids(ids), growth, conversation) if wants_one else None
        if path is not None:
            for _ in range(rng.randint(0, growth)):
                ids.append(rng.randrange(3))
                cache.grow(path, ids[-1])
            held.append((ids, path))
            last_ids[conversation] = ids
        elif held:
            if wants_one:  # it is refused only if the held paths really leave no room
                reserved = growth + sum(len(path.table) - len(ids) for ids, path in held)
                assert len(TokenTree([ids, *(ids for ids, _ in held)])) + reserved > 40
            cache.release(held.pop(rng.randrange(len(held)))[1])
        else:
            assert not wants_one
        assert len(cache.tree.tokens) <= 40
        assert all(cache.tree.match(ids) == path.nodes.tolist() for ids, path in held)
    assert cache.evicted


def test_the_cache_evicts_what_was_used_longest_ago():
    cache = TreeCache(6)
    for ids in ([1, 1, 1], [2, 2, 2], [1, 1, 1], [3, 3]):
        cache.release(cache.hold(token_ids(ids), 0))
    assert [len(cache.tree.match([token] * 3)) for token in (1, 2, 3)] == [3, 1, 2]
