"""The definition of a recipe. Files and flags fill these classes; docs/recipes.md explains each key."""

import itertools
import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, JsonValue, field_validator, model_validator

from sapwood.core.errors import InputError
from sapwood.recipes.algorithms import CRITIC_PRESETS, AlgorithmSettings, CriticSettings
from sapwood.recipes.base import (
    Count,
    Decay,
    KeyEnv,
    NonNegative,
    Positive,
    Settings,
    Share,
    Whole,
    is_plain_url,
    is_user_code,
)
from sapwood.recipes.layers import LayerSettings
from sapwood.recipes.placement import ClusterSettings, SamplerSettings, ServeSettings

FORMAT = 1
TINY = "tiny"
MIX = "mix"
NO_ENV = "none"
JUDGE = "judge"
MAX_VARIANTS = 32
# The keys of `[harness]` that `tiny` is warm-started for.
SHAPING_THE_PROMPT = {"instructions", "examples", "tool_format", "allowed_actions"}


class ModelSettings(Settings):
    """A local model, or with `url` one behind an OpenAI-compatible server."""

    name: str = Field(min_length=1)
    url: str | None = None
    key_env: KeyEnv | None = None
    concurrency: Count = 8
    timeout: Positive = 120.0
    retries: Whole = 4
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    layout: Literal["auto", "blocks", "flat"] = "auto"
    lora_rank: Whole = 0
    lora_alpha: Positive = 32.0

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


class EnvSettings(Settings):
    """Any key besides these is an argument of the environment's constructor."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, JsonValue]

    name: str = Field(min_length=1)
    tasks: str | None = None
    test_tasks: str | None = None
    columns: dict[str, str] = Field(default_factory=dict)
    channels: dict[str, float] = Field(default_factory=dict)
    mix: dict[str, "EnvSettings"] = Field(default_factory=dict)
    weight: Positive = 1.0

    @model_validator(mode="before")
    @classmethod
    def _name_a_mix_and_its_members(cls, values: Any) -> Any:
        if isinstance(values, str):
            return {"name": values}
        if isinstance(values, dict) and isinstance(mix := values.get("mix"), dict) and mix:
            named = {
                label: {"name": label} | (member or {}) if isinstance(member, dict | None) else member
                for label, member in mix.items()
            }
            return {"name": MIX} | values | {"mix": named}
        return values

    @model_validator(mode="after")
    def _be_one_or_a_mix(self) -> Self:
        own = self.options or self.tasks or self.test_tasks or self.columns or self.channels
        if self.mix and (self.name != MIX or own):
            raise ValueError("env.mix takes the place of the other keys of [env]; move them into its members")
        if any(member.mix for member in self.mix.values()):
            raise ValueError("a member of env.mix cannot be a mix; list its members in env.mix itself")
        if "success" in self.channels:
            raise ValueError("success always has the weight 1; weigh the other env.channels against it")
        return self

    @property
    def members(self) -> dict[str, "EnvSettings"]:
        """By label, which is empty unless this is a mix."""
        return self.mix or ({} if self.name == NO_ENV else {"": self})

    @property
    def options(self) -> dict[str, Any]:
        return dict(self.__pydantic_extra__)

    def with_options(self, options: Mapping[str, Any]) -> "EnvSettings":
        if own := sorted(options.keys() & type(self).model_fields.keys()):
            raise InputError(
                f"A variant changes an environment's own options, and {own[0]} is none. Leave it out."
            )
        return self.model_copy(update=options)


class HarnessSettings(Settings):
    instructions: str | None = None
    function: str | None = None
    examples: bool = True
    notes: tuple[str, ...] = ()
    notes_shown: Count = 2
    rehearsals: Whole = 0
    tool_format: Literal["auto", "line", "hermes", "xml", "llama"] = "auto"
    allowed_actions: bool = False
    max_turns: Count = 8
    max_turn_tokens: Count = 256
    max_context_tokens: Count | None = None
    max_observation_tokens: Annotated[int, Field(ge=32)] = 1024
    max_bad_actions: Count = 3
    template_options: dict[str, JsonValue] = Field(default_factory=dict)
    earlier_reasoning: Literal["template", "keep", "drop"] = "template"
    thinking_budget: Count | None = None

    @model_validator(mode="after")
    def _leave_room_to_answer(self) -> Self:
        if self.thinking_budget is not None and self.thinking_budget >= self.max_turn_tokens:
            raise ValueError(
                "harness.thinking_budget leaves no room for an answer; set it below harness.max_turn_tokens"
            )
        if self.function is not None and not is_user_code(self.function):
            raise ValueError("harness.function names an async function, as in agent.py:play")
        if self.function and (key := self.built_in_only):
            raise ValueError(f"harness.{key} is for the built-in harness; leave it out, or harness.function")
        return self

    @property
    def built_in_only(self) -> str | None:
        """The first key that is set, and that an agent with a history of its own would ignore."""
        keys = ("allowed_actions", "thinking_budget", "earlier_reasoning", "rehearsals")
        return next((key for key in keys if getattr(self, key) != type(self).model_fields[key].default), None)


class RolloutSettings(Settings):
    temperature: Positive = 1.0
    concurrency: Count = 128
    cache_gb: Positive | None = None
    call_timeout: Positive = 60.0
    episode_timeout: Positive = 3600.0
    retries: Whole = 1
    isolation: Literal["thread", "process"] = "thread"


class RewardSettings(Settings):
    """Rewards beside the environment's own. They train, and never count as success."""

    process: str | None = None
    rubric: tuple[str, ...] = ()
    turn_weights: str | None = None
    judge: ModelSettings | None = None
    draws: Count = 3
    assertion_scale: Positive | None = None

    @model_validator(mode="after")
    def _have_a_judge_if_one_is_asked(self) -> Self:
        for key in ("process", "turn_weights"):
            if (rule := getattr(self, key)) not in (None, JUDGE) and not is_user_code(rule):
                raise ValueError(f"reward.{key} cannot be {rule}; give {JUDGE}, or a rule as file.py:name")
        if (asked := bool(self.rubric) or JUDGE in (self.process, self.turn_weights)) and not self.judge:
            raise ValueError("a rubric or a judged turn needs a model to judge it; set reward.judge")
        if self.judge and not asked:
            raise ValueError("reward.judge has nothing to judge; set reward.rubric, or reward.process=judge")
        if self.turn_weights == JUDGE and not self.rubric:
            raise ValueError("a judge weighs turns while it grades by a rubric; set reward.rubric")
        return self


class PoolSettings(Settings):
    """Which training tasks to keep."""

    solvable: bool = False
    strong_verifier: bool = False
    success: tuple[Share, Share] | None = None
    rollouts: Count = 8
    tasks: Count | None = None

    @model_validator(mode="after")
    def _have_a_band(self) -> Self:
        if self.success and self.success[0] > self.success[1]:
            raise ValueError("pool.success is the lowest and then the highest rate to keep, as in [0.1, 0.9]")
        return self


class StageSettings(Settings):
    """A number of steps or a share of them all, and what differs from the recipe for so long."""

    steps: Count | Annotated[float, Field(gt=0, lt=1)]
    algorithm: dict[str, JsonValue] = Field(default_factory=dict)
    critic: dict[str, JsonValue] = Field(default_factory=dict)
    learner: dict[str, JsonValue] = Field(default_factory=dict)
    reward: dict[str, JsonValue] = Field(default_factory=dict)

    @field_validator("algorithm", mode="before")
    @classmethod
    def _accept_a_bare_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value


class LearnerSettings(Settings):
    lr: Positive | None = None
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    warmup_steps: Whole = 0
    betas: tuple[Decay, Decay] = (0.9, 0.99)
    weight_decay: NonNegative = 0.0
    max_grad_norm: Positive = 1.0
    micro_batch_tokens: Count | None = None
    gradient_checkpointing: bool = False


class EvalSettings(Settings):
    tasks: Whole = 100
    split: Literal["test", "validation", "dev", "train", "all"] = "test"
    samples: Count = 1
    temperature: NonNegative | None = None
    every: Whole = 0
    ood: EnvSettings | None = None
    against: ModelSettings | None = None
    demonstrations: bool = False

    @model_validator(mode="after")
    def _draw_samples_that_differ(self) -> Self:
        if self.samples > 1 and self.temperature == 0:
            raise ValueError("at eval.temperature=0 all eval.samples are the same; raise it, or leave it out")
        return self

    @property
    def sampling_temperature(self) -> float:
        return float(self.samples > 1) if self.temperature is None else self.temperature


class CheckSettings(Settings):
    tasks: Count = 2000
    rollouts: Whole | None = None


class CheckpointSettings(Settings):
    every: Count = 10
    keep: Count = 2


class DoctorSettings(Settings):
    live: bool = True
    stop_after: Count | None = None


class EvolveSettings(Settings):
    """The search of `sapwood evolve`, and of `sapwood train --heal`."""

    proposer: str = "rules"
    model: ModelSettings | None = None
    frozen: bool = False
    rollouts: Count = 30_000
    every: Whole = 0
    rounds: Count = 2
    proposals: Count = 12
    candidates: Count = 2
    steps: Count | None = None
    pairs: Annotated[int, Field(ge=2, strict=True)] | None = None
    tasks: Count = 16
    band: tuple[Share, Share] = (0.1, 0.9)
    share: Annotated[float, Field(gt=0, le=1)] = 0.75
    variants: dict[str, Annotated[list[JsonValue], Field(min_length=1)]] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _give_the_proposer_what_it_needs(self) -> Self:
        if self.band[0] >= self.band[1]:
            raise ValueError("evolve.band is the lowest and then the highest success, as in [0.3, 0.7]")
        if self.proposer == "model" and not self.model:
            raise ValueError("evolve.proposer=model needs a language model; set evolve.model")
        if self.proposer == "envgen" and not self.variants:
            raise ValueError(
                "envgen chooses among an environment's options; set evolve.variants.hops=[1,2], say"
            )
        if self.frozen and self.proposer in ("model", "envgen"):
            raise ValueError(f"{self.proposer} proposes layers, which only train; leave evolve.frozen out")
        if math.prod(map(len, self.variants.values())) > MAX_VARIANTS:
            raise ValueError(f"evolve.variants may have {MAX_VARIANTS} combinations; list fewer values")
        return self

    @property
    def combinations(self) -> list[dict[str, JsonValue]]:
        """Of the `variants`."""
        chosen = itertools.product(*self.variants.values()) if self.variants else ()
        return [dict(zip(self.variants, values, strict=True)) for values in chosen]


class ExportSettings(Settings):
    tensorboard: bool = False
    wandb: Annotated[str, Field(min_length=1)] | None = None


class Recipe(Settings):
    format: Literal[1] = 1
    seed: Whole = 0
    steps: Count = 100
    model: ModelSettings
    env: EnvSettings
    layers: tuple[LayerSettings, ...] = ()
    harness: HarnessSettings = HarnessSettings()
    rollout: RolloutSettings = RolloutSettings()
    algorithm: AlgorithmSettings = AlgorithmSettings()
    critic: CriticSettings = CriticSettings()
    reward: RewardSettings = RewardSettings()
    pool: PoolSettings = PoolSettings()
    learner: LearnerSettings = LearnerSettings()
    stages: tuple[StageSettings, ...] = ()
    eval: EvalSettings = EvalSettings()
    check: CheckSettings = CheckSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()
    doctor: DoctorSettings = DoctorSettings()
    evolve: EvolveSettings = EvolveSettings()
    export: ExportSettings = ExportSettings()
    cluster: ClusterSettings = ClusterSettings()
    sampler: SamplerSettings = SamplerSettings()
    serve: ServeSettings = ServeSettings()

    @model_validator(mode="before")
    @classmethod
    def _add_up_the_stages(cls, values: Any) -> Any:
        if isinstance(values, dict) and "steps" not in values and isinstance(values.get("stages"), list):
            counts = [stage.get("steps") if isinstance(stage, dict) else None for stage in values["stages"]]
            if counts and all(isinstance(count, int) and count > 0 for count in counts):
                return values | {"steps": sum(filter(None, counts))}
        return values

    @model_validator(mode="before")
    @classmethod
    def _start_the_critic_from_the_preset(cls, values: Any) -> Any:
        if isinstance(values, dict) and isinstance(critic := values.get("critic", {}), dict):
            name = table.get("name") if isinstance(table := values.get("algorithm"), dict) else table
            return values | {"critic": {**CRITIC_PRESETS.get(str(name), {}), **critic}}
        return values

    @model_validator(mode="after")
    def _have_rewards_that_the_algorithm_can_use(self) -> Self:
        reward, algorithm = self.reward, self.algorithm
        weighed = any("assertions" in member.channels for member in self.env.members.values())
        if reward.assertion_scale and (algorithm.separate_channels or weighed):
            raise ValueError(
                "reward.assertion_scale takes the place of success, so it cannot be weighed apart from it; "
                "leave out algorithm.separate_channels and env.channels.assertions"
            )
        if algorithm.credit == "signbalance" and (reward.process or reward.rubric or reward.assertion_scale):
            raise ValueError(
                "signbalance reads success alone; leave [reward] out, or set algorithm.name=grpo"
            )
        return self

    @model_validator(mode="after")
    def _sample_in_one_way(self) -> Self:
        if self.sampler.server and self.cluster.samplers:
            raise ValueError("sampler.server takes the place of cluster.samplers; leave one of them out")
        if self.sampler.server and self.harness.allowed_actions:
            raise ValueError("harness.allowed_actions needs Sapwood's own sampler; leave [sampler] out")
        return self

    @model_validator(mode="after")
    def _layer_an_environment(self) -> Self:
        for number, layer in enumerate(self.layers):
            if layer.env is not None and layer.env not in self.env.mix:
                raise ValueError(
                    f"env.mix has no member {layer.env}; mend layers.{number}.env, or leave it out"
                )
        return self

    def resolved(self) -> "Recipe":
        """This recipe with its learning rate, which has no one good default, spelt out."""
        if self.learner.lr is not None:
            return self
        lr = 3e-4 if self.model.name == TINY else 1e-5
        if self.model.lora_rank:
            lr *= 10
        return self.model_copy(update={"learner": self.learner.model_copy(update={"lr": lr})})

    def flat(self) -> dict[str, Any]:
        """Every value under its dotted key."""
        values: dict[str, Any] = {}
        for key, value in self.model_dump(mode="json").items():
            if isinstance(value, dict):
                values |= {f"{key}.{name}": inner for name, inner in value.items()}
            else:
                values[key] = value
        return values
