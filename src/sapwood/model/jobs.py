"""A request being sampled, and the drawing of its tokens."""

import random
from collections.abc import Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress

import torch
from torch import Tensor

from sapwood.core.errors import RunError
from sapwood.core.sampling import FinishReason, Request, Sample


class Job:
    def __init__(self, request: Request) -> None:
        self.request = request
        self.result: Future[Sample] = Future()
        self.ids: list[int] = []
        self.logprobs: list[float] = []
        # One number for each token from the job's own stream: no other job can change its draws.
        self.random = random.Random(request.seed)

    @property
    def over(self) -> bool:
        """Finished, or given up by its episode."""
        return self.result.done()

    def accept(self, token: int, logprob: float, policy_version: int) -> None:
        self.ids.append(token)
        self.logprobs.append(logprob)
        stopped = token in self.request.stop_ids
        if stopped or len(self.ids) == self.request.max_tokens:
            reason: FinishReason = "stop" if stopped else "length"
            with suppress(InvalidStateError):  # cancelled meanwhile
                self.result.set_result(Sample(tuple(self.ids), tuple(self.logprobs), reason, policy_version))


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
            cumulative = logprobs.exp().cumsum_(-1).index_select(0, at)
            # Shares in (0, 1] and the first index that reaches them: no impossible token is ever drawn.
            shares = torch.tensor([[1 - job.random.random()] for _, job in members], device=logits.device)
            tokens = torch.searchsorted(cumulative, shares * cumulative[:, -1:])[:, 0]
        for (_, job), token, logprob in zip(
            members, tokens.tolist(), logprobs[at, tokens].tolist(), strict=True
        ):
            job.accept(token, logprob, policy_version)


def _limited(logits: Tensor, jobs: Sequence[Job]) -> Tensor:
    for row, job in zip(logits, jobs, strict=True):
        if allowed := list(job.request.allowed_ids or ()):
            kept = row[allowed]
            row.fill_(-torch.inf)[allowed] = kept
    return logits
