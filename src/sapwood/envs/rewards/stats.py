"""What has been seen of each possible source of success: a function, or a key that one returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from sapwood.core.episode import Failure
from sapwood.core.task import Task
from sapwood.envs.rewards.calibration import Calibration
from sapwood.envs.rewards.results import ReplyResult, RewardValues


@dataclass(frozen=True)
class Scale:
    """What a wrong answer earns, and what a right one does."""

    wrong: float = 0.0
    right: float = 1.0


@dataclass
class RewardStats:
    """The range and the behaviour of each source, from calibration and from the replies scored since."""

    key_owners: dict[str, str] = field(default_factory=dict)  # the function that returns each key
    lowest: dict[str, float] = field(default_factory=dict)
    highest: dict[str, float] = field(default_factory=dict)
    positive_values: dict[str, set[float]] = field(default_factory=dict)  # up to two different ones
    scored_with_others: set[str] = field(default_factory=set)  # functions that were not alone on some reply
    skip_bad_replies: set[str] = field(default_factory=set)  # functions whose None depends on the reply
    # The rest is fixed by calibration, so that every evaluation of every run measures success alike.
    scales: dict[str, Scale] = field(default_factory=dict)
    pay_wrong_answers: set[str] = field(default_factory=set)  # sources that pay them as right ones

    def observe(self, tasks: Sequence[Task], results: Sequence[ReplyResult]) -> None:
        """Take in the results of some replies, each with its task."""
        scored: set[tuple[str, str]] = set()  # by function and task
        skipped: set[tuple[str, str]] = set()
        for task, result in zip(tasks, results, strict=True):
            if isinstance(result, Failure):
                continue
            self._observe_values(result)
            for function, value in result.items():
                if value.reward is None:
                    skipped.add((function, task.id))
                else:
                    scored.add((function, task.id))
        # A function that both scored and skipped one task goes by the reply, and not by the kind of task.
        self.skip_bad_replies.update(function for function, _ in scored & skipped)

    def learn_from(self, calibration: Calibration, *, reads_answer: bool) -> None:
        """Fix the scale of each source that tells right from wrong, and note those that do not."""
        best = calibration.best
        results = [*best.right, *best.wrong, *calibration.nonsense, *calibration.empty]
        rounds = len(results) // len(calibration.tasks)
        # Each of those lists has one result for each task, in the same order.
        self.observe([*calibration.tasks] * rounds, results)
        for source in self.highest:
            right = _numbers_by_task(source, best.right)
            wrong = _numbers_by_task(source, best.wrong)
            told_apart = [task for task in right if right[task] > max(0.0, wrong.get(task, 0.0))]
            pays_wrong_answer = best.margin > 0 and any(number > 0 for number in wrong.values())
            if best.margin > 0 and told_apart:
                lowest_wrong = min(wrong.get(task, 0.0) for task in told_apart)
                lowest_right = min(right[task] for task in told_apart)
                self.scales[source] = Scale(wrong=max(0.0, lowest_wrong), right=lowest_right)
            elif pays_wrong_answer or (reads_answer and _pays_for_any_words(source, calibration)):
                self.pay_wrong_answers.add(source)

    def _observe_values(self, values: RewardValues) -> None:
        for source, number in numbers_of(values).items():
            self.lowest[source] = min(number, self.lowest.get(source, number))
            self.highest[source] = max(number, self.highest.get(source, number))
            positive_values = self.positive_values.setdefault(source, set())
            if number > 0 and len(positive_values) < 2:
                positive_values.add(number)
        for function, value in values.items():
            for key in _numeric(value.keys):
                self.key_owners.setdefault(key, function)
        rewards = rewards_of(values)
        if len(rewards) > 1:
            self.scored_with_others.update(rewards)


def rewards_of(values: RewardValues) -> dict[str, float]:
    """The reward of each function that applied to the reply."""
    return {name: value.reward for name, value in values.items() if value.reward is not None}


def numbers_of(values: RewardValues) -> dict[str, float]:
    """The number of every possible source. A function wins over a key of its name."""
    numbers: dict[str, float] = {}
    for value in values.values():
        numbers = _numeric(value.keys) | numbers
    return numbers | rewards_of(values)


def _numeric(keys: Mapping[str, object]) -> dict[str, float]:
    return {key: float(value) for key, value in keys.items() if isinstance(value, int | float)}


def _numbers_by_task(source: str, results: Sequence[ReplyResult]) -> dict[int, float]:
    """One source's numbers, by the position of the task."""
    rows = ({} if isinstance(result, Failure) else numbers_of(result) for result in results)
    return {position: row[source] for position, row in enumerate(rows) if source in row}


def _pays_for_any_words(source: str, calibration: Calibration) -> bool:
    """Whether the source gives 1 or more to any reply that is not empty, so that 1 is no success."""
    # One that pays for an empty reply too is broken, which `check` must see.
    for_wrong = min(_numbers_by_task(source, calibration.best.wrong).values(), default=0.0)
    for_nonsense = min(_numbers_by_task(source, calibration.nonsense).values(), default=0.0)
    for_nothing = max(_numbers_by_task(source, calibration.empty).values(), default=0.0)
    return for_wrong >= 1 and for_nonsense >= 1 and for_nothing < 1
