"""A request being sampled, and the drawing of its tokens."""

import math
from collections.abc import Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from sapwood.core.errors import RunError
from sapwood.core.sampling import FinishReason, Request, Sample


class Job:
    def __init__(self, request: Request) -> None:
        self.request = request
        self.result: Future[Sample] = Future()
        self.ids: list[int] = []
        self.logprobs: list[float] = []
        self._versions: list[int] = []
        self._first_request = request
        self.random = np.random.default_rng(request.seed)  # its own, so no other job can change its draws

    @property
    def over(self) -> bool:
        """Finished, or given up by its episode."""
        return self.result.done()

    def accept(self, token: int, logprob: float, policy_version: int) -> None:
        self.ids.append(token)
        self.logprobs.append(logprob)
        self._versions.append(policy_version)
        stopped = token in self.request.stop_ids
        if stopped or len(self.ids) == self._first_request.max_tokens:
            reason: FinishReason = "stop" if stopped else "length"
            with suppress(InvalidStateError):  # cancelled meanwhile
                self.result.set_result(Sample.of(self.ids, self.logprobs, reason, self._versions))

    def suspend(self) -> None:
        """What it has drawn becomes context, so that other weights can go on from there."""
        first = self._first_request
        self.request = replace(
            first, context=(*first.context, *self.ids), max_tokens=first.max_tokens - len(self.ids)
        )


def draw(logits: Tensor, rows: Sequence[int], jobs: Sequence[Job], policy_version: int) -> None:
    """Give each job a token from its row of `logits`."""
    if any(job.request.allowed_ids for job in jobs):
        logits, rows = _limited(logits[list(rows)], jobs), range(len(jobs))
    for temperature in {job.request.temperature for job in jobs}:
        members = [
            (row, job) for row, job in zip(rows, jobs, strict=True) if job.request.temperature == temperature
        ]
        at = torch.tensor([row for row, _ in members], device=logits.device)
        logprobs = (logits if temperature in (0, 1) else logits / temperature).log_softmax(-1)
        if logprobs[:, 0].isnan().any():
            raise RunError(
                "The model's outputs are not finite. Lower learner.lr, or set model.dtype=float32.", "model"
            )
        if temperature == 0:
            tokens = logprobs.argmax(-1)[at]
        else:
            tokens = _race(logprobs.exp(), at, [job for _, job in members])
        for (_, job), token, logprob in zip(
            members, tokens.tolist(), logprobs[at, tokens].tolist(), strict=True
        ):
            job.accept(token, logprob, policy_version)


def _race(odds: Tensor, rows: Tensor, jobs: Sequence[Job]) -> Tensor:
    """Draw by exponential races, which rounding changes only at a near tie.

    A point on the cumulative sum would land on another rare token whenever a common one's last bits changed.
    A race among blocks of tokens, then within the winner, needs far fewer random numbers than one among all.
    """
    side = math.isqrt(odds.shape[1]) + 1
    blocks = pad(odds, (0, side * side - odds.shape[1])).unflatten(1, (side, side))
    times = np.stack([job.random.standard_exponential((2, side)) for job in jobs])
    among, within = torch.from_numpy(times).float().clamp_(min=1e-30).to(odds.device).unbind(1)
    block = (blocks.sum(-1)[rows] / among).argmax(-1)
    return block * side + (blocks[rows, block] / within).argmax(-1)


def _limited(logits: Tensor, jobs: Sequence[Job]) -> Tensor:
    for row, job in zip(logits, jobs, strict=True):
        if allowed := list(job.request.allowed_ids or ()):
            kept = row[allowed]
            row.fill_(-torch.inf)[allowed] = kept
    return logits
