"""AdamW, with gradient clipping, and with no step on a gradient that is not finite."""

import math
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from sapwood.config.settings import LearnerSettings
from sapwood.core.errors import InputError, RunError
from sapwood.model.cpu.kernels import adam
from sapwood.model.hardware import if_out_of_memory

MAX_SKIPPED_IN_A_ROW = 3
MAX_DOT_ELEMENTS = 1 << 30  # CUDA's dot product refuses 2^31, and an embedding can have more


def sum_of_squares(tensor: Tensor) -> Tensor:
    parts = tensor.flatten().split(MAX_DOT_ELEMENTS)
    return sum((part @ part for part in parts[1:]), start=parts[0] @ parts[0])


class Optimiser:
    """Fused AdamW whose state exists from the start, so that a checkpoint can be read into it."""

    def __init__(
        self,
        weights: Mapping[str, torch.nn.Parameter],
        settings: LearnerSettings,
        total: Callable[[Tensor], Tensor] = torch.sum,
        *,
        is_compact: bool = False,
    ) -> None:
        """If the weights are one rank's shards, `total` sums over all ranks.

        A compact one has its moments in bfloat16, and needs the CPU's kernels.
        """
        self._total = total
        self.weights = weights
        self.skipped_in_a_row = 0
        self._max_grad_norm = settings.max_grad_norm
        self._is_compact = is_compact
        decaying = [weight for weight in weights.values() if settings.decay_vectors or weight.dim() > 1]
        others = [weight for weight in weights.values() if not settings.decay_vectors and weight.dim() <= 1]
        groups = [
            {"params": decaying, "weight_decay": settings.weight_decay},
            {"params": others, "weight_decay": 0.0},
        ]
        self._adam = torch.optim.AdamW(groups, betas=settings.betas, eps=settings.eps, fused=True)
        self.moments = self._adam.state

        # A model that is too large to train should say so now, not after a step's sampling.
        fix = "Set model.lora_rank=16, or raise cluster.learners."
        with if_out_of_memory(InputError(f"The optimiser's state does not fit the device. {fix}", "model")):
            dtype = torch.bfloat16 if is_compact else None
            for weight in weights.values():
                self.moments[weight] = {
                    "step": weight.new_zeros((), dtype=torch.float32),
                    "exp_avg": torch.zeros_like(weight, dtype=dtype),
                    "exp_avg_sq": torch.zeros_like(weight, dtype=dtype),
                }

    @property
    def named_moments(self) -> dict[str, Tensor]:
        """Adam's state, under the names that it has in a checkpoint."""
        return {
            f"{name}/{key}": moment
            for name, weight in self.weights.items()
            for key, moment in self.moments[weight].items()
        }

    def step(self, lr: float) -> float:
        """Return the gradient's norm before clipping, and take a step unless that is not finite."""
        gradients = [weight.grad for weight in self.weights.values() if weight.grad is not None]
        # The squares are summed before the root is taken, so that shards on several ranks add up.
        squares_of = adam.sum_of_squares if self._is_compact else sum_of_squares
        squares = torch.stack([squares_of(gradient) for gradient in gradients])
        norm = math.sqrt(self._total(squares).item())

        if not math.isfinite(norm):  # one such step would ruin the weights and Adam's moments for good
            self.skipped_in_a_row += 1
            if self.skipped_in_a_row >= MAX_SKIPPED_IN_A_ROW:
                raise RunError(
                    f"The gradient was not finite {self.skipped_in_a_row} times in a row. "
                    "Lower learner.lr, scale the rewards down, or set model.dtype=float32.",
                    "algorithm",
                )
            return norm
        self.skipped_in_a_row = 0

        for group in self._adam.param_groups:
            group["lr"] = lr
        clip_divisor = max(1.0, norm / self._max_grad_norm)
        if self._is_compact:
            adam.compact_step(self._adam, clip_divisor)
        else:
            self._fused_step(gradients, clip_divisor)
        return norm

    def _fused_step(self, gradients: list[Tensor], clip_divisor: float) -> None:
        device = gradients[0].device
        if device.type == "mps":  # where some versions of torch ignore `grad_scale`
            torch._foreach_div_(gradients, clip_divisor)
        else:  # the fused step divides by it as it reads the gradient, which clips for free
            self._adam.grad_scale = torch.tensor(clip_divisor, device=device)  # type: ignore[attr-defined]
        self._adam.step()
