"""Sampling for a model that cannot run on the tree, through its own `generate` and its own cache."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from sapwood.core.image import Image
from sapwood.model.jobs import SamplingJob
from sapwood.model.network import Network
from sapwood.model.probe import is_close
from sapwood.model.token_sampling import draw

MAX_ROWS = 64
DEFAULT_LAYERS = 32  # for a model whose configuration does not say
_PADDING = 0


class FlatDecoder:
    """Samples the waiting jobs as one batch. Nothing is shared, or kept between turns."""

    evicted_tokens = 0

    def __init__(self, network: Network, capacity: int, policy_version: int, *, can_pad: bool) -> None:
        self.computed_tokens = 0
        self._network = network
        self._capacity = capacity
        self._version = policy_version
        self._can_pad = can_pad
        self._waiting: list[SamplingJob] = []

    @property
    def busy(self) -> bool:
        return bool(self._waiting)

    @property
    def jobs(self) -> list[SamplingJob]:
        return self._waiting

    def add(self, job: SamplingJob) -> None:
        self._waiting.append(job)

    def advance(self) -> bool:
        """Sample one batch of jobs to its end. So, unlike on the tree, some job always finishes."""
        jobs = self._take_batch()

        # Our own `draw` chooses the tokens, so that a seed gives the same reply here as on the tree.
        # `generate` is left with logits in which only that choice can win.
        def choose(_: Tensor, logits: Tensor) -> Tensor:
            rows = [row for row, job in enumerate(jobs) if not job.done]
            draw(logits, rows, [jobs[row] for row in rows], self._version)
            self.computed_tokens += len(jobs)
            chosen = self._network.tensor([job.ids[-1:] or [_PADDING] for job in jobs])
            return torch.zeros_like(logits).scatter_(1, chosen, 1.0)

        # `generate` goes on feeding the rows that are done, until this stops them all together.
        def all_done(*_: Any, **__: Any) -> Tensor:
            return self._network.tensor([all(job.done for job in jobs)] * len(jobs))

        contexts = [job.request.context for job in jobs]
        self.computed_tokens += len(jobs) * (max(map(len, contexts)) - 1)  # `choose` counts the last token
        max_tokens = max(job.request.max_tokens for job in jobs)
        images = (image for job in jobs for image in job.request.images)
        _generate(
            self._network,
            contexts,
            max_tokens,
            images,
            logits_processor=[choose],
            stopping_criteria=[all_done],
        )
        return True

    def _take_batch(self) -> list[SamplingJob]:
        batch = [self._waiting.pop(0)]
        for job in list(self._waiting):
            if self._fit_one_batch([*batch, job]):
                batch.append(job)
                self._waiting.remove(job)
        return batch

    def _fit_one_batch(self, jobs: Sequence[SamplingJob]) -> bool:
        requests = [job.request for job in jobs]
        lengths = {len(request.context) for request in requests}
        padded_length = max(lengths) + max(request.max_tokens for request in requests)
        longest = max(len(request.context) + request.max_tokens for request in requests)
        # Padding must not carry a row past the positions that the model has.
        can_align = len(lengths) == 1 or (self._can_pad and padded_length == longest)
        return can_align and len(requests) <= min(MAX_ROWS, self._capacity // padded_length)


@torch.inference_mode()
def ignores_left_padding(network: Network) -> bool:
    """Find out by experiment. Some recurrent models read their padding, and get rows of equal length only."""

    def second_logits_of_first(contexts: Sequence[Sequence[int]]) -> Tensor:
        steps = []

        def record(_: Tensor, logits: Tensor) -> Tensor:
            steps.append(logits[0])
            return torch.zeros_like(logits)

        _generate(network, contexts, 2, logits_processor=[record])
        return steps[-1]

    short = [5, 9]
    long = [6, 11, 7, 12, 8]
    return is_close(second_logits_of_first([short, long]), second_logits_of_first([short]), network.hardware)


def bytes_per_flat_token(network: Network) -> int:
    """Estimate from above what a token takes in the cache: a key and a value at full width in every layer."""
    layers = getattr(network.model.config.get_text_config(), "num_hidden_layers", DEFAULT_LAYERS)
    width = network.model.get_input_embeddings().embedding_dim
    return 2 * layers * width * network.hardware.dtype.itemsize


def _generate(
    network: Network,
    contexts: Sequence[Sequence[int]],
    max_tokens: int,
    images: Iterable[Image] = (),
    **hooks: Any,
) -> None:
    """Call the model's `generate` on contexts that are padded on the left. The hooks see its output."""
    length = max(map(len, contexts))
    ids = network.tensor([[_PADDING] * (length - len(context)) + list(context) for context in contexts])
    mask = network.tensor([[0] * (length - len(context)) + [1] * len(context) for context in contexts])
    model = network.model
    # A model's own defaults, such as a repetition penalty, would change the distribution.
    own_config = model.generation_config
    model.generation_config = GenerationConfig(max_new_tokens=max_tokens)
    try:
        with network.hardware.autocast():
            model.generate(**network.inputs(ids, images), attention_mask=mask, **hooks)
    finally:
        model.generation_config = own_config
