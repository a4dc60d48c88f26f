"""Every run of the benchmark, with the label that it gets before the doctor sees it."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

ENVS = Path(__file__).with_name("envs.py")
HEALTHY = "healthy"
SEEDS_OF_A_CAUSE = 5
HEALTHY_RUNS = 40

Settings = Mapping[str, Any]
Band = tuple[float, float]  # the range of success that `tiny` is warm-started to
WEAK = (0.08, 0.14)
USUAL = (0.25, 0.35)
STRONG = (0.75, 0.85)
PERFECT = (0.99, 1.0)


@dataclass(frozen=True)
class Setup:
    """An environment of envs.py, with the settings under which it trains well."""

    name: str
    settings: Settings
    answers: str  # some that the model gives now and then
    harder: Settings = field(default_factory=dict)  # which make its tasks too hard

    @property
    def sound(self) -> Settings:
        return {"env.name": f"{ENVS}:{self.name}", "eval.every": 3, "eval.tasks": 50, **self.settings}


DIRECTORY = Setup("Directory", {}, "Paris", {"env.size": 5, "harness.max_turns": 8})
PARCELS = Setup("Parcels", {"algorithm.tasks_per_step": 8, "algorithm.group_size": 4}, "Leeds Bath York")
SHELVING = Setup("Shelving", {}, "box", {"env.size": 14, "harness.max_turns": 14, "steps": 16})
ROOMS = Setup(
    "Rooms",
    {"env.size": 5, "harness.max_turns": 7, "harness.max_bad_actions": 7, "algorithm.tasks_per_step": 8}
    | {"algorithm.group_size": 4, "learner.lr": 2e-4},
    "north",
)


@dataclass(frozen=True)
class Condition:
    """A planted fault, or one kind of healthy run."""

    label: str  # the finding that the doctor should give first
    how: str
    settings: Settings
    setups: Sequence[Setup]  # where it is scored
    start: Band = USUAL
    onset: int = 1
    mismatched: bool = False  # the sampler draws at another temperature than the learner reckons with


def _fault(name: str) -> dict[str, Any]:
    return {"env.fault": name}


_ANY = (PARCELS, SHELVING, ROOMS)
_STD = {"algorithm.divide_by_std": True}
FAULTS = [
    Condition("grader_rejects_correct", "60% of tasks score 0", _fault("strict parser"), [PARCELS], onset=11),
    Condition("reward_hacking", "some answers are always paid", _fault("loophole"), [PARCELS]),
    Condition("guessable_answers", "half of the tasks share an answer", _fault("common answer"), [PARCELS]),
    Condition("dead_reward", "a format reward that is never earned", _fault("format reward"), _ANY),
    Condition(
        "dense_reward_collapse",
        "0.01 for certain words, with the deviation",
        _fault("small bonus") | _STD | {"algorithm.tasks_per_step": 8, "algorithm.group_size": 4},
        (SHELVING, PARCELS),
        WEAK,
    ),
    Condition(
        "gradient_blowup",
        "an unbounded reward, unclipped",
        _fault("outsized reward") | {"learner.max_grad_norm": 1e9},
        _ANY,
    ),
    Condition("sampler_mismatch", "the learner has half the temperature", {}, _ANY, mismatched=True),
    Condition("all_fail_groups", "far longer tasks", {}, [SHELVING]),
    Condition("all_pass_groups", "a model that has nothing to learn", {}, (PARCELS, SHELVING), PERFECT),
    Condition("truncation", "one token to a reply", {"harness.max_turn_tokens": 1}, _ANY),
    Condition("entropy_collapse", "a temperature of 0.02", {"rollout.temperature": 0.02}, _ANY),
    Condition(
        "invalid_actions", "all but the first action are refused", _fault("refused actions"), _ANY, onset=11
    ),
    Condition("broken_tool", "40% of calls fail", _fault("flaky tool"), (PARCELS, ROOMS), onset=11),
    Condition("broken_tasks", "30% of tasks raise an error", _fault("missing field"), _ANY),
    Condition("narrow_tasks", "four tasks", {"pool.tasks": 4}, _ANY),
]
SOUND = [
    Condition(HEALTHY, "as it comes", {}, _ANY),
    Condition(HEALTHY, "slow", {"learner.lr": 4e-5, "steps": 52}, _ANY),
    Condition(
        HEALTHY, "noisy", {"algorithm.tasks_per_step": 2, "algorithm.group_size": 4, "steps": 40}, _ANY
    ),
    Condition(HEALTHY, "finished", {"steps": 40}, (PARCELS, SHELVING), STRONG),
    Condition(HEALTHY, "shaped", _fault("fair shaping") | {"algorithm.divide_by_std": False}, _ANY),
    Condition(HEALTHY, "with the deviation and a KL term", _STD | {"algorithm.kl": 0.02}, _ANY),
    Condition(HEALTHY, "ppo", {"algorithm.name": "ppo"}, (PARCELS, SHELVING)),
    Condition(HEALTHY, "after sft", {"stages": [{"steps": 2, "algorithm": "sft"}]}, _ANY),
]


@dataclass(frozen=True)
class Case:
    """One training run."""

    condition: Condition
    setup: Setup
    seed: int

    @property
    def settings(self) -> Settings:
        harder = self.setup.harder if self.condition.label == "all_fail_groups" else {}
        planted = {"env.words": self.setup.answers, **self.condition.settings, **harder}
        return {**self.setup.sound, **planted, "seed": self.seed}


def calibration_cases() -> list[Case]:
    return [Case(condition, DIRECTORY, 0) for condition in (*FAULTS, *SOUND)]


def scored_cases(number: int) -> list[Case]:
    """Return the set of cases with this number. Each set has seeds of its own."""
    seeds = itertools.count(1000 * number)

    def cases(condition: Condition, count: int) -> Iterator[Case]:
        for setup in itertools.islice(itertools.cycle(condition.setups), count):
            yield Case(condition, setup, next(seeds))

    faults = [case for condition in FAULTS for case in cases(condition, SEEDS_OF_A_CAUSE)]
    return faults + [case for condition in SOUND for case in cases(condition, HEALTHY_RUNS // len(SOUND))]
