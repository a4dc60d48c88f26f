"""The keys of `[algorithm]` that several methods read.

These are all among `BARE_OPTIONS`, so a piece asks for one by a parameter of its name. A new key would reach
a piece only through its `options`.
"""

from typing import Annotated, Literal

from pydantic import Field

from sapwood.config.base import Count, Decay, NonNegative, Positive, Share, Whole
from sapwood.config.pieces import Options

Singleton = Literal["zero", "raw"]


class SharedOptions(Options):
    refills: Whole = Field(
        default=3, description="The most further batches that are sampled to replace what was dropped."
    )
    max_group_size: Annotated[int, Field(ge=2, strict=True)] = Field(
        default=32, description="The most episodes of one task, for plans whose groups vary in size."
    )
    prediction_prompt: Annotated[str, Field(min_length=1)] = Field(
        default="Predict the result.",
        description="The prompt that asks the model for the result of an action.",
    )
    prediction_tokens: Count = Field(default=64, description="The most tokens in a predicted result.")
    shuffle_labels: bool = Field(
        default=False,
        description="A control that shuffles the labels. A gain that survives it does not come from them.",
    )

    divide_by_std: bool = Field(
        default=True,
        description="Whether advantages are divided by the group's standard deviation. If false, A = R - "
        "mean. `gigpo` and `tree` read it too.",
    )
    separate_channels: bool = Field(
        default=False,
        description="Normalise each reward channel by itself: A = z(success) + Σ w·z(channel), with the "
        "weights w of `env.channels`, and the population standard deviation for shaping.",
    )
    singleton: Singleton = Field(
        default="zero",
        description="The advantage in a group that failures have left with one episode: `zero`, or its "
        "`raw` reward as in verl.",
    )
    gamma: Share = Field(
        default=1.0,
        description="The discount factor. It applies per turn in `reinforce` and `gigpo`, and per token in "
        "`gae` and `spa`.",
    )
    lam: Share = Field(default=1.0, description="The λ of GAE.")
    whiten: bool = Field(
        default=True, description="Whether the batch's advantages are scaled to mean 0 and variance 1."
    )
    baseline_decay: Decay = Field(
        default=0.9, description="The decay of the running-mean baseline, per step."
    )
    invalid_penalty: NonNegative = Field(
        default=0.01,
        description="The penalty for a malformed or invalid turn, which lowers the reward and the return of "
        "that turn alone. With `per_episode`, `gigpo` lowers only the return.",
    )

    clip: Positive = Field(default=0.2, description="The ratio is clipped below at 1 minus this value.")
    clip_high: Positive | None = Field(
        default=None,
        description="The ratio is clipped above at 1 plus this value. By default it equals `clip`.",
    )
