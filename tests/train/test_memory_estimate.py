"""The estimate of memory that a dry run gives."""

import json

import pytest
import torch
import transformers

from benchmarks.models.tree import policy_of
from sapwood.model.passes import TreePasses, cache_bytes
from sapwood.model.shape import shape_of
from sapwood.train import estimate_memory
from tests.support.runs import sapwood_here

QWEN = {"model_type": "qwen3", "num_hidden_layers": 36, "num_attention_heads": 32, "num_key_value_heads": 8}
QWEN |= {"head_dim": 128, "vocab_size": 151936, "max_position_embeddings": 40960}
QWEN_4B = QWEN | {"hidden_size": 2560, "intermediate_size": 9728, "tie_word_embeddings": True}
QWEN_8B = QWEN | {"hidden_size": 4096, "intermediate_size": 12288}


@pytest.mark.parametrize(
    ("name", "config", "room"),
    [("gpu-24gb", QWEN_4B, 24), ("gpu-80gb", QWEN_4B, 80), ("eight-gpus", QWEN_8B, 80)],
)
def test_a_gpu_recipe_is_estimated_to_fit(name, config, room, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config))
    memory = estimate_memory(name, overrides={"model.name": str(tmp_path)})
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**config))
    assert memory.parameters == pytest.approx(model.num_parameters(), rel=1e-3)
    assert room / 2 < memory.peak < room * 0.9


def test_experts_count_whole_in_the_weights_and_as_chosen_in_the_activations(tmp_path):
    experts = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
    qwen_30b = QWEN | experts | {"hidden_size": 2048, "num_hidden_layers": 48, "num_key_value_heads": 4}
    (tmp_path / "config.json").write_text(json.dumps(qwen_30b | {"model_type": "qwen3_moe"}))

    def estimated(**settings):
        overrides = {f"model.{key}": value for key, value in settings.items()}
        return estimate_memory(
            "gpu-80gb", overrides=overrides | {"model.name": str(tmp_path), "model.lora_rank": 16}
        )

    plain = estimated()
    assert plain.parameters == pytest.approx(30.5e9, rel=0.005) and 61 < plain.weights < 62
    assert estimated(quantization="nf4").weights > 59  # which leaves stacked experts as they are
    adapters = 48 * 128 * 16 * (2 * 2048 + 3 * 768)
    assert estimated(lora_targets="experts").weights == pytest.approx(
        plain.weights + 12e-9 * adapters, abs=0.1
    )


@pytest.mark.integration
@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5", "gemma4", "deepseek_v3"])
def test_the_shape_gives_the_size_of_the_real_cache(family, tmp_path):
    policy = policy_of(family)
    policy.network.model.config.save_pretrained(tmp_path)
    shape = shape_of(tmp_path / "config.json")
    token_bytes, state_bytes = cache_bytes(TreePasses(policy.network, 1))
    assert token_bytes == 4 * (shape.keys_and_values + shape.width)
    assert 4 * shape.recurrent_state == pytest.approx(state_bytes, rel=0.2)  # less the convolutions'


def test_a_dry_run_estimates_memory_or_says_that_it_cannot(recipe):
    assert json.loads(sapwood_here("train", recipe, "--dry-run", "--json").stdout)["memory"]["peak"] > 0
    assert estimate_memory("quickstart", overrides={"model.name": "tiny"}) is None
