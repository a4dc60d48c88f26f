"""Each family's real architecture at toy size, with all the features that its published models use."""

from typing import Any

import torch
import transformers

VOCABULARY = 2048
WINDOW = 24

_DENSE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "initializer_range": 0.1,  # so that attention is sharp, and a leak between branches shows
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": 0,
}
_WINDOWS = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"] * 2}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
_GROUPED_EXPERTS = _EXPERTS | {
    "n_routed_experts": 8,
    "n_group": 2,
    "topk_group": 1,
    "first_k_dense_replace": 1,
}
_DELTA_NET = {
    "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
_LATENT_ATTENTION = {
    "num_key_value_heads": 4,
    "q_lora_rank": 48,
    "kv_lora_rank": 32,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 32,
    "v_head_dim": 32,
    "head_dim": 16,
}
_GEMMA4 = {
    "num_kv_shared_layers": 2,
    "global_head_dim": 64,
    "vocab_size_per_layer_input": VOCABULARY,
    "hidden_size_per_layer_input": 16,
    "final_logit_softcapping": 30.0,
}

# The type of configuration, its changes, and what the tree must get right in it.
FAMILIES: dict[str, tuple[str, dict[str, Any], str]] = {
    "llama": ("llama", {}, "Grouped keys"),
    "qwen3": ("qwen3", {}, "Normalised queries and keys"),
    "qwen3_moe": ("qwen3_moe", _EXPERTS | {"num_experts": 8}, "Experts"),
    "qwen3_5": ("qwen3_5_text", _DELTA_NET, "Linear attention, with convolutions"),
    "gpt_oss": (
        "gpt_oss",
        _WINDOWS | {"num_local_experts": 8, "num_experts_per_tok": 2},
        "Sinks, windows, experts",
    ),
    "gemma4": ("gemma4_text", _WINDOWS | _GEMMA4, "Layers that share keys, windows"),
    "mistral": ("mistral", {"sliding_window": WINDOW}, "A window"),
    "glm4_moe": ("glm4_moe", _GROUPED_EXPERTS, "Partly rotated heads, experts"),
    "deepseek_v3": ("deepseek_v3", _GROUPED_EXPERTS | _LATENT_ATTENTION, "Latent attention, experts"),
    "olmo3": ("olmo3", _WINDOWS, "Windows"),
}


def toy_model(family: str) -> Any:
    kind, changes, _ = FAMILIES[family]
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(kind, **_DENSE | changes)
    )
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.dim() == 1:  # norms start at one and biases at zero, which would hide their misuse
                weight += 0.1 * torch.randn_like(weight)
            if name.endswith("A_log"):  # or a recurrent state would fade within a token or two
                weight -= 6
    return model.eval()
