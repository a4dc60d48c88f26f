"""A `transformers` model as two steps: tokens to hidden states, and a head applied only where needed.

In shapes, `sampled` counts the sampled tokens of all rows, end to end. `states` counts the distinct hidden
states that predict them, which are fewer when rows share a prefix.
"""

import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sapwood.core.episode import Row
from sapwood.core.image import Image
from sapwood.model.activations import Activations, hooked
from sapwood.model.attention import Attention, ForwardPass, KeyValueStore, TreePass
from sapwood.model.block_attention import BlockAttention
from sapwood.model.chain import Chain, Nodes, depths_of
from sapwood.model.constrained import logprobs_among, logprobs_under_masks
from sapwood.model.cpu.head import KernelHead
from sapwood.model.hardware import Hardware, tensor_on
from sapwood.model.head import Head, OwnLogits
from sapwood.model.prefixes import SharedPrefixes
from sapwood.model.recompute import recomputing_in_backward
from sapwood.model.recurrent.from_root import ScanFromRoot
from sapwood.model.vision import Vision

Paths = list[Sequence[int]]  # for each sequence, the index of each of its tokens among the hidden states
AttentionOfChains = Callable[[Sequence[Chain], int | None], Attention]  # given the window


@dataclass(frozen=True)
class Network:
    """A model's forward pass: on the token tree if that is exact for it, and otherwise on padded rows."""

    model: Any
    head: Head | OwnLogits
    hardware: Hardware
    why_flat: str | None  # None if it runs on the tree
    is_recurrent: bool = False  # whether some of its layers are, and run on the tree
    vision: Vision | None = None
    dense_attention: AttentionOfChains = BlockAttention
    # A GPU's learner takes this instead, and its sampler then has a kernel of its own too.
    sparse_attention: AttentionOfChains | None = None

    @property
    def on_tree(self) -> bool:
        return self.why_flat is None

    def logprobs(
        self,
        rows: Sequence[Row],
        temperature: float,
        prefixes: SharedPrefixes | None = None,
        activations: Activations | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return the log-prob of every sampled token of the rows, and the entropy there. Both are [sampled].

        A token that several rows share is computed once and handed out to each of them. With `prefixes`,
        the rows are its present micro-batch. `activations` are the sampler's, under these very weights.
        """
        hidden, state_index = self.hidden_states(rows, prefixes, activations)
        head = self.head.knowing(activations) if isinstance(self.head, KernelHead) else self.head
        tokens = [row.ids[position] for row in rows for position in row.sampled]
        allowed = [row.allowed_ids.get(position, ()) for row in rows for position in row.sampled]
        masks = [row.masks.get(position) for row in rows for position in row.sampled]
        if any(masks):
            return logprobs_under_masks(head, masks, allowed, hidden, state_index, tokens, temperature)
        return logprobs_among(head, allowed, hidden, state_index, tokens, temperature)

    def hidden_states(
        self,
        rows: Sequence[Row],
        prefixes: SharedPrefixes | None = None,
        activations: Activations | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return the states that predict a sampled token, [states, width], and each token's, [sampled]."""
        images = {image for row in rows for image in row.images}
        hidden, paths = self.forward([inputs_of(row) for row in rows], images, prefixes, activations)
        # The state at one position predicts the token at the next.
        predictors = [
            path[position - 1] for row, path in zip(rows, paths, strict=True) for position in row.sampled
        ]
        # The head is costly, so it runs once for each distinct state, and never for the prompt.
        needed, state_index = self.tensor(predictors).unique(return_inverse=True)
        return hidden[needed].to(self.hardware.dtype), state_index

    def forward(
        self,
        sequences: Sequence[Sequence[int]],
        images: Collection[Image] = (),
        prefixes: SharedPrefixes | None = None,
        activations: Activations | None = None,
    ) -> tuple[Tensor, Paths]:
        """Return the hidden states of the sequences' tokens, and where each sequence's are among them."""
        if self.on_tree:
            return self._forward_tree(prefixes or SharedPrefixes([sequences]), images, activations)
        return self._forward_rows(sequences, images)

    def run_pass(
        self, tokens: Tensor, depths: Tensor, tree_pass: ForwardPass, images: Iterable[Image] | None
    ) -> Tensor:
        """Return the hidden states of the pass's rows, [rows, width], given their tokens and positions."""
        ids = tokens[None]  # a batch of one sequence
        hidden = self._call_model(
            **self.inputs(ids, images),
            position_ids=depths[None],
            # Without a mask, `transformers` would read each jump in the positions as a new sequence.
            attention_mask=torch.ones_like(ids),
            tree=tree_pass,  # the model passes this on to its attention layers
        )
        return hidden.squeeze(0)

    def inputs(self, ids: Tensor, images: Iterable[Image] | None) -> dict[str, Tensor]:
        """Return the model's argument for `ids`, among which an image's tokens are the negative ones."""
        if not self.vision or images is None:  # then the host need not wait to see whether there are any
            return {"input_ids": ids}
        is_image = ids < 0
        if not is_image.any():
            return {"input_ids": ids}
        # An image's tokens are embedded as token 0, and then replaced by the encoder's vectors.
        embedded = self.model.get_input_embeddings()(ids.clamp(min=0))
        vectors = self.vision.vectors(ids[is_image].tolist(), images)
        return {"inputs_embeds": embedded.index_put((is_image,), vectors.to(embedded))}

    def tensor(self, values: Any) -> Tensor:
        return tensor_on(self.hardware.device, values)

    def _forward_tree(
        self, prefixes: SharedPrefixes, images: Collection[Image], activations: Activations | None
    ) -> tuple[Tensor, Paths]:
        tree = prefixes.tree
        plan = self.sparse_attention or self.dense_attention

        def run(nodes: Nodes, chains: Sequence[Chain], store: KeyValueStore) -> Tensor:
            tokens = self.tensor([tree.tokens[node] for node in nodes.tolist()])
            scan = ScanFromRoot(chains, store, self.hardware.device) if self.is_recurrent else None
            tree_pass = TreePass(store, functools.partial(plan, chains), scan)
            with hooked(activations.replaying(tree, nodes) if activations else None):
                return self.run_pass(tokens, self.tensor(depths_of(chains)), tree_pass, images)

        hidden, paths = prefixes.forward(run)
        return hidden, [path.tolist() for path in paths]

    def _forward_rows(
        self, sequences: Sequence[Sequence[int]], images: Iterable[Image]
    ) -> tuple[Tensor, Paths]:
        # A causal model never sees padding on the right, so it needs no mask.
        length = max(map(len, sequences))
        padded = [list(sequence) + [sequence[-1]] * (length - len(sequence)) for sequence in sequences]
        ids = self.tensor(padded)
        hidden = self._call_model(**self.inputs(ids, images), attention_mask=torch.ones_like(ids))
        paths: Paths = [range(index * length, (index + 1) * length) for index in range(len(ids))]
        return hidden.flatten(0, 1), paths

    def _call_model(self, **inputs: Any) -> Tensor:
        with self.hardware.autocast(), recomputing_in_backward():
            if isinstance(self.head, OwnLogits):
                return self.model(**inputs, use_cache=False).logits
            return self.model.base_model(**inputs, use_cache=False)[0]


def inputs_of(row: Row) -> list[int]:
    """Return the tokens that a row's sampled ones depend on. Nothing after them needs computing."""
    return row.ids[: row.sampled[-1]]
