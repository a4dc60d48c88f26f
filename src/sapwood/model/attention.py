"""Tree attention, registered with `transformers`, so that a model needs no code of its own here."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface

from sapwood.model.blocks import Bucket, Chain, plan_buckets
from sapwood.model.sparse import attend_sparsely, tree_mask
from sapwood.model.transient import transient

IMPLEMENTATION = "sapwood_tree"
_UNSUPPORTED = {
    "softcap": "soft-capped attention",
    "s_aux": "attention sinks",
    "position_bias": "a position bias",
}
_FEW_QUERIES = 16


class NotATree(Exception):
    """The model does something that tree attention would get wrong."""


class KeyValueStore(Protocol):
    def exchange(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Store this pass's keys and values, and return those of every node."""


class TreePass:
    """One forward pass over some chains of a tree. Without a store, node numbers are row numbers."""

    def __init__(
        self, chains: Sequence[Chain], store: KeyValueStore | None = None, *, sparse: bool = False
    ) -> None:
        self.chains = chains
        self.layers_attended = 0
        self._store = store
        self._sparse = sparse
        self._masks: dict[int | None, Any] = {}
        self._layouts: dict[int | None, _Layout] = {}

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, window: int | None, scale: float | None
    ) -> Tensor:
        """All tensors are [rows, heads, width]."""
        if self._store:
            key, value = self._store.exchange(self.layers_attended, key, value)
        self.layers_attended += 1
        if self._sparse:
            if window not in self._masks:
                self._masks[window] = tree_mask(self.chains, window, query.device)
            return attend_sparsely(query, key, value, self._masks[window], scale)
        if window not in self._layouts:
            self._layouts[window] = _Layout(
                plan_buckets(self.chains, window), query, query.shape[1] // key.shape[1]
            )
        layout = self._layouts[window]
        if layout.rows is not None:
            query = transient(torch.index_select, query, 0, layout.rows)
        buckets = zip(
            query.split(layout.row_counts),
            transient(torch.index_select, key, 0, layout.keys).split(layout.key_counts),
            transient(torch.index_select, value, 0, layout.keys).split(layout.key_counts),
            layout.masks,
            strict=True,
        )
        outputs = [_attend_bucket(*bucket, scale) for bucket in buckets]
        return transient(layout.in_row_order, *outputs)


class _Layout:
    """Buckets as tensors, made once for all the layers of a pass."""

    def __init__(self, buckets: Sequence[Bucket], query: Tensor, heads_per_key: int) -> None:
        def on_device(array: np.ndarray) -> Tensor:
            return torch.from_numpy(array).to(query.device)

        rows = np.concatenate([bucket.rows.ravel() for bucket in buckets])
        self.rows = None if np.array_equal(rows, np.arange(len(query))) else on_device(rows)
        self.places = on_device(np.unique(rows, return_index=True)[1])
        self.keys = on_device(np.concatenate([bucket.keys.ravel() for bucket in buckets]))
        self.row_counts = [bucket.rows.size for bucket in buckets]
        self.key_counts = [bucket.keys.size for bucket in buckets]
        self.masks = []
        for bucket in buckets:
            mask = torch.where(on_device(bucket.visible), 0.0, -torch.inf).to(query.dtype)[:, None]
            folded = bucket.rows.shape[1] <= _FEW_QUERIES
            self.masks.append(mask.repeat(1, 1, heads_per_key, 1) if folded else mask)

    def in_row_order(self, *outputs: Tensor) -> Tensor:
        output = torch.cat(outputs) if len(outputs) > 1 else outputs[0]
        return output if self.rows is None else output.index_select(0, self.places)


def _attend_bucket(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float | None) -> Tensor:
    blocks, heads, key_heads = len(mask), query.shape[1], key.shape[1]
    query, key, value = (x.unflatten(0, (blocks, -1)).transpose(1, 2) for x in (query, key, value))
    queries = query.shape[2]
    if queries <= _FEW_QUERIES:
        # The heads that share a key become further rows, so that the key is read once.
        query = query.reshape(blocks, key_heads, -1, query.shape[3])
    elif query.device.type != "cpu":  # where masked attention over shared keys has no fast kernel
        key, value = (x.repeat_interleave(heads // key_heads, dim=1) for x in (key, value))
    output = scaled_dot_product_attention(
        query, key, value, mask, scale=scale, enable_gqa=query.shape[1] != key.shape[1]
    )
    return output.reshape(blocks, heads, queries, -1).transpose(1, 2).flatten(0, 1)


@dataclass(frozen=True)
class _Reach:
    """Stands in for a mask. The model hands each layer the right one, so no window has to be guessed."""

    window: int | None


def _mask(*, local_size: int | None = None, use_vmap: bool = False, **_: Any) -> _Reach:
    if use_vmap:
        raise NotATree("it adds rules of its own to the causal mask")
    return _Reach(local_size)


def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: _Reach,
    scaling: float | None = None,
    tree: TreePass | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if tree is None or not isinstance(attention_mask, _Reach):
        raise NotATree("it does not pass its arguments on to its attention")
    for name, feature in _UNSUPPORTED.items():
        if options.get(name) is not None:
            raise NotATree(f"it uses {feature}")
    query, key, value = (x.squeeze(0).transpose(0, 1).to(value.dtype) for x in (query, key, value))
    return tree.attend(query, key, value, attention_mask.window, scaling)[None], None


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, _mask)
