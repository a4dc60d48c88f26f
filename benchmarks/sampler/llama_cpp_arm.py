"""llama.cpp's side: batched decoding through its C interface. It decodes greedily, which costs it least."""

import time
from collections.abc import Sequence
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
import torch
import transformers


def convert(model_name: str, file: Path) -> None:
    """Write a model like Llama as a GGUF file in float32, without a vocabulary."""
    model = transformers.AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)
    config = model.config
    writer = gguf.GGUFWriter(file, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # Its rotary embedding pairs neighbours, where that of `transformers` pairs the halves of a head.
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def run_llama_cpp(file: Path, prompts: Sequence[Sequence[int]], new_tokens: int) -> tuple[float, list[int]]:
    """Return the seconds at the faster of its two kinds of attention, and the first prompt's reply."""
    llama_cpp.llama_backend_init()
    model = llama_cpp.llama_model_load_from_file(bytes(file), llama_cpp.llama_model_default_params())
    results = []
    for flash_attention in (0, 1):
        options = llama_cpp.llama_context_default_params()
        options.n_seq_max = len(prompts)
        options.n_ctx = len(prompts) * (len(prompts[0]) + new_tokens)
        options.n_threads = options.n_threads_batch = torch.get_num_threads()
        options.flash_attn_type = flash_attention
        context = llama_cpp.llama_init_from_model(model, options)
        _generate(model, context, prompts, 2)  # a warm-up
        started = time.perf_counter()
        reply = _generate(model, context, prompts, new_tokens)
        results.append((time.perf_counter() - started, reply))
        llama_cpp.llama_free(context)
    return min(results)


def _generate(model: int, context: int, prompts: Sequence[Sequence[int]], new_tokens: int) -> list[int]:
    llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(context), True)
    vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
    batch = llama_cpp.llama_batch_init(sum(map(len, prompts)), 0, 1)
    sequences = [list(prompt) for prompt in prompts]
    known = 0
    for _ in range(new_tokens):
        length = len(sequences[0])
        places = [(number, position) for number in range(len(sequences)) for position in range(known, length)]
        batch.n_tokens = len(places)
        for row, (number, position) in enumerate(places):
            batch.token[row] = sequences[number][position]
            batch.pos[row] = position
            batch.n_seq_id[row] = 1
            batch.seq_id[row][0] = number
            batch.logits[row] = position == length - 1
        if llama_cpp.llama_decode(context, batch):
            raise RuntimeError("llama.cpp could not decode a batch")
        logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits(context), (len(sequences), vocabulary))
        for sequence, token in zip(sequences, logits.argmax(1).tolist(), strict=True):
            sequence.append(token)
        known = length
    llama_cpp.llama_batch_free(batch)
    return sequences[0][len(prompts[0]) :]
