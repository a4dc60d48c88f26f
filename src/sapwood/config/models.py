"""`[model]`, whose keys also describe a judge, a proposer or any other model in a recipe."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, JsonValue, model_validator

from sapwood.config.base import Count, KeyEnv, NonNegative, Positive, Settings, Whole, is_plain_url

LoraTargets = Literal["dense", "experts", "all"] | Annotated[tuple[str, ...], Field(min_length=1)]

_OWN_FIELDS = {"model", "messages", "tools", "stream", "n", "max_tokens", "max_completion_tokens"}


class ModelSettings(Settings):
    """A local model, or with `url` one behind an OpenAI-compatible server."""

    name: str = Field(
        min_length=1,
        description="A Hugging Face id, a model folder, a `peft` adapter, a run's checkpoint, or `tiny`.",
    )
    revision: str | None = Field(
        default=None,
        min_length=1,
        description="The [branch, tag or commit](loading.md#revisions) of a Hugging Face id.",
    )
    tokenizer: str | None = Field(
        default=None, description="A Hugging Face id or a folder, whose tokenizer replaces the model's own."
    )
    url: str | None = Field(
        default=None,
        description="The URL of an OpenAI-compatible server, which knows the model by `model.name`.",
    )
    key_env: KeyEnv | None = Field(
        default=None, description="The environment variable that holds the server's key."
    )
    prices: tuple[NonNegative, NonNegative] | None = Field(
        default=None,
        description="The server's prices for a million prompt tokens and a million reply tokens, as in "
        "`[0.15, 0.6]`.",
    )
    concurrency: Count = Field(
        default=8, description="The most requests that are sent to the server at once."
    )
    timeout: Positive = Field(default=120.0, description="The time limit of one request, in seconds.")
    retries: Whole = Field(default=4, description="How often a failed request is sent again.")
    rate_limit_wait: NonNegative = Field(
        default=300.0, description="The most seconds that a request waits for a rate limit to pass."
    )
    reasoning_tokens: Whole = Field(
        default=8192,
        description="What is added to the cap in tokens of a judge, a simulated user or a proposer behind a "
        "URL, once it has been seen to reason.",
    )
    extra_body: dict[str, JsonValue] = Field(
        default_factory=dict,
        description="More fields for every request to the server, such as `reasoning_effort`.",
    )
    device: Literal["auto", "cpu", "cuda", "mps"] = Field(
        default="auto", description="The device. `auto` takes CUDA, else MPS, else the CPU."
    )
    dtype: Literal["auto", "float32", "bfloat16", "int16"] = Field(
        default="auto",
        description="The [type in which the model computes](architecture.md#number-types). "
        "`int16` is for a CPU.",
    )
    layout: Literal["auto", "blocks", "flat"] = Field(
        default="auto",
        description="How attention is computed. `flat` turns the token tree off, and `blocks` turns off "
        "Sapwood's own kernels, on a CPU or a GPU.",
    )
    lora_rank: Whole = Field(
        default=0, description="The rank of the LoRA adapters. With 0, all weights are trained."
    )
    lora_alpha: Positive = Field(
        default=32.0, description="LoRA's alpha. An adapter is scaled by alpha over rank."
    )
    lora_targets: LoraTargets = Field(
        default="dense",
        description='Which weights get LoRA adapters. A list names modules, as in `["q_proj", "v_proj"]`.',
    )
    adapter: str | None = Field(
        default=None,
        description="A folder with a LoRA adapter to go on training, or with only its adapter_config.json. "
        "It takes the place of the keys `lora_*`.",
    )
    quantization: Literal["nf4", "fp4"] | None = Field(
        default=None,
        description="Hold the frozen linear layers [in 4 bits](scaling.md#4-bit-weights). It takes LoRA.",
    )
    double_quantization: bool = Field(
        default=False, description="Whether the scales of 4-bit weights are quantized too."
    )
    processor: dict[str, JsonValue] = Field(
        default_factory=dict, description="Options for the processor of a vision-language model."
    )

    @property
    def has_lora(self) -> bool:
        return bool(self.lora_rank or self.adapter)

    def with_name(self, name: str) -> "ModelSettings":
        """Return the settings of another model that runs as this one does, and is not trained."""
        own = {"name": name, "revision": None, "tokenizer": None, "lora_rank": 0, "adapter": None}
        return self.model_copy(update=own)

    def __hash__(self) -> int:
        # The hash of a frozen model covers all fields, and `processor` is a dict, which has none.
        return hash((self.name, self.url))

    @model_validator(mode="before")
    @classmethod
    def _accept_a_bare_name(cls, values: Any) -> Any:
        return {"name": values} if isinstance(values, str) else values

    @model_validator(mode="before")
    @classmethod
    def _name_both_kinds_of_targets(cls, values: Any) -> Any:
        # Left to pydantic, the error would mention only one member of the union.
        targets = values.get("lora_targets") if isinstance(values, dict) else None
        if isinstance(targets, str) and targets not in ("dense", "experts", "all"):
            raise ValueError(
                f'lora_targets cannot be {targets:.40}; give dense, experts, all, or a list like ["q_proj"]'
            )
        return values

    @model_validator(mode="after")
    def _check_quantization(self) -> Self:
        if self.double_quantization and not self.quantization:
            raise ValueError(
                "double_quantization is for 4-bit weights; set quantization=nf4, or leave it out"
            )
        if self.quantization and self.dtype == "int16":
            raise ValueError("4-bit weights do not compute in int16; set dtype=auto")
        return self

    @model_validator(mode="after")
    def _check_extra_body(self) -> Self:
        if self.extra_body and not self.url:
            raise ValueError("extra_body is for a server; set url, or leave it out")
        if own := _OWN_FIELDS & self.extra_body.keys():
            raise ValueError(f"extra_body cannot hold {min(own)}, which Sapwood decides; leave it out")
        if not isinstance(self.extra_body.get("chat_template_kwargs", {}), dict):
            raise ValueError("extra_body.chat_template_kwargs must be a table")
        return self

    @model_validator(mode="after")
    def _keep_secrets_out(self) -> Self:
        if self.url is not None and not is_plain_url(self.url):
            raise ValueError(
                "a model's url looks like http://localhost:8000/v1, with no key in it; "
                "put a key in an environment variable, and name that in key_env"
            )
        return self
