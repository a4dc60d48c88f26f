"""What is saved of a family's model gives that model's outputs, in the forms in which they are published."""

import pytest
import torch
import transformers

from benchmarks.models.families import toy_model
from sapwood.config.models import ModelSettings
from sapwood.model.loader import load_processor
from sapwood.model.policy import load_policy
from sapwood.model.servers import launch
from sapwood.model.shape import shape_of
from tests.support.adapters import logits_of
from tests.support.chat import tokenizer_for

TOWER = {"hidden_size": 32, "intermediate_size": 32}
# The type of each model that has a tower for images, its family for text, and the tower.
COMPOSITES = {
    "qwen3_5": ("qwen3_5", TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 128}),
    "gemma4": (
        "gemma4",
        TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2},
    ),
    "mistral3": (
        "mistral",
        TOWER | {"model_type": "pixtral", "num_hidden_layers": 1, "num_attention_heads": 2},
    ),
}


def composite(kind):
    family, tower = COMPOSITES[kind]
    text = toy_model(family).config.to_dict() | {"pad_token_id": 0}
    config = transformers.AutoConfig.for_model(kind, text_config=text, vision_config=tower)
    return transformers.AutoModelForImageTextToText.from_config(config)


def policy_of(model, folder, **settings):
    stored = model.state_dict().keys()
    for name, buffer in model.named_buffers():
        if name in stored and name.endswith(("layer_scalar", "e_score_correction_bias")):
            buffer.uniform_(0.5, 1)  # as they are learnt
    model.save_pretrained(folder)
    tokenizer_for("qwen2_5").save_pretrained(folder)
    return load_policy(ModelSettings(name=str(folder), device="cpu", dtype="float32", **settings))


def logits_in(folder):
    return logits_of(transformers.AutoModelForCausalLM.from_pretrained(folder))


@pytest.mark.parametrize("lora_rank", [0, 2])
@pytest.mark.parametrize("family", ["gemma4", "glm4_moe"])
def test_a_started_server_gets_the_whole_model(family, lora_rank, tmp_path):
    policy = policy_of(toy_model(family), tmp_path / "start", lora_rank=lora_rank)
    served = launch._save_for_the_server(policy, tmp_path / "served")
    assert logits_in(served).equal(logits_in(tmp_path / "start"))


@pytest.mark.integration
@pytest.mark.parametrize("kind", ["qwen3_5", "gemma4"])
def test_a_model_with_a_tower_for_images_runs_on_the_tree_and_is_saved(kind, tmp_path):
    (tmp_path / "start").mkdir()
    (tmp_path / "start" / "preprocessor_config.json").write_text("{}")
    policy = policy_of(composite(kind), tmp_path / "start", lora_rank=2)
    assert policy.network.why_flat is None
    served = launch._save_for_the_server(policy, tmp_path / "served")
    has_a_tower = bool(transformers.AutoConfig.from_pretrained(served).sub_configs)
    assert (served / "preprocessor_config.json").exists() == has_a_tower
    policy.export(tmp_path / "exported")
    expected = logits_in(tmp_path / "start")
    assert logits_in(served).equal(expected) and logits_in(tmp_path / "exported").equal(expected)


@pytest.mark.parametrize(("family", "targets"), [("gemma4", None), ("glm4_moe", "all")])
def test_a_model_trained_in_four_bits_keeps_its_buffers_and_what_its_experts_learnt(
    family, targets, tmp_path
):
    settings = {"lora_rank": 2, "quantization": "nf4", "layout": "flat"}
    settings |= {"lora_targets": targets} if targets else {}
    policy = policy_of(toy_model(family), tmp_path / "start", **settings)
    for weight in policy.trained.values():
        weight.data.normal_(0, 0.05)
    expected = logits_of(policy.network.model)
    policy.export(tmp_path / "saved")
    torch.testing.assert_close(logits_in(tmp_path / "saved"), expected, atol=1e-3, rtol=0)


def test_a_model_that_loads_only_with_its_tower_has_an_estimate_of_memory(tmp_path):
    model = composite("mistral3")
    model.config.save_pretrained(tmp_path)
    assert shape_of(tmp_path / "config.json").parameters == model.num_parameters()


def test_mistrals_tokenizer_keeps_its_chat_template_beside_mistral_common(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "transformers.integrations.mistral.tokenizer.is_mistral_common_available", lambda: True
    )
    toy_model("mistral").config.save_pretrained(tmp_path)
    tokenizer_for("qwen2_5").save_pretrained(tmp_path)
    (tmp_path / "tekken.json").write_text("{}")
    assert load_processor(ModelSettings(name=str(tmp_path))).chat_template
