"""Tree attention, registered with `transformers`, so that a model needs no code of its own here.

The model is given the nodes of a token tree as one long sequence, each with its depth as its position.
Outside attention, a transformer treats every token alone. So if each node attends to its own root path and
to nothing else, it gets the hidden state that it would have in any of the sequences that pass through it.

Shapes name `rows` for the nodes that a pass computes, and `nodes` for all whose keys it may read.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from sapwood.model.recurrent.scan import Scan

IMPLEMENTATION = "sapwood_tree"


class NotATree(Exception):
    """The model does something that tree attention would get wrong."""


@dataclass(frozen=True)
class Scoring:
    """How the products of queries and keys become the logits of attention's softmax."""

    scale: float
    cap: float | None = None  # a soft cap: `cap * tanh(logit / cap)`
    sinks: Tensor | None = None  # [heads]: one more logit for each head, which takes weight and has no value

    @property
    def is_plain(self) -> bool:
        return self.cap is None and self.sinks is None


class KeyValueStore(Protocol):
    """The keys and values of earlier passes, indexed by the nodes of a tree."""

    def exchange(self, layer: nn.Module, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Take this pass's keys and values, and return those of every node."""

    def write(self, name: object, values: Tensor) -> Tensor:
        """Do the same for any other tensor with a row for each node."""


class Attention(Protocol):
    """One way to compute tree attention, planned for the chains of one pass and for one sliding window."""

    def __call__(
        self, layer: nn.Module, query: Tensor, keys: Tensor, values: Tensor, scoring: Scoring
    ) -> Tensor:
        """Return [rows, heads, head_dim], like `query`. The other two are [nodes, kv_heads, head_dim]."""


PlanAttention = Callable[[int | None], Attention]  # for one pass, given the window


class ForwardPass(Protocol):
    """One forward pass over some chains of a tree. The model hands it to each attention layer in turn."""

    scan: Scan | None  # for the model's recurrent layers, if it has any

    def attend(
        self,
        layer: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        window: int | None,
        scoring: Scoring,
    ) -> Tensor:
        """Compute one layer's attention.

        `query` and the result are [rows, heads, head_dim]. `key` and `value` are [rows, kv_heads, head_dim].
        """


class TreePass:
    """A `ForwardPass` that gets the keys of all nodes from a store, and plans its attention on the host."""

    def __init__(self, store: KeyValueStore, plan: PlanAttention, scan: Scan | None = None) -> None:
        self.store = store
        self.scan = scan
        self._plan = plan
        # By sliding window, as a model may mix layers that have one with layers that have none.
        self._attentions: dict[int | None, Attention] = {}

    def attend(
        self,
        layer: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        window: int | None,
        scoring: Scoring,
    ) -> Tensor:
        keys, values = self.store.exchange(layer, key, value)
        return self.attention(window)(layer, query, keys, values, scoring)

    def attention(self, window: int | None) -> Attention:
        # Planning runs in Python, so the first layer does it for all that have its window.
        if window not in self._attentions:
            self._attentions[window] = self._plan(window)
        return self._attentions[window]


@dataclass(frozen=True)
class SlidingWindow:
    """Stands in for a mask. The model hands each layer the right one, so no window has to be guessed."""

    size: int | None  # None for full attention

    def __getitem__(self, index: object) -> "SlidingWindow":
        """Gemma 4 cuts its masks down to the rows that it keeps, which here are all."""
        return self


def _mask(*, local_size: int | None = None, use_vmap: bool = False, **_: Any) -> SlidingWindow:
    """The function that `transformers` calls where it would build a causal mask."""
    if use_vmap:  # which `transformers` sets when a model passes a mask function of its own
        raise NotATree("it adds rules of its own to the causal mask")
    return SlidingWindow(local_size)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: SlidingWindow,
    scaling: float | None = None,
    tree: ForwardPass | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """The function that `transformers` calls in each attention layer."""
    if tree is None or not isinstance(attention_mask, SlidingWindow):
        raise NotATree("it does not pass its arguments on to its attention")
    if options.get("position_bias") is not None:
        raise NotATree("it uses a position bias")
    # [1, heads, rows, head_dim] -> [rows, heads, head_dim]. Under autocast, rotary embeddings may have left
    # the queries and the keys in float32.
    query, key, value = (x.squeeze(0).transpose(0, 1).to(value.dtype) for x in (query, key, value))
    scale = query.shape[2] ** -0.5 if scaling is None else scaling
    scoring = Scoring(scale, options.get("softcap"), options.get("s_aux"))
    output = tree.attend(module, query, key, value, attention_mask.size, scoring)
    return output[None], None  # and no attention weights


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, _mask)
