"""Real architectures at toy size, and the plain way to compute what Sapwood computes."""

import random

import numpy as np
import torch
import transformers

from sapwood.config.models import ModelSettings
from sapwood.core.background import BackgroundLoop
from sapwood.core.episode import Row
from sapwood.core.tree import TokenTree
from sapwood.learn.batches import WeightedRow
from sapwood.model.chain import Chain
from sapwood.model.policy import Policy

VOCABULARY = 300
WINDOW = 6
_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.2,  # sharp attention, so that a wrong mask shows
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": 0,
}
_MIXED = {"head_dim": 8, "sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
DELTA_NET = {
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
}
ARCHITECTURES = {
    "llama": ("llama", _COMMON),
    # Wide enough for the CPU's own linear layers, and with biases and tied embeddings.
    "wide_qwen2": (
        "qwen2",
        _COMMON
        | {
            "hidden_size": 256,
            "intermediate_size": 320,
            "initializer_range": 0.05,
            "tie_word_embeddings": True,
        },
    ),
    "qwen2": ("qwen2", _COMMON),
    "qwen3": ("qwen3", _COMMON | {"head_dim": 16}),
    "gpt2": (
        "gpt2",
        {k: v for k, v in _COMMON.items() if k not in ("intermediate_size", "num_key_value_heads")},
    ),
    "mistral": ("mistral", _COMMON | {"sliding_window": WINDOW}),
    "gemma3": ("gemma3_text", _COMMON | _MIXED | {"final_logit_softcapping": 3.0}),
    "granite": ("granite", _COMMON | {"logits_scaling": 2.0}),
    "gemma2": ("gemma2", _COMMON | _MIXED | {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 4}),
    "gpt_oss": ("gpt_oss", _COMMON | _MIXED | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "lfm2": ("lfm2", _COMMON | {"layer_types": ["conv", "full_attention"]}),
    "qwen3_5": ("qwen3_5_text", _COMMON | DELTA_NET),
    "olmo_hybrid": ("olmo_hybrid", _COMMON | {"layer_types": DELTA_NET["layer_types"]}),
}
FLAT = {"olmo_hybrid": "linear_attention layers"}


def plain_model(architecture, **changes):
    kind, options = ARCHITECTURES[architecture]
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(kind, **options | changes)
    )
    if architecture == "gemma2":
        model.set_attn_implementation("eager")  # the default leaves its soft cap out
    with torch.no_grad():  # norms start at one and biases at zero, which would hide their misuse
        for weight in model.parameters():
            if weight.dim() == 1:
                weight += 0.1 * torch.randn_like(weight)
        for module in model.modules():
            if hasattr(module, "A_log"):  # or its state would fade within a token or two
                module.A_log -= 6
    return model.eval()


def policy_of(architecture="llama", *, tuned=True, **settings):
    model_settings = ModelSettings(**{"name": architecture, "device": "cpu"} | settings)
    return Policy(plain_model(architecture), None, model_settings, tuned=tuned)


def plain_logprobs(model, row, temperature=1.0):
    logprobs = (model(torch.tensor([row.ids])).logits[0] / temperature).log_softmax(-1)
    return torch.stack([logprobs[position - 1, row.ids[position]] for position in row.sampled])


def random_rows(seed, count=9, length=14):
    """Rows that branch off each other anywhere, with twins, and advantages of both signs."""
    rng, sequences = random.Random(seed), []
    for _ in range(count):
        stem = rng.choice(sequences) if sequences and rng.random() < 0.85 else []
        if stem and rng.random() < 0.15:
            sequences.append(stem)
        else:
            grown = [rng.randrange(VOCABULARY) for _ in range(rng.randint(2, length))]
            sequences.append(stem[: rng.randint(0, len(stem))] + grown)
    rows = []
    for ids in sequences:
        sampled = sorted(rng.sample(range(1, len(ids)), rng.randint(1, len(ids) - 1)))
        advantages, row = [rng.uniform(-1, 1)] * len(sampled), Row(ids, sampled, [0.0] * len(sampled))
        rows.append(WeightedRow(row, advantages, rng.uniform(0.1, 1), len(rows) // 2, len(rows) // 4))
    return rows


def chains_of(sequences):
    tree = TokenTree()
    chains = []
    for ids in sequences:
        before = len(tree)
        path = tree.insert(ids)
        if len(tree) > before:
            chains.append(Chain(np.array(path, np.int32), len(tree) - before))
    return chains


def gradient_of(model):
    return torch.cat([weight.grad.flatten().cpu() for weight in model.parameters() if weight.requires_grad])


def relative_error(ours, expected):
    return ((ours - expected).norm() / expected.norm()).item()


def serve(sampler, coroutine):
    loop = BackgroundLoop()
    try:
        return sampler.sample_until_done(loop.submit(coroutine))
    finally:
        loop.close()
