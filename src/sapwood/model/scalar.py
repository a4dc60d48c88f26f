"""A copy of the policy's network that gives a number, not a token: a critic, or an estimator of progress."""

import copy
import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize

from sapwood.core.episode import Row
from sapwood.model.network import Network
from sapwood.model.prefixes import SharedPrefixes

HEAD_STEP = 0.1  # about the most that one update of the head moves an estimate


class ScalarModel:
    """A trainable copy of a network, with a linear head that starts at zero."""

    def __init__(self, network: Network, lr: float, freeze_attention: bool = False) -> None:
        # Frozen weights go into deepcopy's memo, so that under LoRA only the adapters are copied.
        frozen = {id(weight): weight for weight in network.model.parameters() if not weight.requires_grad}
        self.network = copy.deepcopy(network, frozen)
        # Sparse gradients need the dense `.grad` to add into that only the policy keeps between updates.
        self.network.model.get_input_embeddings().sparse = False
        if freeze_attention:
            for name, module in self.network.model.named_modules():
                if name.endswith(("attn", "attention")):
                    module.requires_grad_(False)

        with torch.no_grad():
            hidden, _ = self.network.hidden_states([Row(ids=[0, 0], sampled=[1])])
        width = hidden.shape[-1]
        # Adam moves each weight by about `lr`. At a rate that suits the rest, a new head would lag.
        self._gain = HEAD_STEP / (lr * math.sqrt(width))
        self._head = torch.nn.Linear(width, 1, device=network.hardware.device)
        for weight in self._head.parameters():
            torch.nn.init.zeros_(weight)
        named = [*self.network.model.named_parameters(), *self._head.named_parameters("scalar_head")]
        self.trained = {name: weight for name, weight in named if weight.requires_grad}

    def __call__(self, rows: Sequence[Row], prefixes: SharedPrefixes | None = None) -> Tensor:
        """Return a number for each sampled position of the rows, from the tokens before it: [sampled]."""
        hidden, state_index = self.network.hidden_states(rows, prefixes)
        features = self._gain * normalize(hidden.float(), dim=1)
        return self._head(features).squeeze(1)[state_index]

    def clear_gradients(self) -> None:
        for weight in self.trained.values():
            weight.grad = None
