"""What has been seen of each possible source of success: a function, or a key that one returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from sapwood.core.episode import Failure
from sapwood.core.task import Task
from sapwood.envs.rewards.calibration import Calibration
from sapwood.envs.rewards.results import Values, Verdict


@dataclass(frozen=True)
class Scale:
    """What a wrong answer earns, and what a right one does."""

    wrong: float = 0.0
    right: float = 1.0


@dataclass
class Evidence:
    key_owners: dict[str, str] = field(default_factory=dict)  # the function that returns each key
    lowest: dict[str, float] = field(default_factory=dict)
    highest: dict[str, float] = field(default_factory=dict)
    marks: dict[str, set[float]] = field(default_factory=dict)  # those above 0, up to two
    accompanied: set[str] = field(default_factory=set)  # functions that have scored a reply with others
    skip_bad_replies: set[str] = field(default_factory=set)  # functions whose None depends on the reply
    # The rest is fixed by calibration, so that every evaluation of every run measures success alike.
    scales: dict[str, Scale] = field(default_factory=dict)
    blind: set[str] = field(default_factory=set)  # sources that pay a wrong answer as a right one

    def observe(self, tasks: Sequence[Task], verdicts: Sequence[Verdict]) -> None:
        scored: set[tuple[str, str]] = set()  # by function and task
        skipped: set[tuple[str, str]] = set()
        for task, verdict in zip(tasks, verdicts, strict=True):
            if not isinstance(verdict, Failure):
                self._observe_one(verdict)
                for function, value in verdict.items():
                    (skipped if value.reward is None else scored).add((function, task.id))
        self.skip_bad_replies.update(function for function, _ in scored & skipped)

    def learn_from(self, calibration: Calibration, *, reads_answer: bool) -> None:
        best = calibration.best
        verdicts = [*best.right, *best.wrong, *calibration.nonsense, *calibration.empty]
        rounds = len(verdicts) // len(calibration.tasks)
        self.observe([*calibration.tasks] * rounds, verdicts)
        for name in self.highest:
            right, wrong = _column(name, best.right), _column(name, best.wrong)
            told_apart = [task for task in right if right[task] > max(0.0, wrong.get(task, 0.0))]
            pays_wrong_answers = best.margin > 0 and any(mark > 0 for mark in wrong.values())
            if best.margin > 0 and told_apart:
                floor = min(wrong.get(task, 0.0) for task in told_apart)
                self.scales[name] = Scale(max(0.0, floor), min(right[task] for task in told_apart))
            elif pays_wrong_answers or (reads_answer and _pays_for_any_words(name, calibration)):
                self.blind.add(name)

    def _observe_one(self, values: Values) -> None:
        for name, number in numbers_of(values).items():
            self.lowest[name] = min(number, self.lowest.get(name, number))
            self.highest[name] = max(number, self.highest.get(name, number))
            marks = self.marks.setdefault(name, set())
            if number > 0 and len(marks) < 2:
                marks.add(number)
        for function, value in values.items():
            for key in _numeric(value.keys):
                self.key_owners.setdefault(key, function)
        if len(rewards := rewards_of(values)) > 1:
            self.accompanied.update(rewards)


def rewards_of(values: Values) -> dict[str, float]:
    return {name: value.reward for name, value in values.items() if value.reward is not None}


def numbers_of(values: Values) -> dict[str, float]:
    """Of every possible source. A function wins over a key of its name."""
    numbers: dict[str, float] = {}
    for value in values.values():
        numbers = _numeric(value.keys) | numbers
    return numbers | rewards_of(values)


def _numeric(keys: Mapping[str, object]) -> dict[str, float]:
    return {key: float(value) for key, value in keys.items() if isinstance(value, int | float)}


def _column(name: str, verdicts: Sequence[Verdict]) -> dict[int, float]:
    """One source's numbers, by the place of the task."""
    rows = ({} if isinstance(verdict, Failure) else numbers_of(verdict) for verdict in verdicts)
    return {place: row[name] for place, row in enumerate(rows) if name in row}


def _pays_for_any_words(name: str, calibration: Calibration) -> bool:
    """Then its 1 is a low mark. One that pays for an empty reply too is broken, which `check` must see."""
    for_wrong = min(_column(name, calibration.best.wrong).values(), default=0.0)
    for_nonsense = min(_column(name, calibration.nonsense).values(), default=0.0)
    for_nothing = max(_column(name, calibration.empty).values(), default=0.0)
    return for_wrong >= 1 and for_nonsense >= 1 and for_nothing < 1
