"""How each task has fared."""

from collections import Counter
from dataclasses import dataclass, field

from sapwood.core.errors import Part
from sapwood.core.finding import Example
from sapwood.doctor.tallies.common import MAX_KEYS, example, opening_of
from sapwood.logs.records import Rollout

MAX_HARNESSES = 20
MAX_ERRORS = 1000


@dataclass(slots=True)
class TaskRecord:
    first_step: int | None
    last_step: int | None
    visits: int = 1  # the steps that it came in
    scored: int = 0
    unscored: int = 0
    success: float = 0.0  # summed
    example: Example | None = None  # once it has never been solved for long


@dataclass
class Tasks:
    records: dict[str, TaskRecord] = field(default_factory=dict)
    errors: Counter[tuple[Part, str]] = field(default_factory=Counter)  # why episodes went unscored
    raised: int = 0  # episodes that the verifier raised on
    by_harness: dict[str, dict[str, tuple[float, int]]] = field(default_factory=dict)  # sums, by task

    def add(self, rollout: Rollout) -> None:
        if failure := rollout.failure:
            self.raised += failure.is_of_reply
            error = (failure.part, opening_of(failure.summary))
            if error in self.errors or len(self.errors) < MAX_ERRORS:
                self.errors[error] += 1
        if (record := self.records.get(rollout.task)) is None:
            if len(self.records) == MAX_KEYS:
                return
            record = self.records[rollout.task] = TaskRecord(rollout.step, rollout.step)
        record.visits += rollout.step != record.last_step
        record.last_step = rollout.step
        record.unscored += rollout.is_unscored
        record.scored += not rollout.is_unscored
        if rollout.success is None:
            return
        record.success += rollout.success
        if record.visits > 1 and not (record.success or record.example):
            record.example = example(rollout)
        if rollout.harness and (rollout.harness in self.by_harness or len(self.by_harness) < MAX_HARNESSES):
            sums = self.by_harness.setdefault(rollout.harness, {})
            total, count = sums.get(rollout.task, (0.0, 0))
            sums[rollout.task] = (total + rollout.success, count + 1)
