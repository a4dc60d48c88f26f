"""Draws each job's next token from the logits. Both decoders sample through `draw`."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from sapwood.core.errors import RunError
from sapwood.model.hardware import to_device
from sapwood.model.head import are_ruled_out, stacked_bits
from sapwood.model.jobs import SamplingJob
from sapwood.model.truncation import truncate

_MIN_NOISE = 1e-30  # it is a divisor


def draw(logits: Tensor, rows: Sequence[int], jobs: Sequence[SamplingJob], policy_version: int) -> None:
    """Give each job a token from its row of `logits`, which is [rows, vocabulary]. Jobs may share a row."""
    if any(job.request.allowed_ids or job.request.mask for job in jobs):
        # Jobs that share a row may allow different tokens, so each gets a copy.
        logits = _mask_disallowed(logits[list(rows)], jobs)
        rows = range(len(jobs))

    kinds = [(job.request.temperature, job.request.truncation) for job in jobs]
    for temperature, truncation in set(kinds):
        members = [index for index, kind in enumerate(kinds) if kind == (temperature, truncation)]
        member_jobs = [jobs[index] for index in members]
        member_rows = to_device(torch.tensor([rows[index] for index in members]), logits.device)

        # A greedy token is given its log-prob at temperature 1.
        scaled = logits if temperature in (0, 1) else logits / temperature
        logprobs = scaled.log_softmax(-1)
        kept_ids: Sequence[Sequence[int]] = [()] * len(logits)
        if truncation and temperature:
            logprobs, kept_ids = truncate(logprobs, truncation)
        if temperature == 0:
            tokens = logprobs.argmax(-1)[member_rows]
        else:
            tokens = _exponential_race(logprobs.exp(), member_rows, member_jobs)

        # Only here does the host wait for a GPU, which has been busy while the noise was drawn.
        token_logprobs = logprobs[member_rows, tokens.clamp(max=logits.shape[1] - 1)].tolist()
        if any(map(math.isnan, token_logprobs)):  # one NaN among the logits spreads to its whole row
            raise RunError(
                "The model's outputs are not finite. Lower learner.lr, or set model.dtype=float32.", "model"
            )
        for index, token, logprob in zip(members, tokens.tolist(), token_logprobs, strict=True):
            jobs[index].accept(token, logprob, policy_version, kept_ids[rows[index]])


def _exponential_race(probabilities: Tensor, rows: Tensor, jobs: Sequence[SamplingJob]) -> Tensor:
    """Draw a token for each job as the argmax of probability / Exp(1) noise: the Gumbel-max trick.

    Rounding changes that only at a near tie. A point on the cumulative sum would land on another rare token
    whenever a common one's last bits changed.
    """
    # A race among blocks of tokens, then one within the winner, takes 2 * sqrt(vocabulary) random numbers.
    vocabulary = probabilities.shape[1]
    side = math.isqrt(vocabulary) + 1
    padded = pad(probabilities, (0, side * side - vocabulary))
    blocks = padded.unflatten(1, (side, side))  # [rows, side, side]
    draws = np.stack([job.random.standard_exponential((2, side)) for job in jobs])
    noise = to_device(torch.from_numpy(draws.astype(np.float32).clip(_MIN_NOISE)), probabilities.device)
    block_noise, token_noise = noise.unbind(1)  # each is [jobs, side]

    block = (blocks.sum(-1)[rows] / block_noise).argmax(-1)
    offset = (blocks[rows, block] / token_noise).argmax(-1)
    return block * side + offset


def _mask_disallowed(logits: Tensor, jobs: Sequence[SamplingJob]) -> Tensor:
    """Rule out, in place, every token that a job's request does not allow. Each job has a row."""
    for row, job in zip(logits, jobs, strict=True):
        if job.request.allowed_ids:
            allowed = list(job.request.allowed_ids)
            allowed_logits = row[allowed]
            row.fill_(-torch.inf)
            row[allowed] = allowed_logits
    masks = {row: job.request.mask for row, job in enumerate(jobs) if job.request.mask}
    if masks:
        bits = to_device(stacked_bits(list(masks.values()), logits.shape[1]), logits.device)
        rows = list(masks)
        logits[rows] = logits[rows].masked_fill_(are_ruled_out(bits, 0, logits.shape[1]), -torch.inf)
    return logits
