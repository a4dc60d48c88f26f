"""A preset: the values that an `algorithm.name` stands for."""

from collections.abc import Mapping, Sequence
from typing import Any


class Preset:
    """The keys of `[algorithm]` that a name stands for. A piece is given as its function or by its name.

    `critic` holds keys of `[critic]`, and `stages` the stages of a recipe that lists none. `keeps` names
    built-in keys that a recipe keeps when it changes to this preset, as `sft` keeps `demonstrations`.
    `if_given` maps a key to further keys, which apply only if the recipe sets it: given `demonstrations`,
    `dpo` changes its plan.
    """

    def __init__(
        self,
        name: str,
        *,
        critic: Mapping[str, Any] | None = None,
        stages: Sequence[Mapping[str, Any]] = (),
        keeps: Sequence[str] = (),
        if_given: Mapping[str, Mapping[str, Any]] | None = None,
        **keys: Any,
    ) -> None:
        self.name = name
        self.keys = keys
        self.critic = critic or {}
        self.stages = stages
        self.keeps = keeps
        self.if_given = if_given or {}
