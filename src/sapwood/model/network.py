"""A `transformers` model as two steps: tokens to hidden states, and a head applied only where needed."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from sapwood.core.episode import Row
from sapwood.core.tree import TokenTree
from sapwood.model.attention import TreePass
from sapwood.model.blocks import Chain
from sapwood.model.hardware import Hardware
from sapwood.model.head import Head, OwnLogits
from sapwood.model.transient import forgetting_transients


@dataclass(frozen=True)
class Network:
    model: Any
    head: Head | OwnLogits
    hardware: Hardware
    why_flat: str | None  # None if it runs on the tree
    sparse: bool = False  # whether the learner's attention is FlexAttention

    @property
    def on_tree(self) -> bool:
        return self.why_flat is None

    def logprobs(self, rows: Sequence[Row], temperature: float) -> tuple[Tensor, Tensor]:
        """The log-prob of every row's sampled tokens, end to end, and the entropy at each.

        A token that several rows share is computed once and handed out to each of them.
        """
        hidden, slots = self.states(rows)
        tokens = [row.ids[position] for row in rows for position in row.sampled]
        choices = [row.allowed_ids.get(position, ()) for row in rows for position in row.sampled]
        if not any(choices):
            return self.head.logprobs(hidden, slots, self.tensor(tokens), temperature)
        return self._among(choices, hidden, slots, tokens, temperature)

    def states(self, rows: Sequence[Row]) -> tuple[Tensor, Tensor]:
        """The different hidden states that come before a sampled position, and which one each has."""
        sequences = [inputs_of(row) for row in rows]
        hidden, places = self.over_tree(sequences) if self.on_tree else self.over_rows(sequences)
        sources = [
            place[position - 1] for row, place in zip(rows, places, strict=True) for position in row.sampled
        ]
        needed, slots = self.tensor(sources).unique(return_inverse=True)
        return hidden[needed].to(self.hardware.dtype), slots

    def _among(
        self,
        choices: Sequence[Sequence[int]],
        hidden: Tensor,
        slots: Tensor,
        tokens: Sequence[int],
        temperature: float,
    ) -> tuple[Tensor, Tensor]:
        """Log-probs and entropies renormalised over each token's `choices`, as the sampler drew it."""
        counts = self.tensor([len(allowed) for allowed in choices])
        asked = self.tensor([*tokens, *(token for allowed in choices for token in allowed)])
        logprobs, entropy = self.head.logprobs(
            hidden, torch.cat([slots, slots.repeat_interleave(counts)]), asked, temperature
        )
        limited = counts > 0
        table = pad_sequence(
            list(logprobs[len(tokens) :].split(counts[limited].tolist())), True, padding_value=-torch.inf
        )
        mass = torch.zeros_like(limited, dtype=table.dtype).index_put((limited,), table.logsumexp(1))
        spread = torch.special.entr(table.detach().softmax(1)).sum(1)
        return logprobs[: len(tokens)] - mass, entropy[: len(tokens)].index_put((limited,), spread)

    def over_tree(self, sequences: Sequence[Sequence[int]]) -> tuple[Tensor, list[Sequence[int]]]:
        """Hidden states, and for each sequence where its tokens' states are among them."""
        tree, chains = TokenTree(), []
        places: list[Sequence[int]] = []
        for ids in sequences:
            before = len(tree)
            places.append(path := tree.insert(ids))
            if len(tree) > before:
                chains.append(Chain(path, len(tree) - before))
        return self.run(tree.tokens, TreePass(chains, sparse=self.sparse)), places

    def over_rows(self, sequences: Sequence[Sequence[int]]) -> tuple[Tensor, list[Sequence[int]]]:
        """As `over_tree`, the plain way. A causal model never sees padding on the right: no mask."""
        width = max(map(len, sequences))
        ids = self.tensor([[*ids, *[ids[-1]] * (width - len(ids))] for ids in sequences])
        hidden = self._hidden(input_ids=ids, attention_mask=torch.ones_like(ids))
        return hidden.flatten(0, 1), [range(index * width, (index + 1) * width) for index in range(len(ids))]

    def run(self, tokens: Sequence[int], tree_pass: TreePass) -> Tensor:
        """The hidden states of the pass's nodes, whose tokens are `tokens`."""
        depths = [depth for c in tree_pass.chains for depth in range(len(c.path) - c.count, len(c.path))]
        ids = self.tensor([tokens])
        return self._hidden(
            input_ids=ids,
            position_ids=self.tensor([depths]),
            attention_mask=torch.ones_like(ids),
            tree=tree_pass,
        ).squeeze(0)

    def tensor(self, values: Sequence[Any]) -> Tensor:
        return torch.tensor(values, device=self.hardware.device)

    def _hidden(self, **inputs: Any) -> Tensor:
        with self.hardware.autocast(), forgetting_transients():
            if isinstance(self.head, OwnLogits):
                return self.model(**inputs, use_cache=False).logits
            return self.model.base_model(**inputs, use_cache=False)[0]


def inputs_of(row: Row) -> list[int]:
    """The tokens that a row's sampled ones depend on. Nothing after them needs computing."""
    return row.ids[: row.sampled[-1]]
