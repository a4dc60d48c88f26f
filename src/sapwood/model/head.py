"""From hidden states to log-probs, without ever holding positions x vocabulary."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from sapwood.model.cpu.products import product

TILE_ELEMENTS = {"cpu": 1 << 19}  # logits held at once: few enough for a CPU's cache
DEFAULT_TILE_ELEMENTS = 1 << 25


@dataclass(frozen=True)
class Head:
    """A model's output layer: `cap * tanh(scale * layer(hidden) / cap)`."""

    layer: torch.nn.Linear
    scale: float = 1.0
    cap: float | None = None

    @classmethod
    def of(cls, model: Any) -> Self:
        config = model.config.get_text_config()
        scale = (getattr(config, "logit_scale", None) or 1.0) / (
            getattr(config, "logits_scaling", None) or 1.0
        )
        return cls(model.get_output_embeddings(), scale, getattr(config, "final_logit_softcapping", None))

    def logits(self, hidden: Tensor) -> Tensor:
        """For sampling. With the weights on the left, a CPU multiplies a few rows twice as fast."""
        raw = product(self.layer.weight, hidden.T).T.contiguous()
        return self.finish(raw if self.layer.bias is None else raw + self.layer.bias)

    def finish(self, raw: Tensor) -> Tensor:
        logits = raw.float() if self.scale == 1 else raw.float() * self.scale
        return logits if self.cap is None else self.cap * torch.tanh(logits / self.cap)

    def logprobs(
        self, hidden: Tensor, rows: Tensor, tokens: Tensor, temperature: float
    ) -> tuple[Tensor, Tensor]:
        """The log-prob of each of `tokens` after its row of `hidden`, and the entropy there."""
        layer = self.layer
        return _TiledLogprobs.apply(hidden, layer.weight, layer.bias, rows, tokens, self, temperature)


class OwnLogits:
    """For a model whose output layer is no `Head`: its "hidden states" are its own logits."""

    def logits(self, hidden: Tensor) -> Tensor:
        return hidden.float()

    def logprobs(
        self, hidden: Tensor, rows: Tensor, tokens: Tensor, temperature: float
    ) -> tuple[Tensor, Tensor]:
        logprobs = (hidden.float() / temperature).log_softmax(-1)
        return logprobs[rows, tokens], torch.special.entr(logprobs.detach().exp()).sum(-1)[rows]


class _TiledLogprobs(torch.autograd.Function):
    """Walks the vocabulary in tiles, and computes each tile again in the backward pass.

    Tiling the vocabulary, not the positions, reads the weights once and writes their gradient once.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        rows: Tensor,
        tokens: Tensor,
        head: Head,
        temperature: float,
    ) -> tuple[Tensor, Tensor]:
        ctx.head, ctx.temperature, ctx.tiles = head, temperature, _Tiles(hidden, len(weight), rows, tokens)
        chosen = hidden.new_empty(len(tokens), dtype=torch.float32)
        peaks, masses, moments = [], [], []
        for span, picks, picked in ctx.tiles:
            logits = _tile_logits(head, hidden, span).div_(temperature)
            chosen[picks] = logits[picked]
            peaks.append(peak := logits.amax(1))
            odds = logits.sub_(peak[:, None]).exp()
            masses.append(odds.sum(1))
            moments.append(odds.mul_(logits).sum(1))
        peak, mass, moment = torch.stack(peaks), torch.stack(masses), torch.stack(moments)
        normaliser = (peak + mass.log()).logsumexp(0)
        offset = peak - normaliser
        entropy = -(offset.exp() * (moment + offset * mass)).sum(0)[rows]
        ctx.save_for_backward(hidden, weight, bias, rows, normaliser)
        ctx.mark_non_differentiable(entropy)
        return chosen - normaliser[rows], entropy

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, rows, normaliser = ctx.saved_tensors
        head, temperature = ctx.head, ctx.temperature
        gradient = gradient * (head.scale / temperature)
        pull = torch.zeros_like(normaliser).index_add_(0, rows, gradient).neg_()[:, None]
        hidden_gradient = torch.zeros_like(hidden, dtype=torch.float32)
        weight_gradient = None
        if ctx.needs_input_grad[1]:  # straight into the total, if there is one: a second copy would be large
            weight_gradient = torch.zeros_like(weight) if (total := head.layer.weight.grad) is None else total
        bias_gradient = torch.empty_like(bias) if ctx.needs_input_grad[2] else None
        for span, picks, picked in ctx.tiles:
            logits = _tile_logits(head, hidden, span)
            slope = None if head.cap is None else 1 - (logits / head.cap).square()
            tile = (
                torch.add(-normaliser[:, None], logits, alpha=1 / temperature, out=logits).exp_().mul_(pull)
            )
            tile.index_put_(picked, gradient[picks], accumulate=True)
            tile = (tile if slope is None else tile * slope).to(hidden.dtype)
            hidden_gradient += product(tile, weight[span].to(hidden.dtype))
            if weight_gradient is not None:
                weight_gradient[span] += product(tile.T, hidden)
            if bias_gradient is not None:
                bias_gradient[span] = tile.sum(0)
        if weight_gradient is head.layer.weight.grad:
            weight_gradient = None
        return hidden_gradient.to(hidden.dtype), weight_gradient, bias_gradient, None, None, None, None


def _tile_logits(head: Head, hidden: Tensor, span: slice) -> Tensor:
    raw = product(hidden, head.layer.weight[span].to(hidden.dtype).T)
    return head.finish(raw if head.layer.bias is None else raw + head.layer.bias[span])


class _Tiles(list[tuple[slice, Tensor, tuple[Tensor, Tensor]]]):
    """For each span of the vocabulary: which of the tokens lie in it, and where in its tile."""

    def __init__(self, hidden: Tensor, vocabulary: int, rows: Tensor, tokens: Tensor) -> None:
        elements = TILE_ELEMENTS.get(hidden.device.type, DEFAULT_TILE_ELEMENTS)
        width = max(256, elements // len(hidden) // 256 * 256)
        starts = range(0, vocabulary, width)
        counts = torch.bincount(tokens // width, minlength=len(starts)).tolist()
        for start, picks in zip(starts, tokens.argsort(stable=True).split(counts), strict=True):
            self.append((slice(start, start + width), picks, (rows[picks], tokens[picks] - start)))
