"""The token tree: sequences that begin alike share the nodes of that beginning."""

from collections.abc import Iterable, Sequence

ROOT = -1


class TokenTree:
    """A prefix tree with a node for each token.

    Nodes are small integers, reused after removal, so they index a tensor directly: the sampler's KV
    cache, or the rows of the learner's forward pass.
    """

    def __init__(self, sequences: Iterable[Sequence[int]] = ()) -> None:
        self.tokens: list[int] = []
        self.parents: list[int] = []
        self._children: dict[tuple[int, int], int] = {}
        self._child_counts: list[int] = []
        self._free: list[int] = []
        for ids in sequences:
            self.insert(ids)

    def __len__(self) -> int:
        return len(self._children)

    def match(self, ids: Sequence[int]) -> list[int]:
        """The nodes of the longest beginning of `ids` that is in the tree."""
        path: list[int] = []
        node = ROOT
        for token in ids:
            if (child := self._children.get((node, token))) is None:
                break
            path.append(node := child)
        return path

    def insert(self, ids: Sequence[int]) -> list[int]:
        """The node of each token of `ids`, adding those that are missing."""
        node = ROOT
        return [node := self.child(node, token) for token in ids]

    def child(self, parent: int, token: int) -> int:
        """The node for `token` after `parent`, added if it is missing."""
        if (node := self._children.get((parent, token))) is not None:
            return node
        if self._free:
            node = self._free.pop()
            self.tokens[node], self.parents[node] = token, parent
        else:
            node = len(self.tokens)
            self.tokens.append(token)
            self.parents.append(parent)
            self._child_counts.append(0)
        self._children[parent, token] = node
        if parent != ROOT:
            self._child_counts[parent] += 1
        return node

    def is_leaf(self, node: int) -> bool:
        return self._child_counts[node] == 0

    def remove(self, leaf: int) -> None:
        parent = self.parents[leaf]
        del self._children[parent, self.tokens[leaf]]
        self._free.append(leaf)
        if parent != ROOT:
            self._child_counts[parent] -= 1


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """The length of the beginning that two sequences share."""
    for position, (ours, theirs) in enumerate(zip(first, second, strict=False)):
        if ours != theirs:
            return position
    return min(len(first), len(second))
