"""Model folders with random weights and a small local tokenizer, for timings that need no download."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import transformers

from sapwood.model.tiny import fit_tokenizer

CONTEXT = 131_072
_QWEN3 = {"vocab_size": 151_936, "num_key_value_heads": 8, "head_dim": 128}


def _shape(layers: int, width: int, inner_width: int, heads: int) -> dict[str, int]:
    return {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": inner_width,
        "num_attention_heads": heads,
    }


SHAPES = {
    "toy": _shape(1, 32, 64, 2) | {"vocab_size": 2048, "num_key_value_heads": 1, "head_dim": 16},
    "Qwen3-0.6B": _shape(28, 1024, 3072, 16) | _QWEN3,
    "Qwen3-4B": _shape(36, 2560, 9728, 32) | _QWEN3,
}


def save_random_model(
    folder: Path, shape: str, texts: Iterable[str], template: str | None = None, seed: int = 0
) -> str:
    """Save a model whose tokenizer is fitted to `texts`, and return its name for a recipe."""
    tokenizer = fit_tokenizer(texts)
    tokenizer.model_max_length = CONTEXT
    tokenizer.chat_template = template or tokenizer.chat_template
    config: Any = transformers.Qwen3Config(
        **SHAPES[shape],
        max_position_embeddings=CONTEXT,
        tie_word_embeddings=True,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
    )
    torch.manual_seed(seed)
    # Billions of random numbers take a CPU a minute.
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
