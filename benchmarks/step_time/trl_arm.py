"""TRL's side: `GRPOTrainer` with a `rollout_func` that samples once a turn, as TRL's tool loop does.

Episodes go through Sapwood's harness, so tasks, prompts and limits are the same to the token.
"""

import asyncio
import os
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import peft
import torch
import transformers
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from benchmarks.step_time.isolated import peak_gb
from benchmarks.step_time.trl_samplers import TurnSampler, with_generate, with_vllm
from sapwood.algorithms.groups import groups
from sapwood.config.settings import Recipe
from sapwood.config.stages import stages_of
from sapwood.core.episode import Episode
from sapwood.core.sampling import Request
from sapwood.rollout.harnesses import local_harness
from sapwood.rollout.runner import Runner
from sapwood.rollout.shaping import RewardShaper
from sapwood.rollout.table import Table
from sapwood.runtime.lifecycle import open_run

VLLM_CONTEXT = 4096  # longer than any episode of the GPU's workloads


@dataclass(frozen=True)
class TrlSettings:
    micro_batch: int
    dtype: str  # of the arithmetic; the weights are float32 on both sides
    uses_vllm: bool = False


@dataclass(frozen=True)
class TrlRun:
    step_seconds: list[float]
    sample_seconds: list[float]
    flat_tokens: list[int]
    peak_gb: float

    def __str__(self) -> str:
        return f"{fmean(self.step_seconds):.1f} s a step, {self.peak_gb:.2f} GB"


class ShortWarmUp(GRPOTrainer):
    """Computes only two micro-batches of the untimed step, which touch all the memory that more would."""

    warm_up_left = 2

    def compute_loss(self, *arguments: Any, **options: Any) -> torch.Tensor:
        if not self.state.global_step:
            self.warm_up_left -= 1
            if self.warm_up_left < 0:
                return torch.zeros((), requires_grad=True, device=self.model.device)
        return super().compute_loss(*arguments, **options)


def run_trl(recipe: Recipe, settings: TrlSettings, known: list[Episode], steps: int | None) -> TrlRun:
    """Time the recipe's first steps, or without `steps`, one update on the `known` episodes, to tune by.

    First comes an untimed update on them without advantages, which changes no weights and warms the memory.
    """
    os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
    # On a recent GPU torch would choose cuDNN, which builds a graph for each new length that `generate` has.
    torch.backends.cuda.enable_cudnn_sdp(False)
    algorithm = recipe.algorithm
    size = algorithm.tasks_per_step * algorithm.group_size if steps else len(known)
    tokenizer = transformers.AutoTokenizer.from_pretrained(recipe.model.name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    rank = recipe.model.lora_rank
    # As in Sapwood, only weights that stay frozen are held in bfloat16.
    dtype = getattr(torch, settings.dtype) if rank else torch.float32
    model = transformers.AutoModelForCausalLM.from_pretrained(recipe.model.name, dtype=dtype)
    lora = peft.LoraConfig(r=rank, target_modules="all-linear") if rank else None
    timings = TrlRun([], [], [], 0.0)

    class Clock(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            self.started = time.perf_counter()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            if recipe.model.device == "cuda":
                torch.cuda.synchronize()
            timings.step_seconds.append(time.perf_counter() - self.started)

    # TRL calls an environment in its own process, and each step here has an event loop of its own.
    in_process = recipe.rollout.model_copy(update={"isolation": "thread"})
    recipe = recipe.model_copy(update={"rollout": in_process})
    with open_run(recipe) as run, tempfile.TemporaryDirectory() as scratch:
        (loaded_env,) = run.envs

        def generate(requests: Sequence[Request]) -> list[list[int]]:
            if settings.uses_vllm:
                return with_vllm(trainer.vllm_generation.llm, requests)
            return with_generate(model, tokenizer.pad_token_id, settings.dtype, requests)

        sampler = TurnSampler(generate)
        # TRL needs a history that only grows. That also makes an episode one row, and not one for each turn.
        keeping = recipe.harness.model_copy(update={"earlier_reasoning": "keep"})
        harness = local_harness(loaded_env, keeping, tokenizer, sampler, model.config.max_position_embeddings)

        async def play(step: int) -> list[Episode]:
            """The tasks and seeds that Sapwood has at that step."""
            runner = Runner({loaded_env.label: harness}, run.pools, recipe.rollout)
            table = Table(stages_of(recipe)[0], run.datasets("train"), runner, RewardShaper(recipe, {}), step)
            await groups(table, tasks_per_step=algorithm.tasks_per_step, group_size=algorithm.group_size)
            return table.episodes

        def rollout(prompts: list[str], trainer: GRPOTrainer) -> dict[str, Any]:
            step = trainer.state.global_step
            if step == 0:  # the warm-up
                return _merged_rows(known[:size]) | {"score": [0.0] * size}
            started = time.perf_counter()
            episodes = asyncio.run(play(step)) if steps else known
            timings.sample_seconds.append(time.perf_counter() - started)
            timings.flat_tokens.append(sum(len(row.ids) for episode in episodes for row in episode.rows()))
            return _merged_rows(episodes)

        config = GRPOConfig(
            output_dir=scratch,
            use_cpu=recipe.model.device == "cpu",
            bf16=settings.dtype == "bfloat16",
            use_vllm=settings.uses_vllm,
            vllm_mode="colocate",
            vllm_max_model_length=VLLM_CONTEXT,
            vllm_importance_sampling_correction=False,  # which would cost TRL a forward pass
            gradient_checkpointing=False,
            pad_to_multiple_of=None,  # which is only for cuDNN
            per_device_train_batch_size=settings.micro_batch,
            gradient_accumulation_steps=size // settings.micro_batch,
            num_generations=algorithm.group_size,
            max_steps=1 + (steps or 1),
            learning_rate=recipe.learner.lr,
            lr_scheduler_type="constant",
            adam_beta2=recipe.learner.betas[1],
            optim="adamw_torch_fused",
            beta=0.0,
            scale_rewards="none",
            seed=recipe.seed,
            save_strategy="no",
            logging_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = ShortWarmUp(
            model,
            reward_funcs=_given_score,
            args=config,
            train_dataset=Dataset.from_dict({"prompt": ["played by rollout"] * ((1 + (steps or 1)) * size)}),
            processing_class=tokenizer,
            rollout_func=rollout,
            peft_config=lora,
            callbacks=[Clock()],
        )
        trainer.train()
    return TrlRun(timings.step_seconds[1:], timings.sample_seconds, timings.flat_tokens, peak_gb())


def _given_score(score: list[float], **_: Any) -> list[float]:
    return score


def _merged_rows(episodes: Sequence[Episode]) -> dict[str, Any]:
    """Put each episode as TRL wants it: a prompt, and one completion whose observations are masked."""
    prompts = []
    completions = []
    masks = []
    for episode in episodes:
        first, *later = episode.turns
        completion = list(first.reply_ids)
        mask = [1] * len(completion)
        for turn in later:
            completion += [*turn.added_ids, *turn.reply_ids]
            mask += [0] * len(turn.added_ids) + [1] * len(turn.reply_ids)
        prompts.append(list(first.added_ids))
        completions.append(completion)
        masks.append(mask)
    scores = [episode.reward for episode in episodes]
    return {
        "prompt_ids": prompts,
        "completion_ids": completions,
        "logprobs": None,
        "env_mask": masks,
        "score": scores,
    }
