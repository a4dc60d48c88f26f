"""Which tasks are held out.

Every workspace shows the rest of the repository, so a held-out function is taken out of them all. That is
possible only if no other task runs it.
"""

from collections.abc import Sequence

from sapwood.core.digest import digest
from sapwood.core.task import Column, Split, Task
from sapwood.envs.datasets.duplicates import duplicate_clusters
from sapwood.envs.datasets.splits import quotas
from sapwood.forge.drafter import TaskDraft

_COLUMNS = [Column(name, identifies=True) for name in ("statement", "answer", "name")]


def assign_splits(drafts: Sequence[TaskDraft], seed: int) -> dict[str, Split]:
    """Give each task a split. Tasks with one name, or nearly the same statement or answer, stay together."""
    tasks = [_as_task(draft) for draft in drafts]
    run_by_others = _run_by_other_tasks(drafts)
    clusters = duplicate_clusters(tasks, _COLUMNS)
    shuffled_clusters = sorted(clusters, key=lambda members: digest(seed, tasks[members[0]].id))

    splits: dict[str, Split] = {task.id: "train" for task in tasks}
    training_count = len(drafts)
    vacancies = quotas(len(drafts))
    for members in shuffled_clusters:
        unfilled = [split for split, count in vacancies.items() if count > 0]
        if not unfilled:
            break
        would_empty_training = len(members) >= training_count
        if would_empty_training or any(drafts[index].unit.key in run_by_others for index in members):
            continue
        split = unfilled[0]
        vacancies[split] -= len(members)
        training_count -= len(members)
        splits |= {tasks[index].id: split for index in members}
    return splits


def _as_task(draft: TaskDraft) -> Task:
    unit = draft.unit
    return Task(unit.id, {"statement": draft.statement, "answer": unit.answer, "name": unit.name})


def _run_by_other_tasks(drafts: Sequence[TaskDraft]) -> set[str]:
    """Collect the keys of the functions that the tests of some other function call."""
    keys: set[str] = set()
    for draft in drafts:
        for case in draft.suite.tests:
            keys |= case.callees - {draft.unit.key}
    return keys
