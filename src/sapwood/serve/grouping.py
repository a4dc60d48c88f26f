"""Outside agents' episodes into groups, and groups into steps.

A group goes on without members that stay silent. One that comes back is trained in a later step, against the
rewards of that group. So a wrong guess about who has vanished costs no episode.
"""

import itertools
import logging
import time
from collections.abc import Container
from dataclasses import replace

from sapwood.core.episode import Episode, Failure, Group
from sapwood.serve.patience import Patience
from sapwood.serve.visits import Seating, Visit, untrained
from sapwood.train.buffer import RolloutBatch, RolloutBuffer

log = logging.getLogger(__name__)

_ABSENT = Failure("harness", "its client was silent, so its group went on without it (serve.patience)")


class Grouping:
    """An episode joins its task's group when it begins, so that being quick earns no place."""

    def __init__(self, backlog: RolloutBuffer, patience: Patience) -> None:
        self.backlog, self._patience = backlog, patience
        self.filling: dict[str, Seating] = {}  # by task: the group with free seats
        self._waiting: dict[str, Seating] = {}  # by id, oldest first: all that are not handed in
        self._short: dict[str, Seating] = {}  # by task: the last group that was overdue
        self._late: list[RolloutBatch] = []
        self._numbers = itertools.count()
        self._useless_in_a_row = 0
        self._told_of_absence = False

    def seat(self, task: str, size: int, step: int) -> tuple[Seating, str]:
        """The group, and the episode's id in it."""
        if (group := self.filling.get(task)) is None:
            group = Seating(f"{step}.{next(self._numbers)}", task, size, self._patience.now)
            self.filling[task] = self._waiting[group.id] = group
        name = f"{group.id}.{group.seated}"
        group.seated += 1
        if group.seated == group.size:
            del self.filling[task]
        return group, name

    def add(self, group: Seating, episode: Episode) -> None:
        """One that has closed."""
        if group.handed_in:
            self._add_late(group, episode)
            return
        group.episodes.append(replace(episode, group_id=group.id))
        group.active_at, group.touched = self._patience.now, time.monotonic()
        if not group.vacancies:
            self._hand_in(group)

    def take(self, count: int, connected: Container[Visit]) -> RolloutBatch | None:
        """A step's groups, if there are enough. None goes short unless that lets the step begin."""
        overdue = [group for group in self._waiting.values() if self._is_overdue(group, connected)]
        for group in overdue:
            if not group.handed_in:
                self._match(group)
        usable = [group for group in overdue if group.is_usable and not group.handed_in]
        if len(self.backlog) + len(usable) < count:
            return None
        for group in usable[:count]:
            self._hand_in(group)
        if (ready := len(self.backlog)) < count:  # some were too stale
            return None
        for haul in self._late:  # these come on top, so that a step still has its number of groups
            self.backlog.put(haul)
        self._late.clear()
        return self.backlog.take(count + len(self.backlog) - ready)

    def give_up(self, seconds: float) -> None:
        """On the groups that nobody plays in, and that nobody has joined for so long."""
        limit = time.monotonic() - seconds
        for group in list(self.filling.values()):
            if not group.playing and group.touched < limit:
                self._hand_in(group)
        for task, group in list(self._short.items()):
            if group.touched < limit:
                del self._short[task]

    def _is_overdue(self, group: Seating, connected: Container[Visit]) -> bool:
        has_run_out = self._patience.has_run_out
        if group.seated < group.size and not has_run_out(group.active_at):
            return False
        return all(
            not visit.being_served and has_run_out(visit.heard_at, connected=visit in connected)
            for visit in group.playing
        )

    def _match(self, overdue: Seating) -> None:
        """A replacement for a dead client, or one that was slow to start, has begun a group of its own."""
        earlier = self._short.get(overdue.task, overdue)
        if self._join(overdue, earlier):
            return
        self._short[overdue.task] = overdue
        if spare := self.filling.get(overdue.task):
            self._join(spare, overdue)

    def _join(self, spare: Seating, group: Seating) -> bool:
        """Move the episodes of `spare`, which are too few for a group, into the places that `group` lacks."""
        if spare is group or spare.playing or len(spare.episodes) > group.vacancies:
            return False
        if group.handed_in and spare.is_usable:  # by itself it counts towards a step
            return False
        self._close_seats(spare)
        for episode in spare.episodes:
            self.add(group, episode)
        return True

    def _close_seats(self, group: Seating) -> None:
        group.handed_in = True
        del self._waiting[group.id]
        if self.filling.get(group.task) is group:
            del self.filling[group.task]

    def _hand_in(self, group: Seating) -> None:
        self._close_seats(group)
        absent = [untrained(visit.episode(_ABSENT)) for visit in group.playing]
        episodes = sorted([*group.episodes, *absent], key=_seat_of)
        if not group.is_usable:
            self._drop(group, episodes)
            return
        self._useless_in_a_row = 0
        if (absent or group.vacancies) and not self._told_of_absence:
            self._told_of_absence = True
            log.warning(
                "A group of task %r goes on with %d of its %d episodes, as the others are silent "
                "(serve.patience). One that still ends is trained in a later step. Others are only counted.",
                group.task,
                len(group.episodes),
                group.size,
            )
        self.backlog.put(RolloutBatch(episodes, [Group(group.id, tuple(episodes))]))

    def _drop(self, group: Seating, episodes: list[Episode]) -> None:
        self.backlog.drop("unscored", len(episodes))
        self._useless_in_a_row += 1
        if self._useless_in_a_row.bit_count() == 1:  # ever more rarely
            failures = [episode.failure.summary for episode in episodes if episode.failure]
            cause = failures[-1] if failures else f"its task was not run {group.size} times"
            log.warning(
                "Groups dropped in a row for too few rewards: %d. In the last, %s.",
                self._useless_in_a_row,
                cause,
            )

    def _add_late(self, group: Seating, episode: Episode) -> None:
        """The others have been trained already, so here they are only its baseline."""
        if episode.score is None:
            return
        others = [untrained(other) for other in group.episodes]
        group.episodes.append(episode)
        if not group.is_usable:
            self.backlog.drop("unscored", 1)
            return
        name = f"{episode.id}.late"
        late = replace(episode, id=name, group_id=name)
        baseline = (replace(other, id=f"{name}.{other.id}", group_id=name) for other in others)
        self._late.append(RolloutBatch([late], [Group(name, (*baseline, late))]))


def _seat_of(episode: Episode) -> list[int]:
    return [int(number) for number in episode.id.split(".")]
