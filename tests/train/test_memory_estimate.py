"""The estimate of memory that a dry run gives."""

import json

import pytest
import torch
import transformers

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


def test_a_dry_run_estimates_memory_or_says_that_it_cannot(recipe):
    assert json.loads(sapwood_here("train", recipe, "--dry-run", "--json").stdout)["memory"]["peak"] > 0
    assert estimate_memory("quickstart", overrides={"model.name": "tiny"}) is None
