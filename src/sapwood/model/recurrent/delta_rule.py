"""The gated delta rule over a tree of segments, in the chunked form of Yang, Kautz and Hatamizadeh (2024).

A head's state S is [key width, value width]. Each token first lets it decay, by a factor `alpha`. Then it
adds `key * update^T`, where `update = beta * (value - S^T key)`, and gives `S^T query`.

Within a segment, an update depends on the earlier ones by a triangular system that does not involve the
state. So all segments solve theirs at once, and only a few products are left for the loop over the levels.
"""

from collections.abc import Sequence

import torch
from torch import Tensor


def delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_alpha: Tensor,
    beta: Tensor,
    states: Tensor,
    level_parents: Sequence[Tensor],
) -> tuple[Tensor, list[Tensor]]:
    """Return the outputs, like `value`, and for each level the states after its segments.

    The first five are [segments, heads, length, width], with a width of 1 for the last two, which are zero in
    padding. `states` are those of the starts: [starts, heads, key width, value width].
    """
    length = key.shape[2]
    log_decay = log_alpha.cumsum(2)  # since the segment's start
    is_earlier = torch.ones(length, length, dtype=torch.bool, device=key.device).tril()
    decay_between = (log_decay - log_decay.mT).where(is_earlier, -torch.inf).exp()
    mixing = beta
    if length > 1:
        system = beta * (key @ key.mT) * decay_between  # of which only the part below the diagonal is read
        mixing = torch.linalg.solve_triangular(
            system, beta.squeeze(3).diag_embed(), upper=False, unitriangular=True
        )
    attention = (query @ key.mT) * decay_between
    readers = torch.cat([key, query], 2) * log_decay.exp().repeat(1, 1, 2, 1)  # of the state at the start
    writers = key * (log_decay[:, :, -1:] - log_decay).exp()  # of the state at the end
    whole_decay = log_decay[:, :, -1:].exp()

    counts = [len(parents) for parents in level_parents]
    parts = (x.split(counts) for x in (readers, value, mixing, attention, writers, whole_decay))
    outputs = []
    level_states = []
    for parents, reads, values, mixes, attends, writes, decays in zip(level_parents, *parts, strict=True):
        states = states.index_select(0, parents)
        predicted, recalled = (reads @ states).chunk(2, 2)
        updates = mixes @ (values - predicted)
        outputs.append(recalled + attends @ updates)
        states = (writes.mT @ updates).addcmul_(states, decays)
        level_states.append(states)
    return torch.cat(outputs), level_states
