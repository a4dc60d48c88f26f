"""`[cluster]`, `[sampler]` and `[serve]`, which say where the parts of a run execute."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from sapwood.config.base import Count, KeyEnv, NonNegative, Positive, Settings, Whole, is_plain_url


class ClusterSettings(Settings):
    """The Ray actors and learner ranks of a run."""

    address: Annotated[str, Field(min_length=1)] | None = Field(
        default=None,
        description="The `HOST:PORT` of a running Ray cluster, or `auto`. Run Sapwood on one of its nodes.",
    )
    env_workers: Whole = Field(default=0, description="The number of Ray actors that host environments.")
    episodes_per_worker: Count = Field(
        default=16,
        description="The most episodes that a worker runs at once. With workers, this replaces "
        "`rollout.concurrency`.",
    )
    worker_cpus: NonNegative = Field(
        default=0.0, description="The CPUs that Ray reserves for each worker and each sampler."
    )
    samplers: Whole = Field(
        default=0,
        description="The number of Ray actors that sample from a copy of the model. Each has a GPU if the "
        "training process has one. A group stays with one sampler, to share its cache.",
    )
    learners: Count = Field(default=1, description="The number of FSDP2 ranks.")
    timeout: Positive = Field(
        default=600.0,
        description="The time limit for actors and ranks to start, and for a rank to answer, in seconds.",
    )
    object_store_gb: Annotated[float, Field(ge=0.1)] | None = Field(
        default=None,
        description="The size of the object store, if Sapwood starts Ray. Weights reach the samplers "
        "through it. By default Ray chooses.",
    )

    @model_validator(mode="after")
    def _check_address_has_work(self) -> Self:
        if self.address and not (self.env_workers or self.samplers or self.learners > 1):
            raise ValueError(
                "cluster.address has nothing to run; set cluster.env_workers or cluster.samplers"
            )
        return self

    @property
    def uses_ray(self) -> bool:
        return bool(self.address or self.env_workers or self.samplers)


class SamplerSettings(Settings):
    """The vLLM or SGLang servers that replace the built-in sampler."""

    server: Literal["vllm", "sglang"] | None = Field(
        default=None,
        description="The kind of inference server that samples in place of the built-in sampler.",
    )
    urls: tuple[str, ...] = Field(
        default=(),
        description="The URL of a running server, or a list of them. A group stays with one server. Without "
        "any, the run starts a server of its own.",
    )
    python: str | None = Field(
        default=None,
        description="The Python that runs a server which the run starts. By default it is Sapwood's own.",
    )
    flags: tuple[str, ...] = Field(
        default=(), description="More arguments for a server that the run starts. They override Sapwood's."
    )
    key_env: KeyEnv | None = Field(
        default=None, description="The environment variable that holds the servers' key."
    )
    folder: str | None = Field(
        default=None,
        description="Where new weights are written. The servers must see it under the same path. By default "
        "it is a temporary folder.",
    )
    timeout: Positive = Field(default=600.0, description="The time limit of one request, in seconds.")
    tolerance: Positive | None = Field(
        default=None,
        description="The largest mean gap between the servers' log-probs and the learner's, at the start "
        "and at each step. By default it is 0.005 if all weights are trained in float32, and otherwise 0.1.",
    )

    @field_validator("urls", mode="before")
    @classmethod
    def _accept_a_single_url(cls, urls: Any) -> Any:
        return [urls] if isinstance(urls, str) else urls

    @property
    def is_started_here(self) -> bool:
        return bool(self.server) and not self.urls

    @model_validator(mode="after")
    def _check_server_and_urls(self) -> Self:
        if self.urls and not self.server:
            raise ValueError("sampler.urls needs the kind of server; set sampler.server to vllm or sglang")
        if (self.python or self.flags) and not self.is_started_here:
            raise ValueError(
                "sampler.python and sampler.flags are for a server that the run starts; "
                "set sampler.server, and leave sampler.urls out"
            )
        if not all(map(is_plain_url, self.urls)):
            raise ValueError(
                "sampler.urls look like http://localhost:8000, with no key in them; "
                "put a key in an environment variable, and name that in sampler.key_env"
            )
        return self


class ServeSettings(Settings):
    """The HTTP server of `sapwood serve`."""

    host: Annotated[str, Field(min_length=1)] = Field(
        default="127.0.0.1",
        description="The address to listen on. Any but loopback needs a key. There is no TLS.",
    )
    port: Annotated[int, Field(ge=0, le=65535, strict=True)] = Field(
        default=8600, description="The port to listen on. With 0, a free one is chosen."
    )
    key_env: KeyEnv | None = Field(
        default=None,
        description="The environment variable that holds the key, which clients give as their API key. "
        "Without a key, requests from web pages are refused.",
    )
    max_request_mb: Positive = Field(
        default=4.0, description="The size of the largest request, in megabytes."
    )
    max_episodes: Count = Field(
        default=4096, description="The most episodes that may be open at once. Further ones get status 429."
    )
    patience: Positive = Field(
        default=20.0,
        description="The fewest seconds of silence after which a group may go on without a client.",
    )
    expire_after: Positive | None = Field(
        default=None,
        description="After this many seconds of silence, an episode is closed as unscored, and an "
        "incomplete group goes on as it is.",
    )
    linger: NonNegative = Field(
        default=10.0,
        description="After training, the server exits once it has had no request for this many seconds.",
    )
