"""Which tasks are held out.

Every workspace shows the rest of the repository, so a held-out function is taken out of them all. That is
possible only if no other task runs it.
"""

from collections.abc import Sequence

from sapwood.core.digest import digest
from sapwood.core.task import Column, Split, Task
from sapwood.envs.datasets.duplicates import duplicate_clusters
from sapwood.envs.datasets.splits import quotas
from sapwood.forge.drafting import Draft

_COLUMNS = [Column(name, identifies=True) for name in ("statement", "answer", "name")]


def hold_out(drafts: Sequence[Draft], seed: int) -> dict[str, Split]:
    """Tasks stay together if they have one name, or nearly the same statement or answer."""
    needed = {key for d in drafts for case in d.exam.tests for key in case.callees if key != d.unit.key}
    tasks = [
        Task(d.unit.id, {"statement": d.statement, "answer": d.unit.answer, "name": d.unit.name})
        for d in drafts
    ]
    owed = quotas(len(drafts))
    splits: dict[str, Split] = {task.id: "train" for task in tasks}
    training = len(drafts)
    for members in sorted(
        duplicate_clusters(tasks, _COLUMNS), key=lambda group: digest(seed, tasks[group[0]].id)
    ):
        is_free = len(members) < training and all(drafts[index].unit.key not in needed for index in members)
        if is_free and (split := next((name for name in owed if owed[name] > 0), None)):
            owed[split] -= len(members)
            training -= len(members)
            splits |= {tasks[index].id: split for index in members}
    return splits
