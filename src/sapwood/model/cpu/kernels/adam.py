"""AdamW's step with both moments in bfloat16. `adam.c` says how they are rounded."""

import ctypes
import math

import torch

from sapwood.model.cpu.kernels import address, call, check_shape

_STRETCH = 4096


def sum_of_squares(gradient: torch.Tensor) -> torch.Tensor:
    sums = torch.empty(math.ceil(gradient.numel() / _STRETCH))
    call("sums_of_squares", sums, gradient, gradient.numel(), _STRETCH)
    return sums.sum()


def compact_step(optimiser: torch.optim.AdamW, clip_divisor: float) -> None:
    """Take the step of an optimiser whose moments are in bfloat16, with the gradient divided as given."""
    weights = [(weight, group) for group in optimiser.param_groups for weight in group["params"]]
    for index, (weight, group) in enumerate(weights):
        if weight.grad is None:
            continue
        constants = (group["lr"], *group["betas"], group["eps"], group["weight_decay"], 1 / clip_divisor)
        state = optimiser.state[weight]
        state["step"] += 1
        moments = (state["exp_avg"], state["exp_avg_sq"])
        for moment in moments:
            check_shape(moment, weight.shape)
        addresses = [address(weight), *(address(moment, torch.bfloat16) for moment in moments)]
        struct = _AdamStruct(*constants, step=int(state["step"]), seed=index)
        call("adam", *addresses, weight.grad, ctypes.byref(struct), weight.numel())
        torch.autograd.graph.increment_version(weight)  # torch has not seen the change


class _AdamStruct(ctypes.Structure):
    """The struct `Adam` of adam.c."""

    _fields_ = [
        *((name, ctypes.c_double) for name in ("lr", "beta1", "beta2", "epsilon", "weight_decay")),
        ("gradient_scale", ctypes.c_double),
        *((name, ctypes.c_int64) for name in ("step", "seed")),
    ]
