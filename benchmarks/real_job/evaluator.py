"""The one evaluator. It uses neither trainer: plain `generate`, and direct calls of the reward functions."""

from dataclasses import dataclass
from statistics import fmean

import torch
import transformers

from benchmarks.real_job.job import Job, reward_functions

BATCH = 50
SAMPLING_SEED = 0
KEPT_REPLIES = 5


@dataclass(frozen=True)
class Scores:
    """How a model does on the held-out questions."""

    rewards: dict[str, float]  # each function's mean
    right: int
    different_replies: int
    some_replies: list[str]


def score(job: Job, weights: str) -> Scores:
    """Sample one reply to each held-out question, as in training, and score it."""
    tasks = sorted(job.held_out_tasks(), key=lambda task: len(task.data["question"]))  # for less padding
    replies = _sample(job, weights, job.prompts(tasks))
    completions = [[{"role": "assistant", "content": reply}] for reply in replies]
    answers = [task.data["answer"] for task in tasks]
    rewards = {
        name: function(completions=completions, answer=answers)
        for name, function in reward_functions().items()
    }
    return Scores(
        rewards={name: fmean(values) for name, values in rewards.items()},
        right=round(sum(rewards["correctness_reward"])),
        different_replies=len(set(replies)),
        some_replies=replies[:KEPT_REPLIES],
    )


def _sample(job: Job, weights: str, prompts: list[list[dict[str, str]]]) -> list[str]:
    recipe = job.recipe
    tokenizer = transformers.AutoTokenizer.from_pretrained(recipe.model.name, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(weights, dtype=torch.float32)
    # Each trainer saves a generation config of its own, which must have no say.
    model.generation_config = transformers.GenerationConfig(
        do_sample=True,
        temperature=recipe.rollout.temperature,
        top_k=0,
        max_new_tokens=recipe.harness.max_turn_tokens,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
        use_cache=True,
    )
    torch.manual_seed(SAMPLING_SEED)
    replies = []
    for start in range(0, len(prompts), BATCH):
        inputs = tokenizer.apply_chat_template(
            prompts[start : start + BATCH], add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        reply_ids = model.generate(**inputs)[:, inputs["input_ids"].shape[1] :]
        replies += tokenizer.batch_decode(reply_ids, skip_special_tokens=True)
    return replies
