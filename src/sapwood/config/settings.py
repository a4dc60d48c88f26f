"""The definition of a recipe. Files and flags fill these classes, and docs/recipes.md lists their keys."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, JsonValue, field_validator, model_validator

from sapwood.config.algorithms import AlgorithmSettings, CriticSettings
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
from sapwood.core.sampling import Truncation

FORMAT = 1
TINY = "tiny"
MIX = "mix"
NO_ENV = "none"
BLANK_WORLD = "world"  # an empty world, whose content comes from `env.patches`
JUDGE = "judge"
DEFAULT_LR = 1e-5
TINY_LR = 3e-4
LORA_LR_FACTOR = 10.0


class EnvSettings(Settings):
    """An environment, or a mix of them. Any other key is an argument of the environment's constructor."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, JsonValue]
    section = "env"

    name: str = Field(
        min_length=1,
        description="A built-in name, or your own code as `file.py:Name`. Keys of `[env]` that are not "
        "listed here go to its constructor.",
    )
    tasks: str | None = Field(
        default=None, description="A task file. By default the environment makes its own tasks."
    )
    test_tasks: str | None = Field(
        default=None, description="A second task file, which holds the held-out tasks."
    )
    splits: str | None = Field(default=None, description="A file that gives the split of each task.")
    columns: dict[str, str] = Field(
        default_factory=dict, description="The task file's names for the columns that the environment needs."
    )
    channels: dict[str, float] = Field(
        default_factory=dict,
        description="The weight of each shaping channel, which is 1 unless it is set here. Success always "
        "has the weight 1.",
    )
    patches: tuple[Patch, ...] = Field(
        default=(), description="Changes to a world, which are applied in order."
    )
    mix: dict[str, "EnvSettings"] = Field(
        default_factory=dict, description="Several environments to train on at once, each under a label."
    )
    weight: Positive = Field(
        default=1.0, description="This environment's share of the groups, if it is a member of a mix."
    )

    @model_validator(mode="before")
    @classmethod
    def _name_a_mix_and_its_members(cls, values: Any) -> Any:
        if isinstance(values, str):
            return {"name": values}
        mix = values.get("mix") if isinstance(values, dict) else None
        if not mix or not isinstance(mix, dict):
            return values
        members = dict(mix)
        for label, member in mix.items():
            if isinstance(member, dict | None):  # YAML reads an empty table as null
                members[label] = {"name": label} | (member or {})
        return {"name": MIX} | values | {"mix": members}

    @model_validator(mode="after")
    def _check_mix_and_channels(self) -> Self:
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
        """The environments by label. One that is not in a mix has the empty label."""
        if self.mix:
            return self.mix
        return {} if self.name == NO_ENV else {"": self}

    @property
    def options(self) -> dict[str, Any]:
        """The arguments of the environment's constructor."""
        return dict(self.__pydantic_extra__)

    def with_options(self, options: Mapping[str, Any]) -> "EnvSettings":
        """A copy with other arguments for the constructor."""
        reserved = sorted(options.keys() & type(self).model_fields.keys())
        if reserved:
            raise InputError(
                f"A variant changes an environment's own options, and {reserved[0]} is none. Leave it out."
            )
        return self.model_copy(update=options)


class RolloutSettings(Settings):
    """How episodes are sampled and run."""

    temperature: Positive = Field(
        default=1.0,
        description="The sampling temperature, which the learner uses too.",
    )
    top_k: Whole = Field(default=0, description="If set, only so many of the likeliest tokens may be drawn.")
    top_p: Annotated[float, Field(gt=0, le=1)] = Field(
        default=1.0,
        description="Only the likeliest tokens that together have this probability may be drawn. The learner "
        "[renormalises over the same tokens](methods.md#top-p-and-top-k).",
    )
    min_p: Share = Field(
        default=0.0,
        description="Only tokens with at least this share of the highest probability may be drawn.",
    )
    concurrency: Count = Field(default=128, description="The most episodes that run at once.")
    cache_gb: Positive | None = Field(
        default=None,
        description="The size of the KV cache, in gigabytes. By default it is a quarter of the memory.",
    )
    call_timeout: Positive = Field(
        default=60.0, description="The time limit of one call of the environment, in seconds."
    )
    episode_timeout: Positive = Field(default=3600.0, description="The time limit of an episode, in seconds.")
    retries: Whole = Field(
        default=1, description="How often an episode is run again after its environment has failed."
    )
    isolation: Literal["auto", "thread", "process"] = Field(
        default="auto",
        description="Whether your code runs in a shared worker (`auto`), on threads of the training "
        "process, or in a process for each episode.",
    )

    @property
    def truncation(self) -> Truncation | None:
        truncation = Truncation(self.top_k, self.top_p, self.min_p)
        return None if truncation == Truncation() else truncation


class RewardSettings(Settings):
    """Rewards that are added to the environment's own in training. They never count as success."""

    process: str | None = Field(
        default=None,
        description="A process reward for each turn, in the channel `process`. It comes from a rule "
        "(`file.py:name`), or from the `judge` on a scale of -1 to 1. `grpo` and `rloo` see only its sum.",
    )
    rubric: tuple[str, ...] = Field(
        default=(),
        description="Criteria that the judge rates from 0 to 1. Their mean is the channel `rubric`. A "
        "task's own `rubric`, as a list or with one criterion on each line, replaces them.",
    )
    turn_weights: str | None = Field(
        default=None,
        description="A rule, or `judge`, that weighs the turns. With n tokens in a turn, its raw weight u "
        "becomes u·Σn / Σ(u·n), which multiplies its advantage under any estimator.",
    )
    judge: ModelSettings | None = Field(
        default=None, description="The judge: a model's name, or the keys of `[model]`."
    )
    draws: Count = Field(
        default=3,
        description="The number of ratings that are averaged. Several are sampled at temperature 1. A local "
        "judge chooses only the numbers, and an endpoint's rating that cannot be parsed is left out.",
    )
    assertion_scale: Positive | None = Field(
        default=None,
        description="If set, the number of passed assertions divided by this replaces success in the "
        "reward. The channel `assertions` holds the difference, and takes no weight.",
    )
    only_for: tuple[Purpose, ...] = Field(
        default=(),
        description='Train only the turns with these purposes, such as `["memory"]` or `["action"]`. By '
        "default all turns are trained.",
    )

    @model_validator(mode="after")
    def _check_rules_and_judge(self) -> Self:
        for key in ("process", "turn_weights"):
            rule = getattr(self, key)
            if rule not in (None, JUDGE) and not is_user_code(rule):
                raise ValueError(f"reward.{key} cannot be {rule}; give {JUDGE}, or a rule as file.py:name")
        needs_judge = bool(self.rubric) or JUDGE in (self.process, self.turn_weights)
        if needs_judge and not self.judge:
            raise ValueError("a rubric or a judged turn needs a model to judge it; set reward.judge")
        if self.judge and not needs_judge:
            raise ValueError("reward.judge has nothing to judge; set reward.rubric, or reward.process=judge")
        if self.turn_weights == JUDGE and not self.rubric:
            raise ValueError("a judge weighs turns while it grades by a rubric; set reward.rubric")
        return self


class PoolSettings(Settings):
    """The filters that choose which training tasks to keep."""

    solvable: bool = Field(default=False, description="Drop the tasks whose reference solution fails.")
    strong_verifier: bool = Field(
        default=False,
        description="Drop the tasks on which doing nothing earns 0.5, or that a guess or another task's "
        "solution solves. Two tasks with other answers are tried.",
    )
    success: tuple[Share, Share] | None = Field(
        default=None,
        description="Keep the tasks on which the starting model's success is in this range, as in `[0.1, "
        "0.9]`.",
    )
    rollouts: Count = Field(
        default=8, description="The number of episodes of each task that measure its success."
    )
    tasks: Count | None = Field(
        default=None, description="Keep at most this many tasks of each environment, drawn by the seed."
    )

    @model_validator(mode="after")
    def _check_success_range(self) -> Self:
        if self.success and self.success[0] > self.success[1]:
            raise ValueError("pool.success is the lowest and then the highest rate to keep, as in [0.1, 0.9]")
        return self


class StageSettings(Settings):
    """A stage of training: its steps, as a count or a share, and the keys that differ from the recipe."""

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
    """The optimiser, its schedule and the size of a pass."""

    lr: Positive | None = Field(
        default=None,
        description="AdamW's learning rate. By default it is 1e-5, or 3e-4 for `tiny`, and ten times as "
        "much with LoRA.",
    )
    schedule: Literal["constant", "linear", "cosine"] = Field(
        default="constant", description="How the learning rate decays."
    )
    warmup_steps: Whole = Field(
        default=0, description="The number of steps over which the learning rate rises to `learner.lr`."
    )
    scheduler: dict[str, JsonValue] = Field(
        default_factory=dict,
        description="A scheduler of `transformers`, which replaces `schedule` and `warmup_steps` and moves "
        "on with each update. It has a `name`, any `warmup` in updates or as a share, and its own arguments.",
    )
    max_updates: Count | None = Field(
        default=None, description="The number of updates that `scheduler` spans. No more are made."
    )
    betas: tuple[Decay, Decay] = Field(default=(0.9, 0.99), description="AdamW's betas.")
    eps: Positive = Field(default=1e-8, description="AdamW's epsilon.")
    weight_decay: NonNegative = Field(default=0.0, description="AdamW's weight decay.")
    decay_vectors: bool = Field(
        default=True, description="Whether biases and the weights of norms decay too."
    )
    max_grad_norm: Positive = Field(
        default=1.0, description="A gradient with a larger norm is scaled down to this."
    )
    micro_batch_tokens: Count | None = Field(
        default=None,
        description="The most unique tokens in one pass. It changes memory and speed, and the gradient only "
        "by rounding. By default it is 768 on a CPU, 1536 in int16, and on a GPU from 4096 to 16384 by its "
        "memory. It is at least 1.5 times the longest row.",
    )
    gradient_checkpointing: bool = Field(
        default=False, description="Whether to save memory at the cost of one more forward pass."
    )
    reuse_gb: NonNegative | None = Field(
        default=None,
        description="The gigabytes in which a CPU keeps the sampler's activations, so that the update need "
        "not compute them again. It changes memory and speed, and no result. By default it is 1.25 times the "
        "weights plus what the longest row needs, or in int16 0.75 times and five such rows, and at most a "
        "third of the free memory. Gradient checkpointing turns it off.",
    )

    @model_validator(mode="after")
    def _check_scheduler(self) -> Self:
        if bool(self.scheduler) != bool(self.max_updates) or (
            self.scheduler and "name" not in self.scheduler
        ):
            raise ValueError("learner.scheduler needs a name, and goes with learner.max_updates; set both")
        return self


class EvalSettings(Settings):
    """What is evaluated, and how."""

    tasks: Whole = Field(
        default=100,
        description="The most tasks of each environment to evaluate on, as a fixed sample. A run is "
        "evaluated before and after training.",
    )
    split: Literal["test", "validation", "dev", "train", "all"] = Field(
        default="test", description="The split to evaluate on. Only `sapwood eval` takes `train` and `all`."
    )
    samples: Count = Field(default=1, description="The number of attempts at each task.")
    temperature: NonNegative | None = Field(
        default=None,
        description="The sampling temperature, where 0 is greedy. By default it is 0, or 1 with several "
        "samples.",
    )
    every: Whole = Field(default=0, description="Also evaluate after every this many steps.")
    ood: EnvSettings | None = Field(
        default=None,
        description="An out-of-domain environment, with the keys of `[env]`, which is evaluated and never "
        "trained on.",
    )
    against: ModelSettings | None = Field(
        default=None,
        description="A second model for `sapwood eval` to compare with: a name, or the keys of `[model]`.",
    )
    harnesses: dict[Label, dict[str, JsonValue]] = Field(
        default_factory=dict,
        description="Other harnesses for `sapwood eval` to compare, each with its keys under a name.",
    )
    demonstrations: bool = Field(
        default=False, description="Whether `sapwood eval` saves its successes as demonstrations."
    )

    @model_validator(mode="after")
    def _check_samples_can_differ(self) -> Self:
        if self.samples > 1 and self.temperature == 0:
            raise ValueError("at eval.temperature=0 all eval.samples are the same; raise it, or leave it out")
        return self

    @property
    def sampling_temperature(self) -> float:
        if self.temperature is not None:
            return self.temperature
        return 1.0 if self.samples > 1 else 0.0


class CheckSettings(Settings):
    """The size of `sapwood check`."""

    tasks: Count = Field(
        default=2000, description="The most tasks of each environment that `sapwood check` runs."
    )
    rollouts: Whole | None = Field(
        default=None,
        description="The number of attempts by the model at each task, which sort the tasks by difficulty.",
    )


class CheckpointSettings(Settings):
    """How often checkpoints are written, and how many are kept."""

    every: Count = Field(default=10, description="The number of steps between checkpoints.")
    keep: Count = Field(
        default=2,
        description="The number of checkpoints to keep. With 1, there is none to fall back on if the last "
        "is damaged.",
    )
    best: bool = Field(
        default=True,
        description="Whether each checkpoint is evaluated on up to `eval.tasks` validation tasks. The "
        "[best](run-folder.md#the-best-checkpoint) is then kept, and is the run's result.",
    )


class DoctorSettings(Settings):
    """What the doctor does during training."""

    live: bool = Field(default=True, description="Whether to warn of the doctor's findings during training.")
    stop_after: Count | None = Field(
        default=None,
        description="Save a checkpoint and stop after this many steps in a row in which no episode has "
        "an advantage.",
    )


class ExportSettings(Settings):
    """Where metrics are sent besides the run folder."""

    tensorboard: bool = Field(
        default=False,
        description="Whether to also write the metrics to `tensorboard/` in the run folder. It needs the "
        "extra `tensorboard`.",
    )
    wandb: Annotated[str, Field(min_length=1)] | None = Field(
        default=None,
        description="The Weights & Biases project that gets the metrics and the recipe. It needs the extra "
        "`wandb`.",
    )


class Recipe(Settings):
    """All the settings of a run."""

    format: Literal[1] = Field(default=1, description="The version of the recipe format.")
    tasks_version: Literal[1, 2] = Field(
        default=2,
        description="The version of the rules by which tasks are read and split. A stored recipe that lacks "
        "it has version 1.",
    )
    seed: Whole = Field(default=0, description="The seed of the task order and of every random draw.")
    steps: Count = Field(
        default=100, description="The number of training steps. Each samples a batch and learns from it."
    )
    model: ModelSettings
    env: EnvSettings
    layers: tuple[LayerSettings, ...] = Field(
        default=(), description="The layers, which change the environment from outside."
    )
    roles: dict[Label, RoleSettings] = Field(
        default_factory=dict, description="Which model plays each role of a team, by the role's name."
    )
    harness: HarnessSettings = HarnessSettings()
    rollout: RolloutSettings = RolloutSettings()
    algorithm: AlgorithmSettings = AlgorithmSettings()
    critic: CriticSettings = CriticSettings()
    reward: RewardSettings = RewardSettings()
    pool: PoolSettings = PoolSettings()
    learner: LearnerSettings = LearnerSettings()
    stages: tuple[StageSettings, ...] = Field(
        default=(), description="The stages of training that come before the recipe's own settings."
    )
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
        """Without `steps`, a run is as long as its stages, if each of them gives a count."""
        if isinstance(values, dict) and "steps" not in values and isinstance(values.get("stages"), list):
            counts = [stage.get("steps") if isinstance(stage, dict) else None for stage in values["stages"]]
            if counts and all(isinstance(count, int) and count > 0 for count in counts):
                return values | {"steps": sum(filter(None, counts))}
        return values

    @model_validator(mode="after")
    def _check_assertion_scale(self) -> Self:
        is_weighted = any("assertions" in member.channels for member in self.env.members.values())
        is_separate = self.algorithm.options.get("separate_channels")
        if self.reward.assertion_scale and (is_separate or is_weighted):
            raise ValueError(
                "reward.assertion_scale takes the place of success, so it cannot be weighed apart from it; "
                "leave out algorithm.separate_channels and env.channels.assertions"
            )
        return self

    @model_validator(mode="after")
    def _check_world_repairs(self) -> Self:
        if self.evolve.scenario and self.env.name != BLANK_WORLD:
            raise ValueError(f"evolve.scenario drafts a new world; set env.name={BLANK_WORLD}")
        if self.evolve.repairs and self.bench.reference is not None:
            raise ValueError("[bench] scores an evolver of harnesses, which echoverse is not; leave it out")
        return self

    @model_validator(mode="after")
    def _check_the_sampler(self) -> Self:
        if self.sampler.server and self.cluster.samplers:
            raise ValueError("sampler.server takes the place of cluster.samplers; leave one of them out")
        if self.sampler.is_started_here and self.model.quantization:
            raise ValueError(
                "a server would not have the weights of model.quantization; leave one of them out"
            )
        if self.sampler.server and self.harness.allowed_actions:
            raise ValueError("harness.allowed_actions needs Sapwood's own sampler; leave [sampler] out")
        if self.sampler.server and self.rollout.truncation:
            raise ValueError("top_k, top_p and min_p need Sapwood's own sampler; leave [sampler] out")
        return self

    @model_validator(mode="after")
    def _check_int16(self) -> Self:
        if self.model.dtype == "int16" and self.model.layout == "blocks":
            raise ValueError(
                "model.dtype=int16 needs the kernels that model.layout=blocks turns off; drop one"
            )
        if self.model.dtype == "int16" and not self.computes_here:
            raise ValueError(
                "model.dtype=int16 needs the sampler and the one learner in the same process; "
                "leave out cluster.learners, cluster.samplers and [sampler], or set model.dtype=auto"
            )
        return self

    @model_validator(mode="after")
    def _check_layers_name_members(self) -> Self:
        for number, layer in enumerate(self.layers):
            if layer.env is not None and layer.env not in self.env.mix:
                raise ValueError(
                    f"env.mix has no member {layer.env}; fix layers.{number}.env, or leave it out"
                )
        return self

    @property
    def computes_here(self) -> bool:
        """Whether the training process does all of the policy's sampling and learning."""
        return self.cluster.learners == 1 and not self.cluster.samplers and not self.sampler.server

    @property
    def has_envs_in_process(self) -> bool:
        """Whether the training process makes the environments' model calls, as it does for a local worker."""
        return not self.cluster.env_workers

    def resolved(self) -> "Recipe":
        """A copy in which the learning rate is set. Its default depends on the model and on LoRA."""
        if self.learner.lr is not None:
            return self
        lr = TINY_LR if self.model.name == TINY else DEFAULT_LR
        if self.model.has_lora:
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
