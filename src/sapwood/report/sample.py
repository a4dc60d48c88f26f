"""The sample of a log's episodes that a page has room for, and the heat map of its tasks."""

import math
import zlib
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace

from sapwood.core.redaction import redact, redact_error
from sapwood.core.text import cut
from sapwood.doctor.tallies.series import Series
from sapwood.logs.records import Move, Rollout

MAX_CHARACTERS = 8_000_000
MAX_TEXT = 4000
MAX_MOVES = 100
MAX_MEMBERS = 64
MAX_TASKS = 5000  # that are followed for the heat map
MAX_ROWS = 150  # of the heat map
MAX_COLUMNS = 100
_OVERHEAD = 250  # characters of JSON around a move or an episode

GroupKey = tuple[int | None, str]  # the step and the group


@dataclass(frozen=True)
class HeatMap:
    """Success by task and by step."""

    columns: list[tuple[int, int]]  # the first and the last step of each
    tasks: list[str]
    cells: list[list[float | None]]  # by task and column


class EpisodeSample:
    """Whole groups, drawn evenly from all steps in one pass over a log of any size.

    A group is kept if its hash is below a threshold, which halves whenever the sample is full.
    """

    def __init__(self) -> None:
        self.groups: dict[GroupKey, list[Rollout]] = {}
        self._threshold = 1.0
        self._size = 0
        self._task_success: dict[str, Series] = defaultdict(Series)

    def add(self, rollout: Rollout) -> None:
        """Offer an episode to the sample, and count it for the heat map."""
        if rollout.held_out:
            return
        is_followed = rollout.task in self._task_success or len(self._task_success) < MAX_TASKS
        if is_followed and rollout.success is not None:
            self._task_success[rollout.task].add(rollout.step, rollout.success)
        key = _group_key(rollout)
        if _unit_hash(key) < self._threshold and len(self.groups.get(key, ())) < MAX_MEMBERS:
            self.include(rollout)
        while self._size > MAX_CHARACTERS and len(self.groups) > 1:
            self._halve()

    def include(self, rollout: Rollout) -> None:
        """Keep an episode whether or not there is room, as one that a finding quotes."""
        group = self.groups.setdefault(_group_key(rollout), [])
        if all(member.place != rollout.place for member in group):
            shortened = _shortened(rollout)
            group.append(shortened)
            self._size += _size(shortened)

    def heat_map(self) -> HeatMap:
        """Return the map of the tasks that came most often, the hardest first."""
        curves = {task: series.curve() for task, series in self._task_success.items()}
        # A hash breaks ties, so that the rows are not simply the first tasks of the log.
        commonest = sorted(curves, key=lambda task: (-len(curves[task]), _unit_hash((0, task))))[:MAX_ROWS]
        tasks = sorted(commonest, key=lambda task: (curves[task].mean, curves[task].steps[0]))

        steps = sorted({step for task in tasks for step in curves[task].steps})
        width = max(1, math.ceil(len(steps) / MAX_COLUMNS))
        bins = [steps[start : start + width] for start in range(0, len(steps), width)]
        column_of = {step: index // width for index, step in enumerate(steps)}

        cells: list[list[float | None]] = []
        for task in tasks:
            curve = curves[task]
            binned = Series()
            for step, value, count in zip(curve.steps, curve.values, curve.counts, strict=True):
                binned.add(column_of[step], value * count, count)
            means = binned.curve().by_step()
            cells.append([means.get(column) for column in range(len(bins))])
        return HeatMap([(column[0], column[-1]) for column in bins], tasks, cells)

    def _halve(self) -> None:
        self._threshold /= 2
        self.groups = {key: group for key, group in self.groups.items() if _unit_hash(key) < self._threshold}
        self._size = sum(_size(member) for group in self.groups.values() for member in group)


def without_secrets(group: Iterable[Rollout]) -> list[Rollout]:
    """Redact every result as an error. Another framework's log may not say which ones were errors."""
    redacted = []
    for rollout in group:
        moves = [replace(move, result=redact_error(move.result)) for move in rollout.moves]
        failure = rollout.failure
        if failure:
            summary = redact_error(failure.summary)
            failure = replace(failure, summary=summary, traceback=redact_error(failure.traceback))
        redacted.append(replace(rollout, moves=moves, failure=failure))
    return redacted


def _group_key(rollout: Rollout) -> GroupKey:
    return rollout.step, rollout.group or rollout.task


def _unit_hash(key: GroupKey) -> float:
    """Return a number from 0 to 1 that looks random, and is the same in every process."""
    return zlib.crc32(repr(key).encode(errors="replace")) / 2**32


def _shortened(rollout: Rollout) -> Rollout:
    moves = [replace(move, text=_clip(move.text), result=_clip(move.result)) for move in rollout.moves]
    left_out = len(moves) - MAX_MOVES
    if left_out > 0:  # the last move stays, as it has the answer
        moves[MAX_MOVES - 1 : -1] = [Move("", f"[{left_out} turns left out]")]
    answer = _clip(rollout.answer) if rollout.answer else rollout.answer
    return replace(rollout, prompt=_clip(rollout.prompt), moves=moves, answer=answer)


def _clip(text: str) -> str:
    if len(text) > MAX_TEXT:
        text = redact(text)  # first, or the cut could leave half of a secret
    return cut(text, MAX_TEXT, "\n[{:,} characters left out]\n")


def _size(rollout: Rollout) -> int:
    moves = sum(_OVERHEAD + len(move.text) + len(move.result) for move in rollout.moves)
    return _OVERHEAD + len(rollout.prompt) + moves
