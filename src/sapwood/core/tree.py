"""The token tree, in which sequences share the nodes of their common prefix.

The episodes of a step share their system prompt, their task and often their first turns. The sampler and
the learner both work on this tree, so a shared token is computed once in each pass.
"""

from collections.abc import Iterable, Sequence

ROOT = -1  # the parent of every first token


class TokenTree:
    """A prefix tree with a node for each token.

    Nodes are small integers, reused after removal, so they index a tensor directly: the sampler's KV
    cache, or the rows of the learner's forward pass.
    """

    def __init__(self, sequences: Iterable[Sequence[int]] = ()) -> None:
        self.tokens: list[int] = []  # by node
        self.parents: list[int] = []  # by node
        self._children: dict[tuple[int, int], int] = {}  # by parent and token
        self._child_counts: list[int] = []
        self._free: list[int] = []  # nodes that were removed
        for ids in sequences:
            self.insert(ids)

    def __len__(self) -> int:
        return len(self._children)

    def match(self, ids: Sequence[int], node: int = ROOT) -> list[int]:
        """Return the nodes of the longest prefix of `ids` that is in the tree, below `node`."""
        path: list[int] = []
        for token in ids:
            child = self._children.get((node, token))
            if child is None:
                break
            path.append(child)
            node = child
        return path

    def find(self, parent: int, token: int) -> int | None:
        """Return the node for `token` after `parent`, if there is one."""
        return self._children.get((parent, token))

    def insert(self, ids: Sequence[int], node: int = ROOT) -> list[int]:
        """Return the node of each token of `ids`, below `node`, adding those that are missing."""
        path = self.match(ids, node)
        node = path[-1] if path else node
        while self._free and len(path) < len(ids):
            node = self.child(node, ids[len(path)])
            path.append(node)
        return path + self._append(node, ids[len(path) :])

    def child(self, parent: int, token: int) -> int:
        """Return the node for `token` after `parent`, adding it if it is missing."""
        node = self._children.get((parent, token))
        if node is not None:
            return node
        node = self._take_number()
        self.tokens[node] = token
        self.parents[node] = parent
        self._children[parent, token] = node
        if parent != ROOT:
            self._child_counts[parent] += 1
        return node

    def is_leaf(self, node: int) -> bool:
        return self._child_counts[node] == 0

    def is_fork(self, node: int) -> bool:
        return self._child_counts[node] > 1

    def remove(self, leaf: int) -> None:
        """Remove a node that has no children, and free its number."""
        parent = self.parents[leaf]
        del self._children[parent, self.tokens[leaf]]
        self._free.append(leaf)
        if parent != ROOT:
            self._child_counts[parent] -= 1

    def _append(self, parent: int, ids: Sequence[int]) -> list[int]:
        """Add a new branch under new numbers. A prompt is long, so there is no loop in Python."""
        nodes = list(range(len(self.tokens), len(self.tokens) + len(ids)))
        if not nodes:
            return nodes
        parents = [parent, *nodes[:-1]]
        self.tokens += ids
        self.parents += parents
        self._children.update(zip(zip(parents, ids, strict=True), nodes, strict=True))
        self._child_counts += [1] * len(nodes)
        self._child_counts[-1] = 0  # the leaf
        if parent != ROOT:
            self._child_counts[parent] += 1
        return nodes

    def _take_number(self) -> int:
        if self._free:
            return self._free.pop()
        self.tokens.append(0)
        self.parents.append(ROOT)
        self._child_counts.append(0)
        return len(self.tokens) - 1


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """Return the length of the common prefix of two sequences."""
    if type(first) is not type(second):
        first = tuple(first)
        second = tuple(second)
    # Bisect on whole slices, which are compared far faster than their items are in a loop.
    shared = 0
    most = min(len(first), len(second))
    end = most  # one is often a prefix of the other
    while shared < most:
        if first[shared:end] == second[shared:end]:
            shared = end
        else:
            most = end - 1
        end = (shared + most + 1) // 2
    return shared
