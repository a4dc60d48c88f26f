"""Adapter folders, as `peft` itself writes them."""

import peft
import torch
import transformers

IDS = torch.tensor([[5, 9, 40, 7, 21, 3]])


def logits_of(model):
    with torch.no_grad():
        return model.eval()(IDS).logits


def make_adapter(base, folder, kind=peft.LoraConfig, added_tokens=0, **options):
    """Save an adapter with random weights, and return the logits of the base with it."""
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    if added_tokens:
        model.resize_token_embeddings(model.config.vocab_size + added_tokens, mean_resizing=False)
    adapted = peft.get_peft_model(model, kind(task_type="CAUSAL_LM", **options))
    generator = torch.Generator().manual_seed(0)
    for weight in adapted.parameters():
        if weight.requires_grad:
            weight.data = weight.data + 0.1 * torch.randn(weight.shape, generator=generator)
    adapted.save_pretrained(folder)
    return logits_of(adapted)
