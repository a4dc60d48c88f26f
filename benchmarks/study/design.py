"""What a study is, and what it records."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.study.rivals import Rival
from sapwood import Episode
from sapwood.runs.folder import RunFolder

Settings = Mapping[str, Any]  # a recipe's, by dotted key
StepMetrics = Sequence[Mapping[str, Any]]  # each step's metrics, and the `clock` at its end

FORMAT = 1
TASKS = Path(__file__).with_name("tasks.py")
LATENCY = Path(__file__).with_name("latency.py")
PLACEBO = Path(__file__).with_name("placebo.py")
DIARIES = Path(__file__).with_name("diaries.py")
LENDING = Path(__file__).with_name("lending.py")
OWN_CODE = (TASKS, LATENCY, PLACEBO, DIARIES, LENDING)
TUNING_SEEDS = (100, 101)
TINY = {"model.name": "tiny"}
TRAINING = {"Training success": "channel/success"}


def rates(*values: float) -> list[Settings]:
    return [{"learner.lr": value} for value in values]


def algorithm(**settings: object) -> Settings:
    return {f"algorithm.{key}": value for key, value in settings.items()}


def evolves(settings: Settings) -> bool:
    return "evolve.proposer" in settings


@dataclass(frozen=True)
class Headline:
    """What a study is about, if that is not held-out success."""

    title: str
    before_and_after: Callable[[RunFolder], tuple[float, float]]
    lower_is_better: bool = False


@dataclass(frozen=True)
class Study:
    name: str
    recipe: str
    settings: Settings
    arms: Mapping[str, Settings]  # one that names an `evolve.proposer` is evolved
    baseline: str | None  # the arm that the others are paired with; by default the floor
    grid: Sequence[Settings] = ()  # each arm gets the best of these on the dev tasks, in `TUNING_SEEDS`
    seeds: range = range(8)
    start: partial[str] | None = None  # makes the model that all arms begin with
    teachers: Mapping[str, partial[str]] = field(default_factory=dict)  # makes an arm's `algorithm.teacher`
    measures: Mapping[str, Callable[[Sequence[Episode]], float]] = field(default_factory=dict)  # held out
    curves: Mapping[str, str] = field(default_factory=dict)  # metrics, by the title of their plot
    totals: Mapping[str, Callable[[StepMetrics], float]] = field(default_factory=dict)
    frozen: bool = False  # no arm is trained
    rivals: Mapping[str, Rival] = field(default_factory=dict)  # what evolves an arm's harness, in our place
    headline: Headline | None = None
    findings: Sequence[str] = ()  # the share of runs in which the doctor names each is a measure

    @property
    def title(self) -> str:
        return self.headline.title if self.headline else "Held-out success"

    @property
    def searches(self) -> bool:
        return bool(self.rivals) or any(map(evolves, self.arms.values()))


@dataclass(frozen=True)
class Run:
    arm: str
    seed: int
    tuned: dict[str, Any]  # its entry of the grid
    digest: str  # of all its settings: a run that no longer has the study's is made again
    before: float
    after: float
    measures: dict[str, float]
    curves: dict[str, list[float | None]]
    episodes: int
    tokens: int
    changes: dict[str, Any] = field(default_factory=dict)  # that a search made


@dataclass
class Results:
    format: int = FORMAT
    floors: dict[str, float] = field(default_factory=dict)
    tuning: list[Run] = field(default_factory=list)
    runs: list[Run] = field(default_factory=list)
