"""How alike two texts are, by a sentence-embedding model."""

import threading
from collections.abc import Sequence

import torch
import transformers

from sapwood.core.errors import InputError
from sapwood.core.quiet import quiet_transformers
from sapwood.model.hub import explain_failure

BATCH = 64
MAX_TOKENS = 256


class Embedder:
    """Embeds a text as the mean over its tokens, which the all-* models of sentence-transformers expect."""

    def __init__(self, name: str) -> None:
        self._lock = threading.Lock()  # a tokenizer serves one thread at a time
        try:
            with quiet_transformers():
                self._tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
                self._model = transformers.AutoModel.from_pretrained(name, trust_remote_code=False).eval()
            self.similarities(["one"], ["the other"])  # a model that cannot embed should fail now
        except Exception as error:  # each of the hub, the tokenizers and safetensors has errors of its own
            cause = explain_failure(error, name, "Give a Hugging Face id, or a folder.")
            raise InputError(f"algorithm.embedder: cannot load {name}: {cause}", "model") from error

    @torch.inference_mode()
    def similarities(self, firsts: Sequence[str], seconds: Sequence[str]) -> list[float]:
        """Return the cosine similarity of each pair."""
        # By length, so that a batch needs little padding.
        texts = sorted({*firsts, *seconds}, key=lambda text: (len(text), text))
        with self._lock:
            batches = [self._embed(texts[start : start + BATCH]) for start in range(0, len(texts), BATCH)]
        vectors = dict(zip(texts, (vector for batch in batches for vector in batch), strict=True))
        return [float(vectors[a] @ vectors[b]) for a, b in zip(firsts, seconds, strict=True)]

    def _embed(self, texts: list[str]) -> torch.Tensor:
        inputs = self._tokenizer(
            texts, padding=True, truncation=True, max_length=MAX_TOKENS, return_tensors="pt"
        )
        hidden = self._model(**inputs).last_hidden_state  # [texts, tokens, width]
        hidden = hidden * inputs["attention_mask"][..., None]
        # Once it is normalised, the sum is as good as the mean.
        return torch.nn.functional.normalize(hidden.sum(1), dim=1)
