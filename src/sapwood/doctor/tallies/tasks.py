"""The tally of how each task has fared."""

from collections import Counter
from dataclasses import dataclass, field

from sapwood.core.errors import Part
from sapwood.core.finding import Example
from sapwood.doctor.tallies.examples import example, start_of
from sapwood.logs.records import Rollout

MAX_TASKS = 100_000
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
    example: Example | None = None  # kept if it is still unsolved on a second visit


@dataclass
class TaskTally:
    """The successes and errors of each task."""

    records: dict[str, TaskRecord] = field(default_factory=dict)
    errors: Counter[tuple[Part, str]] = field(default_factory=Counter)  # why episodes went unscored
    verifier_errors: int = 0  # episodes that the verifier raised on
    # By harness and then by task: the summed success, and the count of episodes.
    by_harness: dict[str, dict[str, tuple[float, int]]] = field(default_factory=dict)

    def add(self, rollout: Rollout) -> None:
        if rollout.failure:
            if rollout.failure.is_of_reply:
                self.verifier_errors += 1
            error = (rollout.failure.part, start_of(rollout.failure.summary))
            if error in self.errors or len(self.errors) < MAX_ERRORS:
                self.errors[error] += 1
        if rollout.task not in self.records:
            if len(self.records) == MAX_TASKS:
                return
            self.records[rollout.task] = TaskRecord(first_step=rollout.step, last_step=rollout.step)
        record = self.records[rollout.task]
        if rollout.step != record.last_step:
            record.visits += 1
            record.last_step = rollout.step
        if rollout.is_unscored:
            record.unscored += 1
        else:
            record.scored += 1
        if rollout.success is None:
            return
        record.success += rollout.success
        if record.visits > 1 and not (record.success or record.example):
            record.example = example(rollout)
        if rollout.harness and (rollout.harness in self.by_harness or len(self.by_harness) < MAX_HARNESSES):
            sums = self.by_harness.setdefault(rollout.harness, {})
            total, count = sums.get(rollout.task, (0.0, 0))
            sums[rollout.task] = (total + rollout.success, count + 1)
