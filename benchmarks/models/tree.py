"""A family's gradient and step on the token tree, against flat rows."""

import asyncio
import contextlib
import random
import time
from typing import Any

import torch

from benchmarks.models.families import VOCABULARY, toy_model
from sapwood.config.models import ModelSettings
from sapwood.config.settings import LearnerSettings
from sapwood.core.background import BackgroundLoop
from sapwood.core.episode import Row
from sapwood.core.sampling import Request
from sapwood.learn.batches import WeightedRow
from sapwood.learn.learner import Learner
from sapwood.model.policy import Policy
from sapwood.model.sampler import LocalSampler

# A step's episodes share their instructions, and a group's share their task.
INSTRUCTIONS = 300
TASK = 40
TASKS = 2
GROUP = 8
TURNS = 3
REPLY = 8
OBSERVATION = 16
TIMINGS = 3


def policy_of(family: str, **changes: Any) -> Policy:
    settings = ModelSettings(name=family, **{"device": "cpu", "dtype": "float32"} | changes)
    return Policy(toy_model(family), None, settings)


def gradient_error(policy: Policy, family: str, rows: list[WeightedRow]) -> float:
    """Compare the learner's gradient, over several micro-batches, with the model's own, row by row."""
    Learner(policy, LearnerSettings(micro_batch_tokens=len(rows[0].row.ids) + 100)).backward(rows)
    plain = toy_model(family)
    for entry in rows:
        ids = torch.tensor(entry.row.ids)
        sampled = torch.tensor(entry.row.sampled)
        logprobs = plain(ids[None]).logits[0, sampled - 1].log_softmax(1).gather(1, ids[sampled, None])
        (-entry.weight * torch.tensor(entry.advantages) @ logprobs).backward()
    ours, expected = (_gradient_of(model) for model in (policy.network.model, plain))
    return ((ours - expected).norm() / expected.norm()).item()


def step_seconds(policy: Policy) -> float:
    """Return the best of a few steps' times, for sampling and the update together."""
    sampler = LocalSampler(policy)
    learner = Learner(policy, LearnerSettings())
    timings = []
    for _ in range(TIMINGS):
        started = time.perf_counter()
        learner.expect_rollouts()
        learner.learn([rollouts(sampler)], 1e-6)
        timings.append(time.perf_counter() - started)
    return min(timings)


def rollouts(sampler: LocalSampler, group: int = GROUP) -> list[WeightedRow]:
    def text(length: int, seed: int) -> list[int]:
        return random.Random(seed).choices(range(VOCABULARY), k=length)

    async def episode(index: int) -> WeightedRow:
        row = Row(text(INSTRUCTIONS, 0) + text(TASK, 1 + index // group))
        for turn in range(TURNS):
            seed = TURNS * index + turn
            sample = await sampler.sample(Request(tuple(row.ids), REPLY, frozenset(), 1.0, seed))
            row.sampled += range(len(row.ids), len(row.ids) + REPLY)
            row.sampler_logprobs += sample.logprobs
            row.ids += [*sample.ids, *text(OBSERVATION, 100 + seed)]
        return WeightedRow(row, [index % 2 - 0.5] * len(row.sampled), 1 / (TASKS * group))

    async def all_at_once() -> list[WeightedRow]:
        return await asyncio.gather(*map(episode, range(TASKS * group)))

    with contextlib.closing(BackgroundLoop()) as loop:
        return sampler.sample_until_done(loop.submit(all_at_once()))


def _gradient_of(model: Any) -> torch.Tensor:
    gradients = (
        torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in model.parameters()
    )
    return torch.cat([gradient.flatten().cpu() for gradient in gradients])
