"""Where a run's parts go. None of this changes what it learns."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from sapwood.config.base import Count, KeyEnv, NonNegative, Positive, Settings, Whole, is_plain_url


class ClusterSettings(Settings):
    address: Annotated[str, Field(min_length=1)] | None = None
    env_workers: Whole = 0
    episodes_per_worker: Count = 16
    worker_cpus: NonNegative = 0.0
    samplers: Whole = 0
    learners: Count = 1
    timeout: Positive = 600.0
    object_store_gb: Annotated[float, Field(ge=0.1)] | None = None

    @model_validator(mode="after")
    def _have_work_for_a_cluster(self) -> Self:
        if self.address and not (self.env_workers or self.samplers or self.learners > 1):
            raise ValueError(
                "cluster.address has nothing to run; set cluster.env_workers or cluster.samplers"
            )
        return self

    @property
    def uses_ray(self) -> bool:
        return bool(self.address or self.env_workers or self.samplers)


class SamplerSettings(Settings):
    """Inference servers that sample in the learner's place."""

    server: Literal["vllm", "sglang"] | None = None
    urls: tuple[str, ...] = ()
    key_env: KeyEnv | None = None
    folder: str | None = None
    timeout: Positive = 600.0
    tolerance: Positive | None = None

    @field_validator("urls", mode="before")
    @classmethod
    def _accept_one(cls, urls: Any) -> Any:
        return [urls] if isinstance(urls, str) else urls

    @model_validator(mode="after")
    def _name_the_kind_and_the_place(self) -> Self:
        if bool(self.server) != bool(self.urls):
            raise ValueError("sampler.server (vllm or sglang) and sampler.urls go together; set both")
        if not all(map(is_plain_url, self.urls)):
            raise ValueError(
                "sampler.urls look like http://localhost:8000, with no key in them; "
                "put a key in an environment variable, and name that in sampler.key_env"
            )
        return self


class ServeSettings(Settings):
    host: Annotated[str, Field(min_length=1)] = "127.0.0.1"
    port: Annotated[int, Field(ge=0, le=65535, strict=True)] = 8600
    key_env: KeyEnv | None = None
    max_request_mb: Positive = 4.0
    max_episodes: Count = 4096
    patience: Positive = 20.0
    expire_after: Positive | None = None
    linger: NonNegative = 10.0
