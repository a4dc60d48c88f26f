"""The definition of a recipe. Files and flags fill these classes; docs/recipes.md explains each key."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, JsonValue, field_validator, model_validator

from sapwood.config.algorithms import CRITIC_PRESETS, AlgorithmSettings, CriticSettings
from sapwood.config.base import (
    Count,
    Decay,
    Label,
    NonNegative,
    Positive,
    Settings,
    Share,
    Whole,
    is_user_code,
)
from sapwood.config.evolve import BenchSettings, EvolveSettings
from sapwood.config.harness import HarnessSettings
from sapwood.config.layers import LayerSettings
from sapwood.config.models import ModelSettings
from sapwood.config.patches import Patch
from sapwood.config.placement import ClusterSettings, SamplerSettings, ServeSettings
from sapwood.config.roles import RoleSettings
from sapwood.core.episode import Purpose
from sapwood.core.errors import InputError

FORMAT = 1
TINY = "tiny"
MIX = "mix"
NO_ENV = "none"
BLANK_WORLD = "world"  # all of which is in `env.patches`
JUDGE = "judge"
LORA_LR_FACTOR = 10.0


class EnvSettings(Settings):
    """Any key besides these is an argument of the environment's constructor."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, JsonValue]

    name: str = Field(min_length=1)
    tasks: str | None = None
    test_tasks: str | None = None
    splits: str | None = None
    columns: dict[str, str] = Field(default_factory=dict)
    channels: dict[str, float] = Field(default_factory=dict)
    patches: tuple[Patch, ...] = ()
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
        own = self.options or self.tasks or self.test_tasks or self.splits or self.columns or self.channels
        if self.mix and (self.name != MIX or own or self.patches):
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


class RolloutSettings(Settings):
    temperature: Positive = 1.0
    concurrency: Count = 128
    cache_gb: Positive | None = None
    call_timeout: Positive = 60.0
    episode_timeout: Positive = 3600.0
    retries: Whole = 1
    isolation: Literal["auto", "thread", "process"] = "auto"


class RewardSettings(Settings):
    """Rewards beside the environment's own. They train, and never count as success."""

    process: str | None = None
    rubric: tuple[str, ...] = ()
    turn_weights: str | None = None
    judge: ModelSettings | None = None
    draws: Count = 3
    assertion_scale: Positive | None = None
    only_for: tuple[Purpose, ...] = ()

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
    harnesses: dict[Label, dict[str, JsonValue]] = Field(default_factory=dict)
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


class ExportSettings(Settings):
    tensorboard: bool = False
    wandb: Annotated[str, Field(min_length=1)] | None = None


class Recipe(Settings):
    format: Literal[1] = 1
    tasks_version: Literal[1, 2] = 2  # of the rules that read and split tasks; a stored recipe keeps its own
    seed: Whole = 0
    steps: Count = 100
    model: ModelSettings
    env: EnvSettings
    layers: tuple[LayerSettings, ...] = ()
    roles: dict[Label, RoleSettings] = Field(default_factory=dict)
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
    bench: BenchSettings = BenchSettings()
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
    def _give_echoverse_its_world(self) -> Self:
        if self.evolve.scenario and self.env.name != BLANK_WORLD:
            raise ValueError(f"evolve.scenario drafts a new world; set env.name={BLANK_WORLD}")
        if self.evolve.repairs and self.bench.reference is not None:
            raise ValueError("[bench] scores an evolver of harnesses, which echoverse is not; leave it out")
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

    @property
    def has_envs_in_process(self) -> bool:
        """Whether their calls of a model are made by the training process, as a local worker's are."""
        return not self.cluster.env_workers

    def resolved(self) -> "Recipe":
        """This recipe with its learning rate, which has no one good default, spelt out."""
        if self.learner.lr is not None:
            return self
        lr = 3e-4 if self.model.name == TINY else 1e-5
        if self.model.lora_rank:
            lr *= LORA_LR_FACTOR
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
