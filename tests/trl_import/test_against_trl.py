"""On the same completions, the two trainers have the same prompts, gradients, weights and metrics."""

import dataclasses
import itertools
import subprocess
import sys

import datasets
import peft
import pytest
import torch
import transformers

import sapwood.trl
from sapwood.learn.optimiser import Optimiser
from sapwood.trl import fields
from tests.support.runs import episodes_of

pytestmark = pytest.mark.integration

LOSS_TYPES = ["dapo", "grpo", "bnpo", "dr_grpo", "luspo", "cispo", "sapo", "vespo"]
CHATS = [
    {"prompt": [{"role": "user", "content": f"Say {word}."}], "bonus": index % 3}
    for index, word in enumerate("one two three four five".split())
]
TEXTS = [{**row, "prompt": f"<|im_start|>user\n{row['prompt'][0]['content']} Yes"} for row in CHATS]
COMMON = {
    "per_device_train_batch_size": 4,
    "gradient_accumulation_steps": 2,
    "num_generations": 4,
    "max_completion_length": 6,
    "temperature": 0.9,
    "reward_weights": [1.0, 0.3],
    # The second update on a batch has ratios that are far from 1, and a smooth Adam keeps the weights alike.
    "num_iterations": 2,
    "max_steps": 2,
    "learning_rate": 3e-2,
    "adam_epsilon": 1e-2,
    "max_grad_norm": 0,
    "logging_steps": 2,
    "bf16": False,
    "use_cpu": True,
    "save_strategy": "no",
    "disable_tqdm": True,
}


def letters(completions, completion_ids, **kwargs):
    texts = [text if isinstance(text, str) else text[0]["content"] for text in completions]
    return [sum(text.encode()) % 7 + len(ids) / 4 for text, ids in zip(texts, completion_ids, strict=True)]


def sometimes(prompts, completion_ids, bonus, **kwargs):
    return [
        ids[0] % 5 * factor if factor else None for ids, factor in zip(completion_ids, bonus, strict=True)
    ]


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def train_both(model, folder, monkeypatch, rows=CHATS, lora=False, **settings):
    import trl

    def trainer_of(library, kind):
        return kind(
            model=model,
            reward_funcs=[letters, sometimes],
            args=library.GRPOConfig(str(folder / library.__name__), **COMMON | settings),
            train_dataset=datasets.Dataset.from_list(rows),
            peft_config=peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"]) if lora else None,
        )

    gradients = {"ours": [], "theirs": []}

    def step(optimiser, lr, step=Optimiser.step):
        gradients["ours"].append(flat(weight.grad for weight in optimiser.weights.values()))
        return step(optimiser, lr)

    monkeypatch.setattr(Optimiser, "step", step)
    ours = trainer_of(sapwood.trl, sapwood.trl.GRPOTrainer)
    ours.train()
    batches = iter(episodes_of(folder / "sapwood.trl" / "sapwood").values())

    class Replaying(trl.GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *arguments, **keywords):
            turns = [episode.turns[0] for episode in next(batches)]
            assert prompt_ids == [list(turn.added_ids) for turn in turns]
            return [list(turn.reply_ids) for turn in turns], None, None

    class Recording(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
            gradients["theirs"].append(
                flat(weight.grad for weight in model.parameters() if weight.requires_grad)
            )

    theirs = trainer_of(trl, Replaying)
    theirs.add_callback(Recording())
    theirs.train()

    assert len(gradients["ours"]) == len(gradients["theirs"]) == ours.state.global_step
    for our_gradient, their_gradient in zip(*gradients.values(), strict=True):
        assert (our_gradient - their_gradient).norm() < 1e-4 * their_gradient.norm()
    torch.testing.assert_close(
        flat(ours.model.parameters()), flat(theirs.model.parameters()), atol=1e-5, rtol=0
    )
    return ours.state.log_history, theirs.state.log_history


@pytest.mark.parametrize(("loss", "scale"), list(itertools.product(LOSS_TYPES, ["group", "batch", "none"])))
def test_each_loss_and_scaling(loss, scale, talker, tmp_path, monkeypatch):
    train_both(talker, tmp_path, monkeypatch, loss_type=loss, scale_rewards=scale)


@pytest.mark.parametrize(
    "settings",
    [
        {"beta": 0.5},
        {"beta": 0.5, "use_bias_correction_kl": False, "lora": True},
        {"importance_sampling_level": "sequence", "loss_type": "grpo", "learning_rate": 2e-3},
        {"importance_sampling_level": "sequence", "loss_type": "luspo", "learning_rate": 2e-3},
        {"multi_objective_aggregation": "normalize_then_sum"},
        {"mask_truncated_completions": True},
        {"mask_truncated_completions": True, "loss_type": "grpo", "beta": 0.1},
        {"delta": 1.1, "epsilon_high": 0.05},
        {"loss_type": "cispo", "epsilon_high": 1.1},
        {"off_policy_mask_threshold": 0.05},
        {"rows": TEXTS, "shuffle_dataset": False},
        {"max_steps": -1, "num_train_epochs": 1.7, "num_iterations": 1, "weight_decay": 0.5, "seed": 7},
        {"max_steps": 5, "warmup_steps": 0.3, "lr_scheduler_type": "cosine_with_min_lr"}
        | {"lr_scheduler_kwargs": {"min_lr_rate": 0.2}},
    ],
    ids=lambda settings: "-".join(settings),
)
def test_other_fields(settings, talker, tmp_path, monkeypatch):
    train_both(talker, tmp_path, monkeypatch, **settings)


def test_the_metrics_have_trls_names_and_values(talker, tmp_path, monkeypatch):
    ours, theirs = train_both(talker, tmp_path, monkeypatch, beta=0.1)
    assert 0 < theirs[0]["completions/clipped_ratio"] < 1 and theirs[0]["clip_ratio/region_mean"] > 0
    assert theirs[0].keys() - ours[0].keys() == {"clip_ratio/low_min", "clip_ratio/high_max"}
    # TRL's means of tokens are means over its micro-batches, and its norm is that of the last update.
    approximate = ("entropy", "kl", "clip_ratio/")
    for name in ours[0].keys() - {"step_time", "grad_norm"}:
        tolerance = 0.25 if name.startswith(approximate) else 1e-4
        assert ours[0][name] == pytest.approx(theirs[0][name], rel=tolerance), name
    assert ours[-1].keys() <= theirs[-1].keys()


def test_every_field_of_trls_is_here_with_its_default_and_has_one_fate(tmp_path):
    import trl

    theirs = trl.GRPOConfig(str(tmp_path), use_cpu=True)
    ours = sapwood.trl.GRPOConfig(str(tmp_path), use_cpu=True)
    names = {field.name for field in dataclasses.fields(theirs)}
    differing = {name for name in names if getattr(ours, name) != getattr(theirs, name)}
    assert differing <= fields.NO_EFFECT
    fates = [*fields.HONOURED, *fields.NO_EFFECT, *fields.REFUSED]
    assert sorted(fates) == sorted(field.name for field in dataclasses.fields(ours))
    assert sapwood.trl.TrlParser is trl.TrlParser


def test_trl_itself_is_not_needed(talker, tmp_path):
    program = f"""
import sys
sys.modules["trl"] = sys.modules["datasets"] = None
from sapwood.trl import GRPOConfig, GRPOTrainer
args = GRPOConfig({str(tmp_path)!r}, max_steps=1, max_completion_length=2)
reward = lambda completions, **_: list(map(len, completions))
GRPOTrainer({talker!r}, reward, args, [{{"prompt": "Hi"}}]).train()
"""
    subprocess.run([sys.executable, "-c", program], check=True)
