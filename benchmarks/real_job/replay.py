"""A check that the settings match: TRL trains on Sapwood's rollouts, and must reach the same weights."""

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
    """Return the distance between the two trainers' weights, over the distance that TRL's have moved."""
    os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
    sapwood_out = scratch / "sapwood"
    trl_out = scratch / "trl"
    train_sapwood(job, sapwood_out, evaluates=False)
    steps = sampled_turns(sapwood_out)

    def rollout(prompts: list[Any], trainer: Any) -> dict[str, Any]:
        turns = steps[trainer.state.global_step]
        return {
            "prompt_ids": [turn["added_ids"] for turn in turns],
            "completion_ids": [turn["reply_ids"] for turn in turns],
            "logprobs": None,
        }

    train_trl(job, trl_out, rollout)
    difference = _distance(sapwood_out / "model", trl_out / "model")
    movement = _distance(job.recipe.model.name, trl_out / "model")
    return difference / movement


@torch.no_grad()
def _distance(first_model: str | Path, second_model: str | Path) -> float:
    load = transformers.AutoModelForCausalLM.from_pretrained
    first = load(first_model, dtype=torch.float32)
    second = load(second_model, dtype=torch.float32)
    pairs = zip(first.parameters(), second.parameters(), strict=True)
    return math.sqrt(sum((a - b).square().sum().item() for a, b in pairs))
