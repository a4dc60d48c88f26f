"""What LoRA adapts, on mixtures of experts above all."""

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from sapwood.config.models import ModelSettings
from sapwood.model.lora import targets_to_resume
from sapwood.model.policy import Policy
from sapwood.runs.folder import RunFolder
from sapwood.train import train
from tests.support.chat import tokenizer_for
from tests.support.models import ARCHITECTURES, plain_model, policy_of

_ROUTING = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
MIXTURES = {
    "qwen3_moe": _ROUTING | {"num_experts": 4, "head_dim": 8},
    "qwen2_moe": _ROUTING | {"num_experts": 4, "shared_expert_intermediate_size": 16},
    "mixtral": {"num_local_experts": 4},
    "phimoe": {"num_local_experts": 4},  # whose router is a plain linear layer
}


def mixture(kind, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **ARCHITECTURES["llama"][1] | MIXTURES[kind] | changes)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def changed_by_lora(model, targets, folder):
    """The weights that differ in the saved model, once every adapter has moved."""
    before = {name: weight.clone() for name, weight in model.named_parameters()}
    settings = ModelSettings(name="m", device="cpu", lora_rank=2, lora_targets=targets)
    policy = Policy(model, tokenizer_for("qwen2_5"), settings)
    assert targets_to_resume(policy.trained, targets) == targets
    for weight in policy.trained.values():
        weight.data += 0.1
    policy.export(folder)
    saved = transformers.AutoModelForCausalLM.from_pretrained(folder)
    changed = [name for name, weight in saved.named_parameters() if not weight.equal(before[name])]
    return {name.split(".", 3)[3].removesuffix(".weight") for name in changed}


@pytest.mark.parametrize("targets", ["dense", "experts"])
@pytest.mark.parametrize("kind", MIXTURES)
def test_the_router_never_moves_and_the_experts_only_on_request(kind, targets, tmp_path):
    expected = {f"self_attn.{name}_proj" for name in "qkvo"}
    if kind == "qwen2_moe":
        expected |= {f"mlp.shared_expert.{name}_proj" for name in ("gate", "up", "down")}
    if targets == "experts":
        expected |= {"mlp.experts.gate_up_proj", "mlp.experts.down_proj"}
    assert changed_by_lora(mixture(kind), targets, tmp_path) == expected


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "gemma3", "lfm2"])
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_a_dense_model_has_the_very_adapters_of_all_linear(architecture):
    model = plain_model(architecture)
    torch.manual_seed(0)
    peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear"))
    expected = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    trained = policy_of(architecture, lora_rank=2).trained
    assert list(trained) == list(expected)
    assert all(trained[name].equal(weight) for name, weight in expected.items())


def test_a_vision_tower_that_is_never_used_gets_no_adapters():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=ARCHITECTURES["gemma3"][1],
        vision_config=sizes | {"image_size": 8, "patch_size": 4},
        mm_tokens_per_image=4,
    )
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    trained = Policy(model, None, ModelSettings(name="m", device="cpu", lora_rank=2)).trained
    assert trained and all("language_model" in name for name in trained)


def test_a_checkpoint_with_adapters_on_the_router_goes_on_with_them(recipe, tmp_path):
    tokenizer = tokenizer_for("qwen2_5")
    mixture("qwen3_moe", vocab_size=len(tokenizer)).save_pretrained(tmp_path / "moe")
    tokenizer.save_pretrained(tmp_path / "moe")
    settings = {"model.name": str(tmp_path / "moe"), "model.lora_rank": 2, "eval.tasks": 0, "steps": 2}
    settings |= {"learner.schedule": "constant", "checkpoint.every": 1}
    everything = {"model.lora_targets": "all"}
    train(recipe, overrides=settings | everything, out=tmp_path / "whole")
    train(recipe, overrides=settings | everything | {"steps": 1}, out=tmp_path / "run")
    stored = RunFolder(tmp_path / "run").recipe
    lines = stored.read_text().splitlines(keepends=True)
    stored.write_text("".join(line for line in lines if "lora_targets" not in line))  # as in the first format
    train(recipe, overrides=settings, out=tmp_path / "run", resume=True)
    ours, expected = (load_file(tmp_path / run / "model" / "model.safetensors") for run in ("run", "whole"))
    assert all(torch.allclose(ours[name], weight, atol=1e-6) for name, weight in expected.items())
