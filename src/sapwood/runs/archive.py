"""archive.json: every candidate of a search, with its verdict. docs/evolve.md describes the format."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from sapwood.config.evolve import Strategy
from sapwood.config.loader import amended
from sapwood.config.settings import Recipe
from sapwood.core.usage import Usage
from sapwood.core.versioned import read_versioned
from sapwood.runs import atomic
from sapwood.runs.folder import RunFolder
from sapwood.runs.records import to_json
from sapwood.stats.gate import Decision, Measure, Verdict, floor_of
from sapwood.stats.intervals import span_of

FORMAT = 2
NAME = "archive.json"
RUN = "run"  # the folder in which an evolution trains or evaluates its winner
ROOT = 0  # the id of the recipe as it was given
_RANKING = "in the ranking"

Scores = list[float | None]  # of the tasks of one pair
Outcome = Verdict | Literal["invalid", "screened_out", "waiting", "untested", "kept", "dropped", "undone"]
FewShotExample = tuple[str, ...]  # an example, as `harness.worked` has it


def run_folder_in(folder: Path) -> Path:
    """Return the folder of an evolution's own run. Any other path comes back as it is."""
    is_evolution = (folder / NAME).is_file()
    if is_evolution and RunFolder(folder / RUN).has_episodes:
        return folder / RUN
    return folder


@dataclass
class ArmScores:
    """One arm's scores at the gate, pair by pair, or a harness's on the ranking tasks, with each try."""

    scores: list[Scores] = field(default_factory=list)
    rollouts: int = 0
    usage: Usage = field(default_factory=Usage)
    measure: Measure = "success"

    def add(
        self, scores: Sequence[Scores], rollouts: int, usage: Usage, measure: Measure = "success"
    ) -> None:
        if measure == "reward":
            self.measure = measure
        self.scores += scores
        self.rollouts += rollouts
        self.usage += usage

    @property
    def known(self) -> list[float]:
        """All its scores, without those of tasks that went unscored."""
        return [score for scores in self.scores for score in scores if score is not None]

    @property
    def floor(self) -> float:
        """What a collapsed run is taken to score."""
        return floor_of(self.known)

    @property
    def span(self) -> float:
        """The difference in score that stands for the whole range of success."""
        return span_of(self.known) if self.measure == "reward" and self.known else 1.0

    def mean(self, pairs: int) -> float | None:
        """Return the mean score in the first `pairs` pairs."""
        known = [score for scores in self.scores[:pairs] for score in scores if score is not None]
        return fmean(known) if known else None


@dataclass(frozen=True)
class Screening:
    """How the model fares under a candidate's layers, on development tasks."""

    success: float  # or by the round's measure, the total reward
    mixed: float  # the share of tasks at which it did better in some tries than in others
    episodes: int


@dataclass
class Candidate:
    """A change to a recipe that a search has tried, with its scores and its verdict."""

    id: int
    parent: int
    reason: str
    changes: dict[str, Any]  # to its parent's recipe, by dotted key
    verdict: Outcome
    problem: str | None = None  # why it did not reach the gate, or was undone
    screening: Screening | None = None
    decision: Decision | None = None
    score: float | None = None  # at the gate, or on the ranking tasks
    parent_score: float | None = None  # in the same pairs
    adopted: bool = False
    edit: str = ""  # its kind, which lessons are about
    drafting: Usage = field(default_factory=Usage)  # to propose and screen it
    testing: Usage = field(default_factory=Usage)
    measure: Measure = "success"  # of its scores
    watched: dict[int, float] = field(default_factory=dict)  # the run's validation score, by step


@dataclass
class Round:
    """One diagnosis, and the candidates that were proposed for it."""

    step: int  # whose weights they start from
    steps: int  # that each trains at the gate
    parent: int
    findings: list[str]
    success: float | None  # on the development tasks, without training layers
    rollouts: int  # before the gate
    candidates: list[Candidate]
    pairs: int = 0
    usage: Usage = field(default_factory=Usage)  # before the gate
    solved: list[FewShotExample] = field(default_factory=list)  # by the model, in its diagnosis
    strategy: Strategy | None = None  # if its candidates are ranked, and do not go to the gate
    meta: str | None = None  # what the meta level did before it
    measure: Measure = "success"  # of `success` and of its screenings

    @property
    def waiting(self) -> list[Candidate]:
        return [candidate for candidate in self.candidates if candidate.verdict == "waiting"]


@dataclass
class Archive:
    """The whole state of a search, from which it can be resumed."""

    format: int
    own_layers: int  # how many of a recipe's layers are the user's
    tasks: str = ""  # their digest
    rounds: list[Round] = field(default_factory=list)
    sheets: dict[str, ArmScores] = field(default_factory=dict)  # see `gate_scores` and `ranking_scores`
    grader: str | None = None  # the digest of the one that gave the gate's scores

    @classmethod
    def of(cls, folder: Path) -> "Archive | None":
        """Read the folder's archive, if it has one."""
        path = folder / NAME
        if not path.exists():
            return None
        return read_versioned(cls, path, FORMAT, "Restore it, or choose another --out.")

    def save(self, folder: Path) -> None:
        self.format = FORMAT
        atomic.write_text(folder / NAME, to_json(self))

    @property
    def candidates(self) -> list[Candidate]:
        return [candidate for search_round in self.rounds for candidate in search_round.candidates]

    @property
    def lineage(self) -> list[tuple[Round, Candidate]]:
        """The adopted candidates, each the child of the one before."""
        return [
            (search_round, candidate)
            for search_round in self.rounds
            for candidate in search_round.candidates
            if candidate.adopted
        ]

    @property
    def winner(self) -> int:
        """The id of the last adopted candidate."""
        return max((candidate.id for _, candidate in self.lineage), default=ROOT)

    @property
    def being_undone(self) -> list[tuple[Round, Candidate]]:
        """The adopted candidates that were seen to collapse, until the run has been rolled back."""
        return [
            (search_round, candidate)
            for search_round, candidate in self.lineage
            if candidate.verdict == "undone"
        ]

    @property
    def changes(self) -> dict[str, Any]:
        """The keys in which the winner differs from the recipe as it was given."""
        return {key: value for _, candidate in self.lineage for key, value in candidate.changes.items()}

    def applied_to(self, recipe: Recipe, before: Candidate | None = None) -> Recipe:
        """Return the recipe with the adopted changes, or with those that came `before` a candidate."""
        # One after the other, as they were tested: a new `algorithm.name` resets earlier options.
        for _, candidate in self.lineage:
            if candidate is before:
                break
            recipe = amended(recipe, candidate.changes)
        return recipe

    @property
    def rollouts(self) -> int:
        """How many episodes the search has played."""
        before_gate = sum(search_round.rollouts for search_round in self.rounds)
        return before_gate + sum(arm.rollouts for arm in self.sheets.values())

    @property
    def usage(self) -> Usage:
        """All the model calls of the search."""
        usages = [search_round.usage for search_round in self.rounds]
        usages += [arm.usage for arm in self.sheets.values()]
        return sum(usages, Usage())

    def switch_grader(self, grader: str) -> bool:
        """Record the grader's digest, and return whether any scores had to be forgotten.

        The gate must not compare the scores of two graders.
        """
        has_changed = self.grader not in (None, grader)
        self.grader = grader
        if not has_changed:
            return False
        stale = [arm for name, arm in self.sheets.items() if arm.scores and not name.endswith(_RANKING)]
        for arm in stale:
            arm.scores = []
            arm.measure = "success"
        return bool(stale)

    def ranking_scores(self, candidate: int, step: int) -> ArmScores:
        """Return a candidate's scores on the ranking tasks, with the weights of `step`, to read or add to."""
        return self.sheets.setdefault(f"{candidate} from {step} {_RANKING}", ArmScores())

    def gate_scores(self, candidate: int, step: int, steps: int) -> ArmScores:
        """Return a candidate's scores after `steps` of training from `step`, to read or add to.

        Later rounds that start from the same weights use them again.
        """
        return self.sheets.setdefault(f"{candidate} from {step} for {steps}", ArmScores())
