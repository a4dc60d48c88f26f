"""`[evolve]` and `[bench]`. See docs/evolve.md."""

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

    proposer: str = Field(
        default="rules",
        description="What proposes the changes: `rules`, `envrigger`, `envgen`, `model`, `hsi`, "
        "`echoverse`, or `file.py:name`.",
    )
    model: ModelSettings | None = Field(
        default=None,
        description="The proposer's language model: a name, or the keys of `[model]`, such as `url`.",
    )
    reply_tokens: Count = Field(
        default=160,
        description="The most tokens in one of its replies, which are sampled at a temperature of 0.7. "
        "Raise it for code, or for a model that reasons.",
    )
    frozen: bool = Field(
        default=False,
        description="Train nothing, so that a pair is a task and the model may be an endpoint. Only "
        "settings can win then.",
    )
    rollouts: Count = Field(
        default=30_000,
        description="The budget of all searches, apart from the run's own steps. A gate that does not fit "
        "gets fewer pairs, down to 3 seeds or 20 tasks, and then fewer candidates. The last round can "
        "exceed it with asynchronous training, a plan that samples extra episodes, or a proposed `[pool]`.",
    )
    every: Whole = Field(
        default=0,
        description="The number of steps between searches. With 0, there is only a search at the start.",
    )
    rounds: Count = Field(default=2, description="The most rounds in a search.")
    proposals: Count = Field(default=12, description="The most proposals that a round considers.")
    candidates: Count = Field(default=2, description="The most candidates that a round takes to the gate.")
    steps: Whole | None = Field(
        default=None,
        description="How long each arm trains at the gate. By default it is the steps that are left, up to "
        "24. With 0, only the harness evolves.",
    )
    pairs: Annotated[int, Field(ge=2, strict=True)] | None = Field(
        default=None,
        description="The most pairs for a candidate, unless the result is close. By default it is 6 seeds "
        "or 200 tasks. With 3 seeds, one that fails leaves the candidate `undecided`.",
    )
    tasks: Count = Field(default=16, description="The number of dev tasks in a diagnosis.")
    band: tuple[Share, Share] = Field(
        default=(0.1, 0.9),
        description="The range of success in which a task is neither too hard nor too easy.",
    )
    share: Annotated[float, Field(gt=0, le=1)] = Field(
        default=0.75, description="The share of groups that get a built-in proposer's layers."
    )
    variants: dict[str, Annotated[list[JsonValue], Field(min_length=1)]] = Field(
        default_factory=dict,
        description="The values that options of `[env]` may take in training, as in `{ hops = [1, 2] }`. "
        "There may be up to 32 combinations.",
    )
    spend: Positive | None = Field(
        default=None, description="The most money to spend on endpoints, by `model.prices`."
    )
    parts: tuple[str, ...] | None = Field(
        default=None,
        description="The keys of `[harness]` that a proposal may set. By default it may set all but those "
        "of `harness.search`, which must be listed.",
    )
    code: bool = Field(
        default=False,
        description="Whether a proposal may set `harness.code`, which runs in the sandbox. Read a winner's "
        "code and its `observation_edits`, as they could do the model's work.",
    )
    parents: Parents | None = Field(
        default=None,
        description="How a parent is picked: by the best lower `bound`, from the `pareto` front as in GEPA, "
        "or the `newest` or the `first`. Without it there is no ranking, and each change must pass the gate "
        "by itself.",
    )
    caution: Caution = Field(
        default=0.5,
        description="The lower bound is the mean minus this many standard errors, taken over each task's "
        "`eval.samples` and then over the tasks.",
    )
    commits: Commits = Field(default=2, description="The most children that a round keeps.")
    margin: Margin = Field(
        default=0.0,
        description="The gain over its parent that a child must exceed at each look. At the first of "
        "several looks it need only reach it. Below 0, worse children go on too.",
    )
    meta: bool = Field(
        default=False,
        description="Let `evolve.model` set the four keys above after each round. Without a model or a "
        "valid reply, a rule does: after two rounds with no new best it changes to `pareto`, 5 commits and "
        "a margin of -0.1, and it changes back at a new best.",
    )
    ranking_tasks: Annotated[int, Field(ge=2, strict=True)] = Field(
        default=40, description="The number of tasks on which harnesses are ranked."
    )
    lessons: str | None = Field(
        default=None,
        description="The folder or the `lessons.json` of another search, whose lessons this one starts from.",
    )
    patches: tuple[Patch, ...] = Field(
        default=(), description="Your own repairs of a world, which are tested first."
    )
    scenario: Annotated[str, Field(min_length=1)] | None = Field(
        default=None, description="The subject of a new world for `evolve.model` to draft."
    )

    @model_validator(mode="after")
    def _check_band_and_variants(self) -> Self:
        if self.band[0] >= self.band[1]:
            raise ValueError("evolve.band is the lowest and then the highest success, as in [0.3, 0.7]")
        if math.prod(map(len, self.variants.values())) > MAX_VARIANTS:
            raise ValueError(f"evolve.variants may have {MAX_VARIANTS} combinations; list fewer values")
        return self

    @model_validator(mode="after")
    def _check_harness_search(self) -> Self:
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
                fix = suggest(part, HarnessSettings.model_fields).rstrip(".")
                raise ValueError(f"evolve.parts: [harness] has no {part}. {fix}")
        return self

    @model_validator(mode="after")
    def _check_world_repairs(self) -> Self:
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
        """Whether the search repairs a world, where others change layers, settings or the harness."""
        return self.proposer == "echoverse"

    @property
    def trains_at_the_gate(self) -> bool:
        return not self.frozen and self.steps != 0

    @property
    def strategy(self) -> Strategy | None:
        if not self.parents:
            return None
        return Strategy(**self.model_dump(include=set(Strategy.model_fields)))

    @property
    def combinations(self) -> list[dict[str, JsonValue]]:
        """Every combination of the values in `variants`."""
        if not self.variants:
            return []  # the product of no lists would be one empty combination
        chosen = itertools.product(*self.variants.values())
        return [dict(zip(self.variants, values, strict=True)) for values in chosen]


class BenchSettings(Settings):
    """With a `reference`, `sapwood evolve` scores the evolver."""

    reference: dict[str, JsonValue] | None = Field(
        default=None,
        description="The keys of a carefully written harness, which replace the recipe's in the reference. "
        "Setting it turns the benchmark on.",
    )
    evolver: str | None = Field(
        default=None,
        description="Your own evolver, as `file.py:name`. By default it is the search of `[evolve]`.",
    )
    tasks: Annotated[int, Field(ge=8, strict=True)] = Field(
        default=200, description="The number of held-out tasks in the survey."
    )
    harnesses: Annotated[int, Field(ge=3, strict=True)] = Field(
        default=12, description="The number of harnesses in the survey."
    )
    keep: Annotated[float, Field(gt=0, le=1)] = Field(
        default=0.75, description="The share of each difficulty stratum that is kept."
    )
    visible: Annotated[float, Field(gt=0, lt=1)] = Field(
        default=0.5, description="The share of the kept tasks that the evolver may see."
    )
    repeats: Annotated[int, Field(ge=2, strict=True)] = Field(
        default=3, description="The number of seeds that measure the noise."
    )

    @model_validator(mode="after")
    def _check_the_reference(self) -> Self:
        if self.reference is None and self.model_dump(exclude_defaults=True):
            raise ValueError("[bench] compares with a harness of your own; give its keys in bench.reference")
        if self.evolver is not None and not is_user_code(self.evolver):
            raise ValueError("bench.evolver names a function, as in mine.py:evolve")
        return self
