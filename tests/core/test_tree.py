import pytest

from sapwood.core.tree import TokenTree
from tests.support.models import random_rows


@pytest.mark.parametrize("seed", range(10))
def test_a_tree_has_one_node_for_each_distinct_prefix(seed):
    sequences = [entry.row.ids for entry in random_rows(seed)]
    tree = TokenTree(sequences)
    assert len(tree) == len({tuple(ids[: end + 1]) for ids in sequences for end in range(len(ids))})
    assert all([tree.tokens[node] for node in tree.match(ids)] == ids for ids in sequences)
