"""python -m benchmarks.number_types [MODEL]: how far int16 and bfloat16 are from float32, on a CPU."""

import argparse
import json
import random

import torch
from torch import Tensor

from benchmarks.step_time.workloads import WORKLOADS
from sapwood.algorithms.method import methods_of
from sapwood.config.settings import Recipe
from sapwood.learn.batches import WeightedRow
from sapwood.learn.learner import Learner
from sapwood.model.policy import load_policy
from sapwood.runtime.lifecycle import open_run
from sapwood.runtime.placement import placed_agent
from sapwood.train.state import TrainState
from sapwood.train.trainable import trainable_groups

ONE_SMALL_GROUP = {"algorithm.tasks_per_step": 1, "algorithm.group_size": 4, "harness.max_turn_tokens": 64}


def sampled_rows(recipe: Recipe) -> list[WeightedRow]:
    with open_run(recipe) as run, placed_agent(run) as agent:
        state = TrainState(agent, methods_of(recipe), run.datasets("train"))
        groups = trainable_groups(state.collect_rollouts(1).groups, state.method.settings, random.Random(0))
        return state.learner.weighted_rows(state.method.advantages(groups, {}, {}))


def logprobs_and_gradient(recipe: Recipe, dtype: str, rows: list[WeightedRow]) -> tuple[Tensor, Tensor]:
    policy = load_policy(recipe.model.model_copy(update={"dtype": dtype}))
    with torch.no_grad():
        logprobs, _ = policy.network.logprobs([entry.row for entry in rows], 1.0)
    Learner(policy, recipe.learner).backward(rows)
    gradients = [weight.grad.flatten() for weight in policy.trained.values() if weight.grad is not None]
    return logprobs, torch.cat(gradients)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", help="a Hugging Face id or a folder; default: quickstart's")
    recipe = WORKLOADS["unshared"].recipe(parser.parse_args().model, more=ONE_SMALL_GROUP)
    rows = sampled_rows(recipe)
    exact_logprobs, exact_gradient = logprobs_and_gradient(recipe, "float32", rows)
    for dtype in ("int16", "bfloat16"):
        logprobs, gradient = logprobs_and_gradient(recipe, dtype, rows)
        gaps = (logprobs - exact_logprobs).abs()
        result = {
            "dtype": dtype,
            "tokens": len(gaps),
            "mean_logprob_gap": gaps.mean().item(),
            "largest_logprob_gap": gaps.max().item(),
            "gradient_error": (
                (gradient - exact_gradient).double().norm() / exact_gradient.double().norm()
            ).item(),
        }
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
