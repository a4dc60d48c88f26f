"""`[evolve]` and `[bench]`. docs/evolve.md, and the pages that it links to, explain them."""

import itertools
import math
from typing import Annotated, Literal, Self

from pydantic import Field, JsonValue, model_validator

from sapwood.config.base import Count, Positive, Settings, Share, Whole, is_user_code
from sapwood.config.harness import HarnessSettings
from sapwood.config.models import ModelSettings
from sapwood.config.patches import Patch
from sapwood.core.errors import suggest

MAX_VARIANTS = 32

Parents = Literal["bound", "pareto", "newest", "first"]
Caution = Annotated[float, Field(ge=0, le=3)]
Commits = Annotated[int, Field(ge=1, le=5, strict=True)]
Margin = Annotated[float, Field(ge=-1, le=0.25)]


class Strategy(Settings):
    """How parents and commits are chosen. It is all that the meta level may edit."""

    parents: Parents
    caution: Caution
    commits: Commits
    margin: Margin


class EvolveSettings(Settings):
    """The search of `sapwood evolve`, and of `sapwood train --heal`."""

    proposer: str = "rules"
    model: ModelSettings | None = None
    reply_tokens: Count = 160
    frozen: bool = False
    rollouts: Count = 30_000
    every: Whole = 0
    rounds: Count = 2
    proposals: Count = 12
    candidates: Count = 2
    steps: Whole | None = None
    pairs: Annotated[int, Field(ge=2, strict=True)] | None = None
    tasks: Count = 16
    band: tuple[Share, Share] = (0.1, 0.9)
    share: Annotated[float, Field(gt=0, le=1)] = 0.75
    variants: dict[str, Annotated[list[JsonValue], Field(min_length=1)]] = Field(default_factory=dict)
    spend: Positive | None = None
    parts: tuple[str, ...] | None = None
    code: bool = False
    parents: Parents | None = None
    caution: Caution = 0.5
    commits: Commits = 2
    margin: Margin = 0.0
    meta: bool = False
    ranking_tasks: Annotated[int, Field(ge=2, strict=True)] = 40
    lessons: str | None = None
    patches: tuple[Patch, ...] = ()
    scenario: Annotated[str, Field(min_length=1)] | None = None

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
        if not self.trains_at_the_gate and self.proposer in ("model", "envgen"):
            mend = "leave evolve.frozen out" if self.frozen else "raise evolve.steps"
            raise ValueError(f"{self.proposer} proposes layers, which only train; {mend}")
        if math.prod(map(len, self.variants.values())) > MAX_VARIANTS:
            raise ValueError(f"evolve.variants may have {MAX_VARIANTS} combinations; list fewer values")
        return self

    @model_validator(mode="after")
    def _rank_only_harnesses(self) -> Self:
        if self.parents and self.trains_at_the_gate:
            raise ValueError(
                "evolve.parents chooses among harnesses; "
                "set evolve.frozen=true, or to train as well, evolve.steps=0"
            )
        if self.meta and not self.parents:
            raise ValueError(
                "evolve.meta edits how parents are chosen; set evolve.parents=bound to start from"
            )
        for part in self.parts or ():
            if part not in HarnessSettings.model_fields:
                mend = suggest(part, HarnessSettings.model_fields).rstrip(".")
                raise ValueError(f"evolve.parts: [harness] has no {part}. {mend}")
        return self

    @model_validator(mode="after")
    def _patch_only_worlds(self) -> Self:
        if (self.patches or self.scenario) and not self.repairs:
            raise ValueError(
                "evolve.patches and evolve.scenario are for a world; set evolve.proposer=echoverse"
            )
        if self.scenario and not self.model:
            raise ValueError("evolve.scenario is for a language model to draft; set evolve.model")
        if self.repairs and (self.parents or self.variants):
            raise ValueError("echoverse changes only the world; leave out evolve.parents and evolve.variants")
        return self

    @property
    def repairs(self) -> bool:
        return self.proposer == "echoverse"

    @property
    def trains_at_the_gate(self) -> bool:
        return not self.frozen and self.steps != 0

    @property
    def strategy(self) -> Strategy | None:
        return Strategy(**self.model_dump(include=set(Strategy.model_fields))) if self.parents else None

    @property
    def combinations(self) -> list[dict[str, JsonValue]]:
        """Of the `variants`."""
        chosen = itertools.product(*self.variants.values()) if self.variants else ()
        return [dict(zip(self.variants, values, strict=True)) for values in chosen]


class BenchSettings(Settings):
    """With a `reference`, `sapwood evolve` scores the evolver."""

    reference: dict[str, JsonValue] | None = None
    evolver: str | None = None
    tasks: Annotated[int, Field(ge=8, strict=True)] = 200
    harnesses: Annotated[int, Field(ge=3, strict=True)] = 12
    keep: Annotated[float, Field(gt=0, le=1)] = 0.75
    visible: Annotated[float, Field(gt=0, lt=1)] = 0.5
    repeats: Annotated[int, Field(ge=2, strict=True)] = 3

    @model_validator(mode="after")
    def _have_a_reference(self) -> Self:
        if self.reference is None and self.model_dump(exclude_defaults=True):
            raise ValueError("[bench] compares with a harness of your own; give its keys in bench.reference")
        if self.evolver is not None and not is_user_code(self.evolver):
            raise ValueError("bench.evolver names a function, as in mine.py:evolve")
        return self
