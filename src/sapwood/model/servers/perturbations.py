"""Temporary changes to the policy's weights, which show what a server does with new ones."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import torch

from sapwood.core.episode import Row
from sapwood.model.policy import Policy

ADAPTER_NOISE = 0.02
NORM_NOISE = 0.2
SHARE_OF_ROUNDING = 0.9  # of the least change that rounding could keep


def perturbed(policy: Policy) -> contextlib.AbstractContextManager[None]:
    """Add noise to the norms and the adapters. They are small, so keeping the true ones costs nothing."""
    generator = torch.Generator().manual_seed(0)
    changed = {}
    for name, weight in policy.trained.items():
        is_norm = weight.dim() == 1
        if is_norm or "lora_B" in name:
            noise = torch.randn(weight.shape, generator=generator).to(weight)
            changed[weight] = weight.data * (1 + NORM_NOISE * noise) if is_norm else ADAPTER_NOISE * noise
    return _replaced(changed)


def rounded(policy: Policy, dtype: torch.dtype) -> contextlib.AbstractContextManager[None]:
    """Round the trained weights to values that `dtype` can hold."""
    return _replaced({weight: weight.data.to(dtype).to(weight.dtype) for weight in policy.trained.values()})


def slightly_updated(
    policy: Policy, rows: Sequence[Row], dtype: torch.dtype
) -> contextlib.AbstractContextManager[None]:
    """Take a step towards `rows` that is too small for `dtype` to keep.

    Unlike those of noise, its effects add up over all weights. With `rounded`, it holds two more
    copies of the weights, as the optimiser will later.
    """
    policy.clear_gradients()
    logprobs, _ = policy.network.logprobs(rows, 1.0)
    logprobs.sum().backward()
    # Neighbouring values are at least eps / 2 of their size apart, so rounding undoes a change below eps / 4.
    step = SHARE_OF_ROUNDING * torch.finfo(dtype).eps / 4
    changed = {}
    for weight in policy.trained.values():
        if weight.grad is not None:
            direction = weight.grad.to_dense().sign_()
            weight.grad = None
            changed[weight] = direction.mul_(weight.data.abs()).mul_(step).add_(weight.data)
    return _replaced(changed)


@contextlib.contextmanager
def _replaced(changed: Mapping[torch.nn.Parameter, torch.Tensor]) -> Iterator[None]:
    originals = {weight: weight.data for weight in changed}
    for weight, data in changed.items():
        weight.data = data
    try:
        yield
    finally:
        for weight, data in originals.items():
            weight.data = data
