"""`[roles.NAME]`, which says what model plays a role of a team. See docs/teams.md."""

from typing import Literal, Self

from pydantic import Field, JsonValue, model_validator

from sapwood.config.base import Count, Positive, Settings
from sapwood.config.models import ModelSettings

Weights = Literal["shared", "adapter", "own", "frozen"]


class RoleSettings(Settings):
    """The model of one role, and how it is trained."""

    weights: Weights | None = Field(
        default=None,
        description="`shared` uses the weights of `[model]`, and is the default. `adapter` trains the "
        "role's own LoRA adapter on the starting weights, `own` trains a separate model, and `frozen` is "
        "not trained.",
    )
    model: ModelSettings | None = Field(
        default=None,
        description="A name, or the keys of `[model]`, if the role has another model. It makes `own` the "
        "default, or `frozen` if it has a `url`.",
    )
    lora_rank: Count = Field(default=8, description="The rank of the role's adapter.")
    lr: Positive | None = Field(
        default=None,
        description="The learning rate for `adapter` and `own`, on the run's schedule. By default it is "
        "`learner.lr`: ten times that if only the role uses LoRA, and a tenth if only `[model]` does.",
    )
    harness: dict[str, JsonValue] = Field(
        default_factory=dict,
        description="The keys of `[harness]` that differ for this role, such as `instructions` or "
        "`max_turn_tokens`.",
    )

    @model_validator(mode="after")
    def _check_weights_fit_the_model(self) -> Self:
        if self.model and self.weights == "shared":
            raise ValueError("a role on the shared weights has no model of its own; leave one of them out")
        if self.url and self.weights in ("adapter", "own"):
            raise ValueError("a role's model behind a url cannot be trained; leave its weights out")
        return self

    @property
    def url(self) -> str | None:
        return self.model.url if self.model else None

    @property
    def trains_its_own(self) -> bool:
        return self.weights in ("adapter", "own")

    @property
    def is_saved(self) -> bool:
        """Whether the role's model is saved with the result of a run."""
        # A frozen copy of the starting model is saved too, since the trained model no longer equals it.
        return self.trains_its_own or (self.weights == "frozen" and not self.model)

    def resolved(self, *, frozen: bool) -> "RoleSettings":
        """A copy in which `weights` is set. `frozen` is whether the environment declares the role frozen."""
        if frozen or self.url:
            default = "frozen"
        elif self.model:
            default = "own"
        else:
            default = "shared"
        return self.model_copy(update={"weights": self.weights or default})
