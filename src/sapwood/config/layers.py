"""`[[layers]]`, which holds changes around an environment as data. docs/evolve.md describes each kind."""

from collections.abc import Mapping
from typing import Annotated, Literal, Self

from pydantic import Field, JsonValue, model_validator

from sapwood.config.base import Count, Settings, Share

LayerText = Annotated[str, Field(min_length=1, max_length=2000)]


class _LayerBase(Settings):
    """The keys that every kind of layer has."""

    env: str | None = Field(
        default=None,
        description="The member of a mix that the layer applies to. By default it applies to all.",
    )
    tasks: tuple[str, ...] = Field(
        default=(), description="The ids of the tasks that it applies to. By default it applies to all."
    )
    share: Share = Field(
        default=1.0,
        description="The share of groups that get it. All episodes of a group have the same layers.",
    )
    since: Count = Field(default=1, description="The first training step that has it.")
    until: Count | None = Field(
        default=None, description="The last training step that has it. By default it stays to the end."
    )
    train_only: bool = Field(
        default=True,
        description="If false, it stays on in evaluation, except in `eval.ood`. Only `block`, `errors` and "
        "`link` allow that, as the other kinds could do the model's work.",
    )

    @model_validator(mode="after")
    def _check_step_range(self) -> Self:
        if self.until and self.until < self.since:
            raise ValueError("a layer's until comes before its since, so no step would have it; swap them")
        return self

    def is_on(self, step: int | None) -> bool:
        """Whether the layer applies at a training step, or in an evaluation if `step` is None."""
        if step is None:
            return not self.train_only
        return self.since <= step <= (self.until or step)


class _HelpingLayer(_LayerBase):
    """A layer that could do some of the model's work, so that no evaluation may have it."""

    @model_validator(mode="after")
    def _stay_out_of_evaluation(self) -> Self:
        if not self.train_only:
            raise ValueError("a layer of this kind helps the model; leave train_only out")
        return self


class Advice(_HelpingLayer):
    """A layer that only changes what the model reads, so the same actions would succeed without it."""

    wean: bool = Field(
        default=False,
        description="Whether successes under the layer are distilled into the model without it. Only "
        "`observation`, `example`, `note` and `hints` have this key.",
    )


class StartLayer(_HelpingLayer):
    """Makes the first moves for the model."""

    kind: Literal["start"]
    leave: Count | None = None
    moves: tuple[LayerText, ...] = ()

    @model_validator(mode="after")
    def _check_leave_or_moves(self) -> Self:
        if bool(self.leave) == bool(self.moves):
            raise ValueError("a start layer takes either leave, as in leave=1, or a list of moves")
        return self


class ObservationLayer(Advice):
    """Rewords the results of actions."""

    kind: Literal["observation"]
    contains: LayerText | None = None
    status: Literal["ok", "invalid", "tool_error"] | None = None
    replace: Annotated[str, Field(max_length=2000)] | None = None
    append: LayerText | None = None

    @model_validator(mode="after")
    def _check_it_changes_something(self) -> Self:
        changes_nothing = self.replace is None and not self.append
        has_nothing_to_replace = self.replace is not None and not self.contains
        if changes_nothing or has_nothing_to_replace:
            raise ValueError("an observation layer takes append, or contains with replace")
        return self


class ExampleLayer(Advice):
    """Shows a few-shot example before the task."""

    kind: Literal["example"]


class NoteLayer(Advice):
    """Puts advice before the task."""

    kind: Literal["note"]
    text: LayerText


class HintsLayer(Advice):
    """Explains the tools' parameters, and how to correct each error."""

    kind: Literal["hints"]
    parameters: bool = True
    repairs: bool = True


class VariantLayer(_HelpingLayer):
    """Replaces the task by one from the environment with other options."""

    kind: Literal["variant"]
    options: dict[str, JsonValue] = Field(min_length=1)


class BlockLayer(_LayerBase):
    """Refuses matching actions as invalid."""

    kind: Literal["block"]
    contains: LayerText
    before_turn: Count | None = None
    message: LayerText = "That is not allowed here."


class ErrorsLayer(_LayerBase):
    """Makes actions fail at random."""

    kind: Literal["errors"]
    rate: Annotated[float, Field(gt=0, lt=1)] = 0.1
    tools: tuple[str, ...] = ()
    message: LayerText = "The tool failed. Try again."


class LinkLayer(_LayerBase):
    """Continues the episode with a second task."""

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
