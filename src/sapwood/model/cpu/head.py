"""The output layer through our own kernels, so that the learner can use the sampler's softmax."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from sapwood.model.activations import Activations, state_keys
from sapwood.model.cpu import kernels
from sapwood.model.head import Head

_STATES_AT_ONCE = 32  # enough that the arithmetic takes longer than reading the weights


@dataclass(frozen=True)
class KernelHead(Head):
    """A `Head` whose every logit is the same to the last bit, with whichever others it is computed."""

    known: Mapping[bytes, tuple[float, float]] = field(default_factory=dict)  # `Activations.summaries`

    def knowing(self, activations: Activations | None) -> "KernelHead":
        return replace(self, known=activations.summaries) if activations else self

    def logits(self, hidden: Tensor) -> Tensor:
        return self.tile_logits(hidden, slice(None))

    def tile_logits(self, hidden: Tensor, span: slice) -> Tensor:
        return self.from_products(kernels.linear(hidden, self.layer.weight[span]), span)

    def record(self, hidden: Tensor, logits: Tensor, activations: Activations) -> None:
        """Leave the learner the summaries of logits that the sampler has anyway."""
        keys = state_keys(hidden, activations.temperature)
        activations.summaries.update(zip(keys, _summaries(logits, activations.temperature), strict=True))

    def summarise(
        self, hidden: Tensor, state_index: Tensor, tokens: Tensor, temperature: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        keys = state_keys(hidden, temperature)
        summaries = {row: self.known[key] for row, key in enumerate(keys) if key in self.known}
        missing = [row for row in range(len(keys)) if row not in summaries]
        for start in range(0, len(missing), _STATES_AT_ONCE):
            rows = missing[start : start + _STATES_AT_ONCE]
            summaries.update(zip(rows, _summaries(self.logits(hidden[rows]), temperature), strict=True))
        log_normaliser, entropy = torch.tensor([summaries[row] for row in range(len(keys))]).unbind(1)

        # The kernel multiplies every state with every token, so take a few at a time and keep the diagonal.
        products = [
            kernels.linear(hidden[states], self.layer.weight[ids]).diagonal()
            for states, ids in zip(
                state_index.split(_STATES_AT_ONCE), tokens.split(_STATES_AT_ONCE), strict=True
            )
        ]
        return self.from_products(torch.cat(products), tokens) / temperature, log_normaliser, entropy


def _summaries(logits: Tensor, temperature: float) -> list[tuple[float, float]]:
    scaled = logits if temperature == 1 else logits / temperature
    return [(log_sum, entropy) for log_sum, entropy in kernels.softmax_summary(scaled).tolist()]
