"""Collecting outside agents' episodes into groups, and groups into steps.

A group goes on without members that stay silent. One that comes back is trained in a later step, against the
rewards of that group. So a wrong guess about who has vanished costs no episode.
"""

import itertools
import logging
import time
from collections.abc import Container
from dataclasses import replace

from sapwood.core.episode import Episode, Failure, Group
from sapwood.serve.open_episode import OpenEpisode, OpenGroup, untrained
from sapwood.serve.patience import Patience
from sapwood.train.buffer import RolloutBatch, RolloutBuffer

log = logging.getLogger(__name__)

_ABSENT = Failure("harness", "its client was silent, so its group went on without it (serve.patience)")


class EpisodeGrouper:
    """Fills a `buffer` with groups of episodes of one task.

    An episode joins its group when it begins. If it joined when it ends, quick episodes would only ever be
    compared with each other.
    """

    def __init__(self, buffer: RolloutBuffer, patience: Patience) -> None:
        self.buffer = buffer
        self.filling: dict[str, OpenGroup] = {}  # by task: the group that new episodes join
        self._patience = patience
        self._open: dict[str, OpenGroup] = {}  # by id, oldest first
        self._last_overdue: dict[str, OpenGroup] = {}  # by task
        self._late: list[RolloutBatch] = []  # episodes that closed after their group
        self._group_numbers = itertools.count()
        self._dropped_in_a_row = 0
        self._warned_of_absence = False

    def join(self, task: str, size: int, step: int) -> tuple[OpenGroup, str]:
        """Find a group for a new episode of the task. Returns the group and the episode's id."""
        group = self.filling.get(task)
        if group is None:
            group_id = f"{step}.{next(self._group_numbers)}"
            group = OpenGroup(group_id, task, size, active_at=self._patience.now)
            self.filling[task] = group
            self._open[group_id] = group
        episode_id = f"{group.id}.{group.joined}"
        group.joined += 1
        if group.joined == group.size:
            del self.filling[task]
        return group, episode_id

    def add(self, group: OpenGroup, episode: Episode) -> None:
        """Add an episode that has closed, and submit its group if that is now complete."""
        if group.is_closed:
            self._add_late(group, episode)
            return
        group.episodes.append(replace(episode, group_id=group.id))
        group.active_at = self._patience.now
        group.updated_at = time.monotonic()
        if not group.missing:
            self._submit(group)

    def take(self, count: int, connected: Container[OpenEpisode]) -> RolloutBatch | None:
        """The batch of a step, or None if fewer than `count` groups are ready."""
        overdue = [group for group in self._open.values() if self._is_overdue(group, connected)]
        for group in overdue:
            if not group.is_closed:
                self._find_replacements(group)

        # A group goes on short of members only if that lets the step begin.
        usable = [group for group in overdue if group.is_usable and not group.is_closed]
        if len(self.buffer) + len(usable) < count:
            return None
        for group in usable[:count]:
            self._submit(group)
        ready = len(self.buffer)
        if ready < count:  # the buffer dropped some as stale
            return None

        # Late episodes come on top, so that a step still has its number of groups.
        for batch in self._late:
            self.buffer.put(batch)
        self._late.clear()
        late = len(self.buffer) - ready
        return self.buffer.take(count + late)

    def expire(self, seconds: float) -> None:
        """Close the groups in which nobody plays, and which have not changed for so long."""
        cutoff = time.monotonic() - seconds
        for group in list(self.filling.values()):
            if not group.playing and group.updated_at < cutoff:
                self._submit(group)
        for task, group in list(self._last_overdue.items()):
            if group.updated_at < cutoff:
                del self._last_overdue[task]

    def _is_overdue(self, group: OpenGroup, connected: Container[OpenEpisode]) -> bool:
        """Whether patience has run out with every member that the group still waits for."""
        has_run_out = self._patience.has_run_out
        if group.joined < group.size and not has_run_out(group.active_at):
            return False
        return all(
            not member.in_flight and has_run_out(member.active_at, connected=member in connected)
            for member in group.playing
        )

    def _find_replacements(self, overdue: OpenGroup) -> None:
        """Merge the group with another short one of its task.

        A client that replaces a dead one, or that was slow to start, has begun a group of its own.
        """
        earlier = self._last_overdue.get(overdue.task)
        if earlier and self._merge(overdue, into=earlier):
            return
        self._last_overdue[overdue.task] = overdue
        newer = self.filling.get(overdue.task)
        if newer:
            self._merge(newer, into=overdue)

    def _merge(self, spare: OpenGroup, *, into: OpenGroup) -> bool:
        """Move the episodes of `spare` to the places that the other group lacks. Returns whether it did."""
        if spare is into or spare.playing or len(spare.episodes) > into.missing:
            return False
        if into.is_closed and spare.is_usable:  # as a group of its own, it counts towards a step
            return False
        self._close(spare)
        for episode in spare.episodes:
            self.add(into, episode)
        return True

    def _close(self, group: OpenGroup) -> None:
        group.is_closed = True
        del self._open[group.id]
        if self.filling.get(group.task) is group:
            del self.filling[group.task]

    def _submit(self, group: OpenGroup) -> None:
        """Close the group and put it in the buffer. Members that still play are recorded as unscored."""
        self._close(group)
        absent = [untrained(member.to_episode(_ABSENT)) for member in group.playing]
        episodes = sorted([*group.episodes, *absent], key=_order_of_joining)
        if not group.is_usable:
            self._drop(group, episodes)
            return
        self._dropped_in_a_row = 0
        if (absent or group.missing) and not self._warned_of_absence:
            self._warned_of_absence = True
            log.warning(
                "A group of task %r goes on with %d of its %d episodes, as the others are silent "
                "(serve.patience). One that still ends is trained in a later step. Others are only counted.",
                group.task,
                len(group.episodes),
                group.size,
            )
        self.buffer.put(RolloutBatch(episodes, [Group(group.id, tuple(episodes))]))

    def _drop(self, group: OpenGroup, episodes: list[Episode]) -> None:
        self.buffer.drop("unscored", len(episodes))
        self._dropped_in_a_row += 1
        if self._dropped_in_a_row.bit_count() == 1:  # at each power of two, so ever more rarely
            failures = [episode.failure.summary for episode in episodes if episode.failure]
            cause = failures[-1] if failures else f"its task was not run {group.size} times"
            log.warning(
                "Groups dropped in a row for too few rewards: %d. In the last, %s.",
                self._dropped_in_a_row,
                cause,
            )

    def _add_late(self, group: OpenGroup, episode: Episode) -> None:
        """Make a group of an episode whose own has gone on. The others are in it only as its baseline."""
        if episode.score is None:
            return
        others = [untrained(other) for other in group.episodes]
        group.episodes.append(episode)
        if not group.is_usable:
            self.buffer.drop("unscored", 1)
            return
        late_id = f"{episode.id}.late"
        late = replace(episode, id=late_id, group_id=late_id)
        baseline = [replace(other, id=f"{late_id}.{other.id}", group_id=late_id) for other in others]
        self._late.append(RolloutBatch([late], [Group(late_id, (*baseline, late))]))


def _order_of_joining(episode: Episode) -> list[int]:
    return [int(number) for number in episode.id.split(".")]
