"""Changes around an environment, as data. docs/layers.md describes each kind."""

from collections.abc import Mapping
from typing import Annotated, Literal, Self

from pydantic import Field, JsonValue, model_validator

from sapwood.config.base import Count, Settings, Share

Words = Annotated[str, Field(min_length=1, max_length=2000)]


class _Layer(Settings):
    env: str | None = None  # the label of a mix's member
    tasks: tuple[str, ...] = ()
    share: Share = 1.0
    since: Count = 1
    until: Count | None = None
    train_only: bool = True

    @model_validator(mode="after")
    def _have_some_steps(self) -> Self:
        if self.until and self.until < self.since:
            raise ValueError("a layer's until comes before its since, so no step would have it; swap them")
        return self

    def is_on(self, step: int | None) -> bool:
        """An evaluation has no `step`."""
        return not self.train_only if step is None else self.since <= step <= (self.until or step)


class _Help(_Layer):
    """It could do some of the model's work, so no evaluation may have it."""

    @model_validator(mode="after")
    def _stay_out_of_evaluation(self) -> Self:
        if not self.train_only:
            raise ValueError("a layer of this kind helps the model; leave train_only out")
        return self


class Advice(_Help):
    """It only changes what the model reads, so the same actions would succeed without it."""

    wean: bool = False


class StartLayer(_Help):
    kind: Literal["start"]
    leave: Count | None = None
    moves: tuple[Words, ...] = ()

    @model_validator(mode="after")
    def _say_where(self) -> Self:
        if bool(self.leave) == bool(self.moves):
            raise ValueError("a start layer takes either leave, as in leave=1, or a list of moves")
        return self


class ObservationLayer(Advice):
    kind: Literal["observation"]
    contains: Words | None = None
    status: Literal["ok", "invalid", "tool_error"] | None = None
    replace: Annotated[str, Field(max_length=2000)] | None = None
    append: Words | None = None

    @model_validator(mode="after")
    def _change_something(self) -> Self:
        if (self.replace is None and not self.append) or (self.replace is not None and not self.contains):
            raise ValueError("an observation layer takes append, or contains with replace")
        return self


class ExampleLayer(Advice):
    kind: Literal["example"]


class NoteLayer(Advice):
    kind: Literal["note"]
    text: Words


class HintsLayer(Advice):
    kind: Literal["hints"]
    parameters: bool = True
    repairs: bool = True


class VariantLayer(_Help):
    kind: Literal["variant"]
    options: dict[str, JsonValue] = Field(min_length=1)


class BlockLayer(_Layer):
    kind: Literal["block"]
    contains: Words
    before_turn: Count | None = None
    message: Words = "That is not allowed here."


class ErrorsLayer(_Layer):
    kind: Literal["errors"]
    rate: Annotated[float, Field(gt=0, lt=1)] = 0.1
    tools: tuple[str, ...] = ()
    message: Words = "The tool failed. Try again."


class LinkLayer(_Layer):
    kind: Literal["link"]


LayerSettings = Annotated[
    StartLayer
    | ObservationLayer
    | ExampleLayer
    | NoteLayer
    | HintsLayer
    | VariantLayer
    | BlockLayer
    | ErrorsLayer
    | LinkLayer,
    Field(discriminator="kind"),
]
KINDS: Mapping[str, type[Settings]] = {
    "block": BlockLayer,
    "errors": ErrorsLayer,
    "example": ExampleLayer,
    "hints": HintsLayer,
    "link": LinkLayer,
    "note": NoteLayer,
    "observation": ObservationLayer,
    "start": StartLayer,
    "variant": VariantLayer,
}
