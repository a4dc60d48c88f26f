"""The learner's scan, which goes over the nodes of earlier passes again, and so needs only their inputs.

A scan is a small part of a layer's work, and the gradient reaches those inputs as it reaches keys.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from sapwood.model.attention import KeyValueStore
from sapwood.model.chain import Chain, nodes_of
from sapwood.model.recurrent.scan import Scan
from sapwood.model.recurrent.segments import back_to_the_root, cut


class ScanFromRoot(Scan):
    def __init__(self, chains: Sequence[Chain], store: KeyValueStore, device: torch.device) -> None:
        whole = back_to_the_root(chains)
        super().__init__(cut(whole), device)
        self._store = store
        nodes = nodes_of(whole)
        order = nodes.argsort()
        self._nodes = self._tensor(nodes)
        self._own_rows = self._tensor(order[nodes[order].searchsorted(nodes_of(chains))])

    def scanned(self, name: object, x: Tensor) -> Tensor:
        return self._store.write(name, x).index_select(0, self._nodes)

    def own(self, y: Tensor) -> Tensor:
        return y.index_select(0, self._own_rows)

    def _starts(self, name: object, like: Tensor) -> Tensor:
        return like.new_zeros((1, *like.shape[1:]))

    def _keep(self, name: object, states: Tensor) -> None:
        """Do nothing, since it keeps no node."""
