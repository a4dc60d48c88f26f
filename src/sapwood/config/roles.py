"""`[roles.NAME]`: who plays a role of a team. docs/teams.md explains each key."""

from typing import Literal, Self

from pydantic import Field, JsonValue, model_validator

from sapwood.config.base import Count, Positive, Settings
from sapwood.config.models import ModelSettings

Weights = Literal["shared", "adapter", "own", "frozen"]


class RoleSettings(Settings):
    weights: Weights | None = None
    model: ModelSettings | None = None
    lora_rank: Count = 8
    lr: Positive | None = None
    harness: dict[str, JsonValue] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _have_weights_that_fit(self) -> Self:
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
        """With the result of a run. A frozen copy of the starting model is, as that result is another."""
        return self.trains_its_own or (self.weights == "frozen" and not self.model)

    def resolved(self, *, frozen: bool) -> "RoleSettings":
        """With its `weights` spelt out. `frozen` is what the environment says of the role."""
        usual = "frozen" if frozen or self.url else "own" if self.model else "shared"
        return self.model_copy(update={"weights": self.weights or usual})
