"""Passing changes to the policy's weights, which show what a server does with new ones."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import torch

from sapwood.core.episode import Row
from sapwood.model.policy import Policy

ADAPTER_NOISE, NORM_NOISE = 0.02, 0.2
SHARE_OF_ROUNDING = 0.9  # of the least change that rounding could keep


def disturbed(policy: Policy) -> contextlib.AbstractContextManager[None]:
    """Only small tensors, so that keeping the true ones costs nothing."""
    generator, changed = torch.Generator().manual_seed(0), {}
    for name, weight in policy.trained.items():
        if weight.dim() == 1 or "lora_B" in name:
            noise = torch.randn(weight.shape, generator=generator).to(weight)
            is_norm = weight.dim() == 1
            changed[weight] = weight.data * (1 + NORM_NOISE * noise) if is_norm else ADAPTER_NOISE * noise
    return _replaced(changed)


def rounded(policy: Policy, dtype: torch.dtype) -> contextlib.AbstractContextManager[None]:
    return _replaced({weight: weight.data.to(dtype).to(weight.dtype) for weight in policy.trained.values()})


def slightly_updated(
    policy: Policy, rows: Sequence[Row], dtype: torch.dtype
) -> contextlib.AbstractContextManager[None]:
    """A step towards `rows`, too small for `dtype`. Unlike noise, its effects add up over all weights.

    With `rounded`, it holds two more copies of the weights, as the optimiser will later.
    """
    policy.clear_gradients()
    policy.network.logprobs(rows, 1.0)[0].sum().backward()
    step = SHARE_OF_ROUNDING * torch.finfo(dtype).eps / 4
    changed = {}
    for weight in policy.trained.values():
        if weight.grad is not None:
            direction, weight.grad = weight.grad.to_dense().sign_(), None
            changed[weight] = direction.mul_(weight.data.abs()).mul_(step).add_(weight.data)
    return _replaced(changed)


@contextlib.contextmanager
def _replaced(changed: Mapping[torch.nn.Parameter, torch.Tensor]) -> Iterator[None]:
    true = {weight: weight.data for weight in changed}
    for weight, data in changed.items():
        weight.data = data
    try:
        yield
    finally:
        for weight, data in true.items():
            weight.data = data
