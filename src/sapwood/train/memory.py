"""What a run will need on each device, by arithmetic on the model's shape. It loads no weights."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from sapwood.algorithms.method import methods_of
from sapwood.config.algorithm_table import model_options
from sapwood.config.models import ModelSettings
from sapwood.config.settings import TINY, Recipe
from sapwood.model import adapter_folder

if TYPE_CHECKING:
    from sapwood.model.shape import ModelShape

GB = 1e9
LIBRARIES_GB = 1.5
HUB_SECONDS = 5
FLOAT32_BYTES = 4
BFLOAT16_BYTES = 2
QUANTIZED_BYTES = 0.5 + 4 / 64  # with a scale for each 64 weights
ADAM_MOMENTS = 2
# The defaults of the learner and the sampler, whose own files cannot be imported without torch.
GPU_PASS_TOKENS = 4096
CPU_PASS_TOKENS = 768
CACHE_SHARE = 0.25
STATES_PER_PATH = 2


@dataclass(frozen=True)
class Memory:
    """An estimate of the gigabytes on a learner's device, if every context is full.

    Learning and sampling take turns.
    """

    parameters: int
    context_tokens: int
    weights: float  # with the optimiser's state
    learning: float  # gradients and activations
    sampling: float  # the KV cache, if it samples here
    peak: float

    def __str__(self) -> str:
        return (
            f"About {self.peak:.1f} GB on each learner's device, "
            f"with contexts of {self.context_tokens:,} tokens: "
            f"{self.weights:.1f} for weights and optimiser, and in turn {self.learning:.1f} to learn and "
            f"{self.sampling:.1f} to sample."
        )


class _DeviceLoad:
    """What a recipe puts on a learner's device, in bytes."""

    def __init__(self, recipe: Recipe, shape: "ModelShape") -> None:
        model = recipe.model
        self._recipe = recipe
        self._shape = shape
        self._methods = methods_of(recipe)
        self._samples_here = not (recipe.cluster.samplers or recipe.sampler.server)
        self._on_gpu = model.device == "cuda" or (model.device == "auto" and bool(shutil.which("nvidia-smi")))
        is_bfloat16 = model.dtype == "bfloat16" or (model.dtype == "auto" and self._on_gpu)
        self._width = BFLOAT16_BYTES if is_bfloat16 else FLOAT32_BYTES  # of a number in the arithmetic
        self._trained = shape.adapters or shape.parameters
        # Trained weights are kept in float32, so arithmetic in bfloat16 needs a copy of them.
        self._bfloat16_copy = BFLOAT16_BYTES * shape.parameters if is_bfloat16 and not shape.adapters else 0

        harness = recipe.harness
        longest = harness.max_turns * (harness.max_turn_tokens + harness.max_observation_tokens)
        self.context = min(harness.max_context_tokens or longest, shape.context_limit)

    @property
    def weights(self) -> float:
        learners = self._recipe.cluster.learners
        trained = FLOAT32_BYTES * self._trained
        model = trained + self._beneath_lora
        moments = ADAM_MOMENTS * trained
        needs_reference = any(method.objective.needs_reference for method in self._methods)
        reference = trained if needs_reference else 0
        critics = max(len(method.critics) for method in self._methods)

        sharded = (model + moments + reference) / learners
        # Sampling and critics work on a whole model, beside the shard.
        whole_copy = model if learners > 1 and (self._samples_here or critics) else 0
        samplers_copy = self._bfloat16_copy if self._samples_here else 0
        return sharded + whole_copy + samplers_copy + critics * (trained + moments) + self._frozen_models

    @property
    def learning(self) -> float:
        shape = self._shape
        settings = self._recipe.learner
        learners = self._recipe.cluster.learners
        default_tokens = max(GPU_PASS_TOKENS if self._on_gpu else CPU_PASS_TOKENS, self.context * 3 // 2)
        tokens = max(self.context, settings.micro_batch_tokens or default_tokens)

        # A layer keeps its products' outputs, as much again for their inputs, and its norms' in float32.
        norms = 2 * FLOAT32_BYTES * shape.width
        layers = [tokens * (2 * self._width * outputs + norms) for outputs in shape.layer_outputs]
        rebuilt_experts = self._width * shape.adapted_experts
        activations: float = sum(layers) + rebuilt_experts
        if settings.gradient_checkpointing:
            activations = tokens * FLOAT32_BYTES * shape.width * len(layers) + activations / len(layers)
        activations += max(layers)  # the gradients of one

        gradients = FLOAT32_BYTES * self._trained / learners
        if learners > 1:  # the largest tensor that is gathered whole, and its gradient
            return gradients + activations + 2 * FLOAT32_BYTES * shape.embedding
        return gradients + activations + self._bfloat16_copy

    @property
    def sampling(self) -> float:
        if not self._samples_here:
            return 0
        shape = self._shape
        settings = self._recipe.rollout
        episodes_per_step = max(method.settings.episodes_per_step for method in self._methods)
        episodes = min(settings.concurrency, episodes_per_step)
        per_token = self._width * (shape.keys_and_values + shape.width)
        states = STATES_PER_PATH * FLOAT32_BYTES * shape.recurrent_state
        cache: float = episodes * (self.context * per_token + states)
        if settings.cache_gb:
            return min(cache, settings.cache_gb * GB)
        if self._on_gpu:  # whose memory is not known here
            return cache
        return min(cache, CACHE_SHARE * psutil.virtual_memory().total)

    @property
    def _beneath_lora(self) -> float:
        model = self._recipe.model
        shape = self._shape
        quantized = shape.quantizable if model.quantization else 0
        whole = self._width * (shape.parameters - quantized) + QUANTIZED_BYTES * quantized
        return whole if model.has_lora else 0

    @property
    def _frozen_models(self) -> float:
        """The weights of the models that the methods' options name, such as a teacher."""
        names = {name for method in self._methods for name in model_options(method.settings).values()}
        shapes = filter(None, map(_shape_of, names))
        return sum(self._width * shape.parameters for shape in shapes)


def estimate(recipe: Recipe) -> Memory | None:
    """Return None for `tiny`, or if the configuration cannot be had."""
    shape = _shape_of(recipe.model.name, recipe.model)
    if shape is None:
        return None
    load = _DeviceLoad(recipe, shape)
    weights = load.weights
    peak = LIBRARIES_GB * GB + weights + max(load.learning, load.sampling)
    return Memory(
        parameters=shape.parameters,
        context_tokens=load.context,
        weights=round(weights / GB, 1),
        learning=round(load.learning / GB, 1),
        sampling=round(load.sampling / GB, 1),
        peak=round(peak / GB, 1),
    )


def _shape_of(name: str, settings: ModelSettings | None = None) -> "ModelShape | None":
    if name == TINY:
        return None
    from sapwood.model.shape import shape_of  # which loads torch

    try:
        return shape_of(_config_of(name, settings.revision if settings else None), settings)
    except Exception:  # the hub has errors of its own, and an estimate is only a courtesy
        return None


def _config_of(name: str, revision: str | None) -> Path:
    """Return the path of a model's config.json. An adapter folder has that of its base."""
    for _ in range(adapter_folder.MAX_DEPTH):
        file = Path(name, adapter_folder.CONFIG)
        if file.is_file():
            name = adapter_folder.read_adapter(name, file).base
            revision = None
    return Path(name, "config.json") if Path(name).is_dir() else _from_the_hub(name, revision)


def _from_the_hub(name: str, revision: str | None) -> Path:
    import huggingface_hub  # slow to import

    cached = huggingface_hub.try_to_load_from_cache(name, "config.json", revision=revision)
    if isinstance(cached, str):
        return Path(cached)
    return Path(
        huggingface_hub.hf_hub_download(name, "config.json", revision=revision, etag_timeout=HUB_SECONDS)
    )
