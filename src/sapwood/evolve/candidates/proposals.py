"""What a proposer is shown, and what it gives."""

import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from sapwood.config.base import replace_keys
from sapwood.config.evolve import BenchSettings
from sapwood.config.secrets import without_secrets
from sapwood.config.settings import Recipe
from sapwood.core.env import Tool
from sapwood.core.episode import Episode
from sapwood.core.finding import Finding
from sapwood.core.message import Message
from sapwood.core.task import Task
from sapwood.evolve.experiments.outcomes import mean_outcome, measure_of
from sapwood.rollout.task_order import group_by_id
from sapwood.runs.archive import Candidate, FewShotExample
from sapwood.runs.lessons import EditGain
from sapwood.stats.gate import Measure

Layers = Sequence[Mapping[str, Any]]  # as they are written in a recipe
AskModel = Callable[[Sequence[Sequence[Message]]], list[str]]  # gives a reply to each conversation


@dataclass(frozen=True)
class Proposal:
    """A change to the recipe that a proposer wants to have tested.

    `layers` take the place of those that earlier winners added. `settings` are by dotted key.
    """

    reason: str
    layers: Layers | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    tasks: Sequence[Task] = ()  # the evidence's tasks that the layers are screened on; by default all
    edit: str = ""  # a name for its kind, under which its gain is kept as a lesson

    def __post_init__(self) -> None:
        if not (isinstance(self.tasks, Sequence) and all(isinstance(task, Task) for task in self.tasks)):
            raise TypeError("a proposal's tasks are a list of the evidence's Task objects")


@dataclass(frozen=True)
class UnreadableReply:
    """A model's reply that holds no proposal. It is archived as an invalid candidate."""

    text: str
    problem: str
    edit: str = ""


@dataclass(frozen=True)
class Evidence:
    """What a proposer is shown: the model's episodes on development tasks, and the doctor's findings.

    It is about one environment, which in a mix is the weakest. Nothing here leads to a validation or test
    task.
    """

    recipe: Recipe
    step: int
    findings: Sequence[Finding]
    episodes: Sequence[Episode]  # of the model as it is, without training layers
    instructions: str
    tools: Sequence[Tool]
    moves: int  # in the longest reference solution of those tasks; 0 if they have none
    tried: Sequence[Candidate]  # the candidates so far from these weights
    try_out: Callable[[Layers, Sequence[Task]], list[Episode]]  # counts towards the budget
    ask: AskModel  # asks `evolve.model`
    rng: random.Random
    solved: Sequence[FewShotExample]  # the model's own successes so far, unless it trains at the gate
    lessons: Sequence[EditGain]
    lists_actions: bool  # whether the environment lists its allowed actions

    @property
    def may_replay(self) -> bool:
        """Whether a layer may make moves of its own accord, which an irreversible tool rules out."""
        return not any(tool.irreversible for tool in self.tools)

    @property
    def measure(self) -> Measure:
        """Whether the search goes by success or by the total reward."""
        return measure_of(self.episodes)

    @property
    def rates(self) -> list[tuple[Task, float]]:
        """Each task, with the model's mean at it by `measure`."""
        groups = group_by_id(episode for episode in self.episodes if episode.score)
        return [(group.episodes[0].task, mean_outcome(group.episodes)) for group in groups]


Proposer = Callable[[Evidence], Iterable[Proposal | UnreadableReply]]


def visible_recipe(recipe: Recipe) -> Recipe:
    """Hide from a proposer the secrets, a benchmark's reference harness, and the file of its hidden tasks."""
    return without_secrets(replace_keys(recipe, {"bench": BenchSettings(), "env.splits": None}))
