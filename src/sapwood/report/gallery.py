"""The part of a log's episodes that a page has room for."""

import zlib
from collections import defaultdict
from dataclasses import dataclass, replace

from sapwood.core.redaction import redact, redact_error
from sapwood.core.text import cut
from sapwood.doctor.tallies.common import Series
from sapwood.logs.records import Move, Rollout

MAX_CHARACTERS = 8_000_000
MAX_TEXT = 4000
MAX_MOVES = 100
MAX_MEMBERS = 64
MAX_TASKS = 5000  # that are followed for the heat map
ROWS, COLUMNS = 150, 100
_OVERHEAD = 250  # characters of JSON around a move or an episode

Key = tuple[int | None, str]


@dataclass(frozen=True)
class HeatMap:
    columns: list[tuple[int, int]]  # the first and the last step of each
    tasks: list[str]
    cells: list[list[float | None]]  # success, by task and column


class Gallery:
    """It keeps whole groups, drawn evenly from all steps: the share that it keeps halves as it fills."""

    def __init__(self) -> None:
        self.groups: dict[Key, list[Rollout]] = {}
        self._share, self._size = 1.0, 0
        self._tasks: dict[str, Series] = defaultdict(Series)

    def add(self, rollout: Rollout) -> None:
        if rollout.held_out:
            return
        if rollout.success is not None and (rollout.task in self._tasks or len(self._tasks) < MAX_TASKS):
            self._tasks[rollout.task].add(rollout.step, rollout.success)
        if _draw(_key(rollout)) < self._share and len(self.groups.get(_key(rollout), ())) < MAX_MEMBERS:
            self.include(rollout)
        while self._size > MAX_CHARACTERS and len(self.groups) > 1:
            self._share /= 2
            self.groups = {key: group for key, group in self.groups.items() if _draw(key) < self._share}
            self._size = sum(_size(member) for group in self.groups.values() for member in group)

    def include(self, rollout: Rollout) -> None:
        """Whatever the room."""
        group = self.groups.setdefault(_key(rollout), [])
        if all(member.place != rollout.place for member in group):
            moves = [replace(m, text=_clip(m.text), result=_clip(m.result)) for m in rollout.moves]
            if (more := len(moves) - MAX_MOVES) > 0:
                moves[MAX_MOVES - 1 : -1] = [Move("", f"[{more} turns left out]")]
            answer = rollout.answer and _clip(rollout.answer)
            group.append(replace(rollout, prompt=_clip(rollout.prompt), moves=moves, answer=answer))
            self._size += _size(group[-1])

    def heat_map(self) -> HeatMap:
        """Of the tasks that came most often, the hardest first."""
        curves = {task: series.curve() for task, series in self._tasks.items()}
        shown = sorted(curves, key=lambda task: (-len(curves[task]), _draw((0, task))))[:ROWS]
        shown.sort(key=lambda task: (curves[task].mean, curves[task].steps[0]))
        steps = sorted({step for task in shown for step in curves[task].steps})
        width = -(-len(steps) // COLUMNS) or 1
        columns = [(steps[at], steps[at : at + width][-1]) for at in range(0, len(steps), width)]
        column_of = {step: index // width for index, step in enumerate(steps)}
        cells: list[list[float | None]] = []
        for curve in map(curves.__getitem__, shown):
            binned = Series()
            for step, value, count in zip(curve.steps, curve.values, curve.counts, strict=True):
                binned.add(column_of[step], value * count, count)
            means = dict(zip(binned.curve().steps, binned.curve().values, strict=True))
            cells.append([means.get(column) for column in range(len(columns))])
        return HeatMap(columns, shown, cells)


def _key(rollout: Rollout) -> Key:
    return rollout.step, rollout.group or rollout.task


def _draw(key: Key) -> float:
    return zlib.crc32(repr(key).encode(errors="replace")) / 2**32


def without_secrets(rollout: Rollout) -> Rollout:
    """An older log or another framework's may quote one in a result, and not say that it was an error."""
    moves = [replace(move, result=redact_error(move.result)) for move in rollout.moves]
    if failure := rollout.failure:
        summary = redact_error(failure.summary)
        failure = replace(failure, summary=summary, traceback=redact_error(failure.traceback))
    return replace(rollout, moves=moves, failure=failure)


def _clip(text: str) -> str:
    if len(text) > MAX_TEXT:
        text = redact(text)  # first, or the cut could leave half of a secret
    return cut(text, MAX_TEXT, "\n[{:,} characters left out]\n")


def _size(rollout: Rollout) -> int:
    return (
        _OVERHEAD + len(rollout.prompt) + sum(_OVERHEAD + len(m.text) + len(m.result) for m in rollout.moves)
    )
