"""The tally of how each tool has answered."""

from collections import Counter
from dataclasses import dataclass, field

from sapwood.doctor.tallies.examples import RecentExamples, start_of
from sapwood.doctor.tallies.series import Series
from sapwood.envs.errors.tool_errors import BUG_NOTE
from sapwood.logs.records import Move, Rollout

MAX_TOOLS = 200
MAX_VARIANTS = 100  # of calls or results that are told apart
MAX_HISTORIES = 10_000  # within one group


@dataclass
class ToolRecord:
    """One tool's calls. Each series is a share of them."""

    failing: Series = field(default_factory=Series)  # refused as invalid, or with an error
    raising: Series = field(default_factory=Series)  # with an error
    flaky: Series = field(default_factory=Series)  # repeats of a call that went otherwise
    crashing: Series = field(default_factory=Series)  # with an error that is known to be the tool's own
    bugs: Counter[str] = field(default_factory=Counter)  # those errors
    errors: Counter[str] = field(default_factory=Counter)
    calls: set[int] = field(default_factory=set)  # hashes
    results: set[int] = field(default_factory=set)  # hashes
    first_step: int | None = None


@dataclass
class ToolTally:
    """A record for each tool. Moves that call no tool are kept under the empty name."""

    recent: RecentExamples
    records: dict[str, ToolRecord] = field(default_factory=dict)
    _group: tuple[int | None, str] | None = None
    _failed: dict[int, bool] = field(default_factory=dict)  # by a call's history, within the present group

    def add(self, rollout: Rollout) -> None:
        group = (rollout.step, rollout.task)
        # Another task may answer the same history otherwise, so calls are compared only within a group.
        if group != self._group or len(self._failed) > MAX_HISTORIES:
            self._group = group
            self._failed = {}
        # A hash of all that led to a call. With the same history, a sound tool goes the same way.
        history = hash((rollout.prompt, *rollout.images))
        for move in rollout.moves:
            history = hash((history, move.text))
            if move.status in ("tool_error", "invalid") or (move.status == "ok" and any(move.observation)):
                self._count(rollout, move, history)
            history = hash((history, move.observation))

    def _count(self, rollout: Rollout, move: Move, history: int) -> None:
        if move.tool not in self.records:
            if len(self.records) == MAX_TOOLS:
                return
            self.records[move.tool] = ToolRecord(first_step=rollout.step)
        record = self.records[move.tool]
        failed = move.status != "ok"
        record.failing.add(rollout.step, failed)
        record.raising.add(rollout.step, move.status == "tool_error")
        if history in self._failed:
            record.flaky.add(rollout.step, self._failed[history] != failed)
        self._failed[history] = failed
        if len(record.calls) < MAX_VARIANTS:
            record.calls.add(hash(move.text))
        if len(record.results) < MAX_VARIANTS:
            record.results.add(hash(move.observation))
        if failed:
            self.recent.add(f"failure of {move.tool}", rollout, move)
            _count_variant(record.errors, start_of(move.result))
        else:
            self.recent.add(f"call of {move.tool}", rollout, move)
        bug = _bug_in(move)
        record.crashing.add(rollout.step, bug is not None)
        if bug is not None:
            self.recent.add(f"bug of {move.tool}", rollout, move)
            _count_variant(record.bugs, bug)


def _count_variant(counts: Counter[str], text: str) -> None:
    if text in counts or len(counts) < MAX_VARIANTS:
        counts[text] += 1


def _bug_in(move: Move) -> str | None:
    """Return the error, if Sapwood has marked the result as that of a bug in the tool."""
    if move.status == "ok" or BUG_NOTE not in move.result:
        return None
    before = move.result.partition(BUG_NOTE)[0]
    return start_of(before.rpartition("\n")[2])
