"""The only definition of a recipe. Files and flags fill these classes; docs/recipes.md explains each key."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, JsonValue, model_validator

FORMAT = 1
TINY = "tiny"

Count = Annotated[int, Field(ge=1, strict=True)]
Whole = Annotated[int, Field(ge=0, strict=True)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Decay = Annotated[float, Field(ge=0, lt=1)]
Aggregation = Literal["token_mean", "sequence_mean", "constant"]


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class ModelSettings(Settings):
    name: str = Field(min_length=1)
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    layout: Literal["auto", "flat"] = "auto"
    lora_rank: Whole = 0
    lora_alpha: Positive = 32.0


class EnvSettings(Settings):
    """`name`, and any other key as an argument of the environment's constructor."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, JsonValue]

    name: str = Field(min_length=1)

    @property
    def options(self) -> dict[str, Any]:
        return dict(self.__pydantic_extra__)


class HarnessSettings(Settings):
    instructions: str | None = None
    examples: bool = True
    tool_format: Literal["line", "hermes"] = "line"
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
        return self


class RolloutSettings(Settings):
    temperature: Positive = 1.0
    concurrency: Count = 128
    cache_gb: Positive | None = None
    call_timeout: Positive = 60.0
    episode_timeout: Positive = 3600.0
    retries: Whole = 1
    isolation: Literal["thread", "process"] = "thread"


class AlgorithmSettings(Settings):
    name: Literal["grpo"] = "grpo"
    tasks_per_step: Count = 4
    group_size: Count = 8
    divide_by_std: bool = True
    aggregation: Aggregation = "token_mean"
    clip: Positive = 0.2
    kl: NonNegative = 0.0
    truncated: Literal["score", "drop"] = "score"

    @model_validator(mode="after")
    def _have_something_to_compare(self) -> Self:
        if self.group_size < 2:
            raise ValueError("grpo compares the episodes of a task; set algorithm.group_size to 2 or more")
        return self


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
    temperature: NonNegative = 0.0


class CheckpointSettings(Settings):
    every: Count = 10
    keep: Count = 2


class Recipe(Settings):
    format: Literal[1] = 1
    seed: Whole = 0
    steps: Count = 100
    model: ModelSettings
    env: EnvSettings
    harness: HarnessSettings = HarnessSettings()
    rollout: RolloutSettings = RolloutSettings()
    algorithm: AlgorithmSettings = AlgorithmSettings()
    learner: LearnerSettings = LearnerSettings()
    eval: EvalSettings = EvalSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()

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
