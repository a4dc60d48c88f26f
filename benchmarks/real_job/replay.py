"""Are the settings really matched? TRL trains on Sapwood's rollouts, and must arrive at the same weights."""

import math
import os
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.real_job.job import Job
from benchmarks.real_job.sapwood_arm import sampled_turns, train_sapwood
from benchmarks.real_job.trl_arm import train_trl


def replay(job: Job, scratch: Path) -> float:
    """The distance between the two trainers' weights, over the distance that TRL's have moved."""
    os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
    ours, theirs = scratch / "sapwood", scratch / "trl"
    train_sapwood(job, ours, evaluates=False)
    steps = sampled_turns(ours)

    def rollout(prompts: list[Any], trainer: Any) -> dict[str, Any]:
        turns = steps[trainer.state.global_step]
        return {
            "prompt_ids": [turn["added_ids"] for turn in turns],
            "completion_ids": [turn["reply_ids"] for turn in turns],
            "logprobs": None,
        }

    train_trl(job, theirs, rollout)
    return _distance(ours / "model", theirs / "model") / _distance(job.recipe.model.name, theirs / "model")


@torch.no_grad()
def _distance(one: str | Path, other: str | Path) -> float:
    load = transformers.AutoModelForCausalLM.from_pretrained
    first, second = load(one, dtype=torch.float32), load(other, dtype=torch.float32)
    pairs = zip(first.parameters(), second.parameters(), strict=True)
    return math.sqrt(sum((a - b).square().sum().item() for a, b in pairs))
