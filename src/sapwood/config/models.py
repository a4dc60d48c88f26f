"""`[model]`, and the same keys wherever else a recipe names one."""

from typing import Any, Literal, Self

from pydantic import Field, JsonValue, model_validator

from sapwood.config.base import Count, KeyEnv, NonNegative, Positive, Settings, Whole, is_plain_url

LoraTargets = Literal["dense", "experts", "all"]


class ModelSettings(Settings):
    """A local model, or with `url` one behind an OpenAI-compatible server."""

    name: str = Field(min_length=1)
    url: str | None = None
    key_env: KeyEnv | None = None
    prices: tuple[NonNegative, NonNegative] | None = None
    concurrency: Count = 8
    timeout: Positive = 120.0
    retries: Whole = 4
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    layout: Literal["auto", "blocks", "flat"] = "auto"
    lora_rank: Whole = 0
    lora_alpha: Positive = 32.0
    lora_targets: LoraTargets = "dense"
    processor: dict[str, JsonValue] = {}

    def __hash__(self) -> int:
        return hash((self.name, self.url))

    @model_validator(mode="before")
    @classmethod
    def _accept_a_bare_name(cls, values: Any) -> Any:
        return {"name": values} if isinstance(values, str) else values

    @model_validator(mode="after")
    def _keep_secrets_out(self) -> Self:
        if self.url is not None and not is_plain_url(self.url):
            raise ValueError(
                "a model's url looks like http://localhost:8000/v1, with no key in it; "
                "put a key in an environment variable, and name that in key_env"
            )
        return self
