"""Tree attention in dense blocks, through torch's own kernel. It runs on any device."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from sapwood.model.attention import Scoring
from sapwood.model.blocks import Bucket, plan_buckets
from sapwood.model.chain import Chain
from sapwood.model.recompute import recomputable

_FEW_QUERIES = 16  # in a block, as when decoding


class BlockAttention:
    """An `Attention` that gathers the queries, keys and values of each block that `blocks.py` plans."""

    def __init__(self, chains: Sequence[Chain], window: int | None) -> None:
        self._buckets = plan_buckets(chains, window)
        self._layouts: dict[int, _BucketLayout] = {}  # by the heads that share a key

    def __call__(
        self, layer: nn.Module, query: Tensor, keys: Tensor, values: Tensor, scoring: Scoring
    ) -> Tensor:
        heads_per_key = query.shape[1] // keys.shape[1]
        if heads_per_key not in self._layouts:
            self._layouts[heads_per_key] = _BucketLayout(self._buckets, query, heads_per_key)
        layout = self._layouts[heads_per_key]

        # A shared key is copied for every block that sees it, so the backward pass gathers them again
        # instead of keeping the copies.
        if layout.rows is not None:
            query = recomputable(torch.index_select, query, 0, layout.rows)
        buckets = zip(
            query.split(layout.row_counts),
            recomputable(torch.index_select, keys, 0, layout.keys).split(layout.key_counts),
            recomputable(torch.index_select, values, 0, layout.keys).split(layout.key_counts),
            layout.masks,
            strict=True,
        )
        outputs = [_attend_bucket(*bucket, scoring) for bucket in buckets]
        return recomputable(layout.in_row_order, *outputs)


class _BucketLayout:
    """The indices and masks of the buckets as tensors, made once for all the layers of a pass."""

    def __init__(self, buckets: Sequence[Bucket], query: Tensor, heads_per_key: int) -> None:
        def on_device(array: np.ndarray) -> Tensor:
            return torch.from_numpy(array).to(query.device)

        rows = np.concatenate([bucket.rows.ravel() for bucket in buckets])
        is_in_order = np.array_equal(rows, np.arange(len(query)))
        self.rows = None if is_in_order else on_device(rows)
        # Padding repeats rows. The first copy of each is the one whose output counts.
        _, first_copies = np.unique(rows, return_index=True)
        self._first_copies = on_device(first_copies)
        self.keys = on_device(np.concatenate([bucket.keys.ravel() for bucket in buckets]))
        self.row_counts = [bucket.rows.size for bucket in buckets]
        self.key_counts = [bucket.keys.size for bucket in buckets]

        self.masks = []  # each is added to the scores: [blocks, 1, queries, keys]
        for bucket in buckets:
            mask = torch.where(on_device(bucket.visible), 0.0, -torch.inf).to(query.dtype)[:, None]
            if bucket.rows.shape[1] <= _FEW_QUERIES:  # `_attend_bucket` then folds heads into the queries
                mask = mask.repeat(1, 1, heads_per_key, 1)
            self.masks.append(mask)

    def in_row_order(self, *outputs: Tensor) -> Tensor:
        """Join the buckets' outputs, drop the padding, and restore the order of the rows."""
        output = torch.cat(outputs) if len(outputs) > 1 else outputs[0]
        return output if self.rows is None else output.index_select(0, self._first_copies)


def _attend_bucket(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scoring: Scoring) -> Tensor:
    """Attend within each block of a bucket, with the blocks as the batch of one kernel call."""
    blocks = len(mask)
    heads = query.shape[1]
    kv_heads = key.shape[1]
    # [blocks * length, heads, head_dim] -> [blocks, heads, length, head_dim]
    query, key, value = (x.unflatten(0, (blocks, -1)).transpose(1, 2) for x in (query, key, value))
    queries = query.shape[2]
    if queries <= _FEW_QUERIES:
        # The heads that share a key become further queries, so that the key is read once.
        query = query.reshape(blocks, kv_heads, -1, query.shape[3])
    elif query.device.type != "cpu" or not scoring.is_plain:  # else a kernel can mask shared keys
        key, value = (x.repeat_interleave(heads // kv_heads, dim=1) for x in (key, value))
    if scoring.is_plain:
        shares_keys = query.shape[1] != key.shape[1]
        output = scaled_dot_product_attention(
            query, key, value, mask, scale=scoring.scale, enable_gqa=shares_keys
        )
    else:  # the backward pass computes the logits again, as they are far larger than their inputs
        output = checkpoint(
            _attend_by_logits, query, key, value, mask, scoring, use_reentrant=False, preserve_rng_state=False
        )
    # Back to [blocks * queries, heads, head_dim].
    return output.reshape(blocks, heads, queries, -1).transpose(1, 2).flatten(0, 1)


def _attend_by_logits(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scoring: Scoring) -> Tensor:
    """Attend with a soft cap or with sinks, which torch's kernel lacks."""
    logits = (query @ key.mT).float() * scoring.scale
    if scoring.cap is not None:
        logits = scoring.cap * torch.tanh(logits / scoring.cap)
    logits = logits + mask
    log_sums = logits.logsumexp(-1)
    if scoring.sinks is not None:
        by_head = log_sums.view(len(query), len(scoring.sinks), -1)
        log_sums = torch.logaddexp(by_head, scoring.sinks.float()[:, None]).view_as(log_sums)
    return (logits - log_sums[..., None]).exp().to(value.dtype) @ value
