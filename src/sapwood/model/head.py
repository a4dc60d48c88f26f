"""From hidden states to log-probs, without ever holding a [states, vocabulary] tensor.

Throughout, `hidden` is [states, width]. `tokens` is [sampled], and so is `state_index`, which says for each
token which hidden state predicts it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from sapwood.core.sampling import TokenMask
from sapwood.model.cpu.matmul import add_matmul, matmul

TILE_ELEMENTS = {"cpu": 1 << 19}  # logits held at once: few enough for a CPU's cache
DEFAULT_TILE_ELEMENTS = 1 << 25
TILE_ALIGNMENT = 256  # a tile's width is a multiple of this
RULED_OUT = -1e9  # the logit of a masked token. It is finite, as a whole tile may be masked.


@dataclass(frozen=True)
class Head:
    """A model's output layer: `cap * tanh(scale * layer(hidden) / cap)`."""

    layer: torch.nn.Linear
    scale: float = 1.0
    cap: float | None = None

    @classmethod
    def of(cls, model: Any) -> Self:
        config = model.config.get_text_config()
        # Some families of models multiply their logits by a constant, and others divide them.
        multiplier = getattr(config, "logit_scale", None) or 1.0
        divisor = getattr(config, "logits_scaling", None) or 1.0
        cap = getattr(config, "final_logit_softcapping", None)
        return cls(model.get_output_embeddings(), multiplier / divisor, cap)

    def logits(self, hidden: Tensor) -> Tensor:
        """Return all logits, [states, vocabulary]. It is for sampling, where the states are few."""
        # With the weights on the left, a CPU multiplies a few rows twice as fast.
        return self.from_products(matmul(self.layer.weight, hidden.T).T.contiguous(), slice(None))

    def tile_logits(self, hidden: Tensor, span: slice) -> Tensor:
        """Return the logits of one span of the vocabulary, [states, span]."""
        return self.from_products(matmul(hidden, self.layer.weight[span].to(hidden.dtype).T), span)

    def add_matmul(self, total: Tensor, left: Tensor, right: Tensor) -> None:
        """Add one of the products of the backward pass to its sum."""
        add_matmul(total, left, right)

    def logprobs(
        self, hidden: Tensor, state_index: Tensor, tokens: Tensor, temperature: float
    ) -> tuple[Tensor, Tensor]:
        """Return the log-prob of each token after its hidden state, and the entropy there."""
        layer = self.layer
        return _TiledLogprobs.apply(hidden, layer.weight, layer.bias, state_index, tokens, self, temperature)

    def masked_logprobs(
        self,
        hidden: Tensor,
        masks: Sequence[TokenMask],
        state_index: Tensor,
        tokens: Tensor,
        temperature: float,
    ) -> tuple[Tensor, Tensor]:
        """As `logprobs`, but renormalised over the tokens that each state's mask allows."""
        bits = stacked_bits(masks, len(self.layer.weight)).to(hidden.device)
        head = _MaskedHead(self.layer, self.scale, self.cap, unmasked=self, bits=bits)
        return head.logprobs(hidden, state_index, tokens, temperature)

    def summarise(
        self, hidden: Tensor, state_index: Tensor, tokens: Tensor, temperature: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return each token's logit, and each state's log-sum-exp and entropy, all at the temperature."""
        # Of each tile keep three numbers a state: its largest logit m, and with z = logit - m, the sums of
        # exp(z) and of z * exp(z).
        token_logits = hidden.new_empty(len(tokens), dtype=torch.float32)
        peaks = []
        masses = []
        moments = []
        for tile in _split_vocabulary(hidden, len(self.layer.weight), state_index, tokens):
            logits = self.tile_logits(hidden, tile.span).div_(temperature)
            token_logits[tile.token_index] = logits[tile.cells]
            peaks.append(logits.amax(1))
            shifted = logits.sub_(peaks[-1][:, None])
            odds = shifted.exp()
            masses.append(odds.sum(1))
            moments.append(odds.mul_(shifted).sum(1))
        peak, mass, moment = map(torch.stack, (peaks, masses, moments))  # [tiles, states]

        # Within a tile, log p = z + offset, and the entropy is the sum of -p * log p over all tiles.
        log_normaliser = (peak + mass.log()).logsumexp(0)  # [states]
        offset = peak - log_normaliser
        entropy = -(offset.exp() * (moment + offset * mass)).sum(0)
        return token_logits, log_normaliser, entropy

    def from_products(self, raw: Tensor, tokens: slice | Tensor) -> Tensor:
        """Turn the products of hidden states with some tokens' weights into their logits."""
        if self.layer.bias is not None:
            raw = raw + self.layer.bias[tokens]
        logits = raw.float() if self.scale == 1 else raw.float() * self.scale
        return logits if self.cap is None else self.cap * torch.tanh(logits / self.cap)


@dataclass(frozen=True)
class _MaskedHead(Head):
    """Masks each tile as it is computed, so a mask costs the same however many tokens it allows."""

    unmasked: Head = field(kw_only=True)
    bits: Tensor = field(kw_only=True)  # of each state's mask

    def tile_logits(self, hidden: Tensor, span: slice) -> Tensor:
        logits = self.unmasked.tile_logits(hidden, span)
        return logits.masked_fill_(are_ruled_out(self.bits, span.start, logits.shape[1]), RULED_OUT)

    def add_matmul(self, total: Tensor, left: Tensor, right: Tensor) -> None:
        self.unmasked.add_matmul(total, left, right)


def stacked_bits(masks: Sequence[TokenMask], vocabulary: int) -> Tensor:
    """Return the masks' bytes, [masks, vocabulary / 8]. A model may have more tokens than its tokenizer."""
    width = math.ceil(vocabulary / 8)
    rows = bytearray().join(mask.bits[:width].ljust(width, b"\0") for mask in masks)
    return torch.frombuffer(rows, dtype=torch.uint8).view(len(masks), width)


def are_ruled_out(bits: Tensor, start: int, count: int) -> Tensor:
    """Unpack `stacked_bits` for the tokens from `start`, a multiple of 8, on: [masks, count]."""
    places = torch.arange(8, dtype=torch.uint8, device=bits.device)
    span = bits[:, start // 8 : math.ceil((start + count) / 8), None]
    return (span >> places & 1).flatten(1)[:, :count] == 0


class OwnLogits:
    """The head of a model whose output layer is no `Head`: its "hidden states" are its own logits."""

    def logits(self, hidden: Tensor) -> Tensor:
        return hidden.float()

    def logprobs(
        self, hidden: Tensor, state_index: Tensor, tokens: Tensor, temperature: float
    ) -> tuple[Tensor, Tensor]:
        logprobs = (hidden.float() / temperature).log_softmax(-1)
        entropy = torch.special.entr(logprobs.detach().exp()).sum(-1)
        return logprobs[state_index, tokens], entropy[state_index]

    def masked_logprobs(
        self,
        hidden: Tensor,
        masks: Sequence[TokenMask],
        state_index: Tensor,
        tokens: Tensor,
        temperature: float,
    ) -> tuple[Tensor, Tensor]:
        vocabulary = hidden.shape[1]
        ruled_out = are_ruled_out(stacked_bits(masks, vocabulary).to(hidden.device), 0, vocabulary)
        return self.logprobs(
            hidden.float().masked_fill(ruled_out, RULED_OUT), state_index, tokens, temperature
        )


class _TiledLogprobs(torch.autograd.Function):
    """Walks the vocabulary in tiles, and computes each tile again in the backward pass.

    Tiling the vocabulary, not the positions, reads the weights once and writes their gradient once.
    `weight` and `bias` are the head's own. They are arguments so that autograd knows of them.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        state_index: Tensor,
        tokens: Tensor,
        head: Head,
        temperature: float,
    ) -> tuple[Tensor, Tensor]:
        ctx.head = head
        ctx.temperature = temperature
        token_logits, log_normaliser, entropy = head.summarise(hidden, state_index, tokens, temperature)
        entropy = entropy[state_index]
        ctx.save_for_backward(hidden, weight, bias, state_index, tokens, log_normaliser)
        ctx.mark_non_differentiable(entropy)
        return token_logits - log_normaliser[state_index], entropy

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, state_index, tokens, log_normaliser = ctx.saved_tensors
        head = ctx.head
        temperature = ctx.temperature

        # A log-prob's gradient at the logits is one_hot(token) - softmax. Tokens that share a hidden state
        # share its softmax, so their gradients are summed into one factor for it: [states, 1].
        gradient = gradient * (head.scale / temperature)
        softmax_factor = torch.zeros_like(log_normaliser).index_add_(0, state_index, gradient).neg_()[:, None]

        hidden_gradient = torch.zeros_like(hidden, dtype=torch.float32)  # a sum over many tiles
        accumulated = head.layer.weight.grad
        weight_gradient = None
        if ctx.needs_input_grad[1]:
            # Add straight into `.grad` if it exists, as a second [vocabulary, width] tensor would be large.
            weight_gradient = torch.zeros_like(weight) if accumulated is None else accumulated
        bias_gradient = torch.empty_like(bias) if ctx.needs_input_grad[2] else None

        for tile in _split_vocabulary(hidden, len(weight), state_index, tokens):
            logits = head.tile_logits(hidden, tile.span)
            cap_slope = None if head.cap is None else 1 - (logits / head.cap).square()  # that of tanh
            # In place, the logits become log-probs, then probabilities, then their own gradient.
            logprobs = torch.add(-log_normaliser[:, None], logits, alpha=1 / temperature, out=logits)
            logit_gradient = logprobs.exp_().mul_(softmax_factor)  # [states, span]
            logit_gradient.index_put_(tile.cells, gradient[tile.token_index], accumulate=True)
            if cap_slope is not None:
                logit_gradient = logit_gradient * cap_slope
            logit_gradient = logit_gradient.to(hidden.dtype)

            head.add_matmul(hidden_gradient, logit_gradient, weight[tile.span].to(hidden.dtype))
            if weight_gradient is not None:
                head.add_matmul(weight_gradient[tile.span], logit_gradient.T, hidden)
            if bias_gradient is not None:
                bias_gradient[tile.span] = logit_gradient.sum(0)

        if weight_gradient is accumulated:  # it is in `.grad` already, and autograd must not add it again
            weight_gradient = None
        return hidden_gradient.to(hidden.dtype), weight_gradient, bias_gradient, None, None, None, None


class _VocabularyTile(NamedTuple):
    span: slice  # of the vocabulary
    token_index: Tensor  # which of the sampled tokens lie in it
    cells: tuple[Tensor, Tensor]  # the row and the column of each of those among the tile's logits


def _split_vocabulary(
    hidden: Tensor, vocabulary: int, state_index: Tensor, tokens: Tensor
) -> list[_VocabularyTile]:
    elements = TILE_ELEMENTS.get(hidden.device.type, DEFAULT_TILE_ELEMENTS)
    width = TILE_ALIGNMENT * max(1, elements // len(hidden) // TILE_ALIGNMENT)
    starts = range(0, vocabulary, width)
    # Sorted by id, the tokens fall into one run for each tile.
    counts = torch.bincount(tokens // width, minlength=len(starts)).tolist()
    tiles = []
    for start, token_index in zip(starts, tokens.argsort(stable=True).split(counts), strict=True):
        cells = (state_index[token_index], tokens[token_index] - start)
        tiles.append(_VocabularyTile(slice(start, start + width), token_index, cells))
    return tiles
