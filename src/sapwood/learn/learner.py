"""One update: a gradient summed over micro-batches, then a guarded optimiser step."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from sapwood.core.errors import RunError
from sapwood.learn.batches import MicroBatch, WeightedRow, pack
from sapwood.learn.losses import Loss, Tokens, kl_k3
from sapwood.model.policy import Policy
from sapwood.recipes.settings import LearnerSettings

MAX_SKIPPED_IN_A_ROW = 3


@dataclass
class Update:
    """What an update measured. The means are over the sampled tokens that it computed."""

    loss: float = 0.0
    grad_norm: float = 0.0
    skipped: bool = False  # for a gradient that was not finite
    micro_batches: int = 0
    computed_tokens: int = 0
    entropy: float | None = None
    kl: float | None = None
    mean_logprob_gap: float | None = None  # between sampler and learner
    max_logprob_gap: float | None = None


@dataclass(frozen=True)
class _Measured:
    loss: float
    entropy: Tensor
    kl: Tensor
    gap: Tensor


class Learner:
    def __init__(
        self,
        policy: Policy,
        settings: LearnerSettings,
        loss: Loss,
        *,
        temperature: float = 1.0,
        kl: float = 0.0,
    ) -> None:
        self.policy = policy
        self.skipped_in_a_row = 0
        self.optimizer = torch.optim.AdamW(
            policy.trained.values(), betas=settings.betas, weight_decay=settings.weight_decay, fused=True
        )
        self._claim_memory()
        self._settings = settings
        self._loss = loss
        self._temperature = temperature
        self._kl = kl
        if kl:
            policy.keep_start()
        if settings.gradient_checkpointing:
            policy.checkpoint_layers()

    def update(self, rows: Sequence[WeightedRow], lr: float) -> Update:
        update = self.backward(rows)
        if update.micro_batches:
            self._step(update, lr)
        self.policy.clear_gradients()
        return update

    def backward(self, rows: Sequence[WeightedRow]) -> Update:
        """Leave the gradient of the rows' loss on the weights."""
        self.policy.clear_gradients()
        # A row without advantage adds nothing, and already counts in the other rows' weights.
        needed = [row for row in rows if row.advantage or self._kl]
        batches = pack(needed, self._budget(needed), as_tree=self.policy.network.on_tree)
        if not batches:
            return Update()
        measured = [self._backward_one(batch) for batch in batches]
        gap = torch.cat([part.gap for part in measured])
        return Update(
            loss=sum(part.loss for part in measured),
            micro_batches=len(batches),
            computed_tokens=sum(batch.tokens for batch in batches),
            entropy=torch.cat([part.entropy for part in measured]).mean().item(),
            kl=torch.cat([part.kl for part in measured]).mean().item() if self._kl else None,
            mean_logprob_gap=gap.mean().item(),
            max_logprob_gap=gap.max().item(),
        )

    def _budget(self, rows: Sequence[WeightedRow]) -> int:
        """By default there is room beside the longest row, or rows with a long prompt could not share it."""
        longest = max((len(entry.row.ids) for entry in rows), default=0)
        default = max(self.policy.hardware.tokens_per_pass, longest * 3 // 2)
        return self._settings.micro_batch_tokens or default

    def _claim_memory(self) -> None:
        """A model that is too large to train should say so now, not after a step's sampling."""
        self.policy.clear_gradients()
        for weight in self.policy.trained.values():
            self.optimizer.state[weight] = {
                "step": weight.new_zeros((), dtype=torch.float32),
                "exp_avg": torch.zeros_like(weight),
                "exp_avg_sq": torch.zeros_like(weight),
            }

    def _backward_one(self, batch: MicroBatch) -> _Measured:
        network, rows = self.policy.network, [entry.row for entry in batch.rows]
        if self._kl:
            with self.policy.at_start() as start:
                reference, _ = start.logprobs(rows, self._temperature)
        logprobs, entropy = network.logprobs(rows, self._temperature)
        advantages = network.tensor([entry.advantage for entry in batch.rows for _ in entry.row.sampled])
        weights = network.tensor([entry.weight for entry in batch.rows for _ in entry.row.sampled])
        # The weights that sampled are still the present ones, so no second pass is needed for them.
        losses = self._loss(Tokens(logprobs, logprobs.detach(), advantages))
        kl = kl_k3(logprobs, reference) if self._kl else torch.zeros_like(logprobs)
        loss = ((losses + self._kl * kl) * weights).sum()
        loss.backward()
        sampler_logprobs = network.tensor([logprob for row in rows for logprob in row.sampler_logprobs])
        return _Measured(loss.item(), entropy, kl.detach(), (logprobs.detach() - sampler_logprobs).abs())

    def _step(self, update: Update, lr: float) -> None:
        gradients = [weight.grad for weight in self.policy.trained.values() if weight.grad is not None]
        update.grad_norm = math.sqrt(torch.stack([g.flatten() @ g.flatten() for g in gradients]).sum().item())
        update.skipped = not math.isfinite(update.grad_norm)
        self.skipped_in_a_row = self.skipped_in_a_row + 1 if update.skipped else 0
        if self.skipped_in_a_row >= MAX_SKIPPED_IN_A_ROW:
            raise RunError(
                f"The gradient was not finite {self.skipped_in_a_row} times in a row. "
                "Lower learner.lr, scale the rewards down, or set model.dtype=float32.",
                "algorithm",
            )
        if update.skipped:
            return
        self.optimizer.param_groups[0]["lr"] = lr
        excess = max(1.0, update.grad_norm / self._settings.max_grad_norm)
        if self.policy.hardware.device.type == "mps":  # where some versions of torch ignore `grad_scale`
            torch._foreach_div_(gradients, excess)
        else:  # the fused step divides by it as it reads the gradient, which clips for free
            self.optimizer.grad_scale = self.policy.network.tensor([excess])[0]  # type: ignore[attr-defined]
        self.optimizer.step()
        self.policy.version += 1
