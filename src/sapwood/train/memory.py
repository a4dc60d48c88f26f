"""What a run will need on each device, by arithmetic on the model's configuration. It loads no weights."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import psutil
from pydantic import AliasChoices, BaseModel, Field, PositiveInt

from sapwood.config.settings import TINY, Recipe
from sapwood.config.stages import stages_of
from sapwood.model import adapter_folder

GB = 1e9
LIBRARIES_GB = 1.5
HUB_SECONDS = 5


@dataclass(frozen=True)
class Memory:
    """Gigabytes on a learner's device, if every context is full. Learning and sampling take turns."""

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


class _Shape(BaseModel):
    """Of a model like Llama."""

    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    vocab_size: PositiveInt
    max_position_embeddings: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    tie_word_embeddings: bool = False
    experts: None = Field(
        None, validation_alias=AliasChoices("num_experts", "num_local_experts", "n_routed_experts")
    )

    @property
    def queries(self) -> int:
        return self.num_attention_heads * self.head_dim if self.head_dim else self.hidden_size

    @property
    def keys(self) -> int:
        return (
            self.queries // self.num_attention_heads * (self.num_key_value_heads or self.num_attention_heads)
        )

    @property
    def linears(self) -> list[tuple[int, int]]:
        attention, mlp = [self.queries] * 2 + [self.keys] * 2, [self.intermediate_size] * 3
        return [(self.hidden_size, width) for width in attention + mlp] * self.num_hidden_layers

    @property
    def parameters(self) -> int:
        vocabulary = self.vocab_size * self.hidden_size * (1 if self.tie_word_embeddings else 2)
        return vocabulary + sum(a * b for a, b in self.linears)


class _Load:
    """What a recipe puts on a learner's device, in bytes."""

    def __init__(self, recipe: Recipe, shape: _Shape) -> None:
        self._recipe, self._shape = recipe, shape
        model, harness = recipe.model, recipe.harness
        self._algorithms = [stage.recipe.algorithm for stage in stages_of(recipe) if stage.steps]
        self._samples_here = not (recipe.cluster.samplers or recipe.sampler.server)
        self._on_gpu = model.device == "cuda" or (model.device == "auto" and bool(shutil.which("nvidia-smi")))
        self._width = 2 if model.dtype == "bfloat16" or (model.dtype == "auto" and self._on_gpu) else 4
        self._trained = sum(model.lora_rank * (a + b) for a, b in shape.linears) or shape.parameters
        # A copy in bfloat16.
        self._lowered = 2 * shape.parameters * (self._width == 2 and not model.lora_rank)
        longest = harness.max_turns * (harness.max_turn_tokens + harness.max_observation_tokens)
        self.context = min(harness.max_context_tokens or longest, shape.max_position_embeddings)

    @property
    def weights(self) -> float:
        trained, learners = self._trained, self._recipe.cluster.learners
        whole = 4 * trained + self._width * self._shape.parameters * bool(self._recipe.model.lora_rank)
        reference = 4 * trained * any(one.kl or one.loss == "dpo" for one in self._algorithms)
        critics = max({"gae": 1, "sao": 1, "spa": 2}.get(one.credit, 0) for one in self._algorithms)
        unsharded = whole * (learners > 1 and bool(self._samples_here or critics))
        return (whole + 8 * trained + reference) / learners + unsharded + 12 * trained * critics

    @property
    def learning(self) -> float:
        shape, settings, learners = self._shape, self._recipe.learner, self._recipe.cluster.learners
        usual = max(4096 if self._on_gpu else 768, self.context * 3 // 2)
        tokens = max(self.context, settings.micro_batch_tokens or usual)
        layer = self._width * (
            3 * (shape.hidden_size + shape.queries + shape.keys) + 4 * shape.intermediate_size
        )
        layer += 8 * shape.hidden_size  # norms, in float32
        kept = 4 * shape.hidden_size if settings.gradient_checkpointing else layer
        activations = tokens * (kept * shape.num_hidden_layers + 2 * layer)
        gathered = 8 * shape.vocab_size * shape.hidden_size if learners > 1 else self._lowered
        return 4 * self._trained / learners + activations + gathered

    @property
    def sampling(self) -> float:
        if not self._samples_here:
            return 0
        shape, settings = self._shape, self._recipe.rollout
        episodes = min(settings.concurrency, max(one.episodes_per_step for one in self._algorithms))
        token = self._width * (2 * shape.keys * shape.num_hidden_layers + shape.hidden_size)
        cache = episodes * self.context * token
        usual = cache if self._width == 2 else psutil.virtual_memory().total / 4
        return min(cache, settings.cache_gb * GB if settings.cache_gb else usual) + self._lowered


def estimate(recipe: Recipe) -> Memory | None:
    """None for `tiny`, or if the configuration cannot be had or is not that of a dense model like Llama."""
    if (shape := _shape_of(recipe.model.name)) is None:
        return None
    load = _Load(recipe, shape)
    peak = LIBRARIES_GB * GB + load.weights + max(load.learning, load.sampling)
    sizes = (round(size / GB, 1) for size in (load.weights, load.learning, load.sampling, peak))
    return Memory(shape.parameters, load.context, *sizes)


def _shape_of(name: str) -> _Shape | None:
    if name == TINY:
        return None
    try:
        config = json.loads(_config_of(name).read_text(encoding="utf-8-sig"))
        return _Shape.model_validate(config | config.get("text_config", {}))
    except Exception:  # the hub has errors of its own, and an estimate is only a courtesy
        return None


def _config_of(name: str) -> Path:
    """An adapter folder has that of its base."""
    for _ in range(adapter_folder.MAX_DEPTH):
        if (file := Path(name, adapter_folder.CONFIG)).is_file():
            name = adapter_folder.read_adapter(name, file).base
    return Path(name, "config.json") if Path(name).is_dir() else _from_the_hub(name)


def _from_the_hub(name: str) -> Path:
    import huggingface_hub  # slow to import

    cached = huggingface_hub.try_to_load_from_cache(name, "config.json")
    if isinstance(cached, str):
        return Path(cached)
    return Path(huggingface_hub.hf_hub_download(name, "config.json", etag_timeout=HUB_SECONDS))
