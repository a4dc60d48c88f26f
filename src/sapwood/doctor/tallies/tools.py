"""How each tool has answered."""

from collections import Counter
from dataclasses import dataclass, field

from sapwood.doctor.tallies.common import Latest, Series, opening_of
from sapwood.envs.errors.tool_errors import BUG_NOTE
from sapwood.logs.records import Move, Rollout

MAX_TOOLS = 200
MAX_VARIANTS = 100  # of calls or answers that are told apart


@dataclass
class ToolRecord:
    """Moves that call no tool are kept under the empty name."""

    failing: Series = field(default_factory=Series)  # refused as invalid, or with an error
    raising: Series = field(default_factory=Series)  # with an error
    flaky: Series = field(default_factory=Series)  # repeats of a call that went otherwise
    crashing: Series = field(default_factory=Series)  # with an error that is known to be the tool's own
    bugs: Counter[str] = field(default_factory=Counter)  # those errors
    errors: Counter[str] = field(default_factory=Counter)
    calls: set[int] = field(default_factory=set)  # hashes
    results: set[int] = field(default_factory=set)
    first_step: int | None = None


@dataclass
class Tools:
    latest: Latest
    records: dict[str, ToolRecord] = field(default_factory=dict)
    _group: tuple[int | None, str] | None = None
    _failed: dict[int, bool] = field(default_factory=dict)  # by a call's history, within the present group

    def add(self, rollout: Rollout) -> None:
        if (group := (rollout.step, rollout.task)) != self._group or len(self._failed) > 10_000:
            self._group, self._failed = group, {}
        history = hash((rollout.prompt, *rollout.images))
        for move in rollout.moves:
            history = hash((history, move.text))
            if move.status in ("tool_error", "invalid") or (move.status == "ok" and any(move.seen)):
                self._count(rollout, move, history)
            history = hash((history, move.seen))

    def _count(self, rollout: Rollout, move: Move, history: int) -> None:
        if (record := self.records.get(move.tool)) is None:
            if len(self.records) == MAX_TOOLS:
                return
            record = self.records[move.tool] = ToolRecord(first_step=rollout.step)
        failed = move.status != "ok"
        record.failing.add(rollout.step, failed)
        record.raising.add(rollout.step, move.status == "tool_error")
        if history in self._failed:
            record.flaky.add(rollout.step, self._failed[history] != failed)
        self._failed[history] = failed
        if len(record.calls) < MAX_VARIANTS:
            record.calls.add(hash(move.text))
        if len(record.results) < MAX_VARIANTS:
            record.results.add(hash(move.seen))
        self.latest.add(f"{'failure' if failed else 'call'} of {move.tool}", rollout, move)
        if failed and (
            (error := opening_of(move.result)) in record.errors or len(record.errors) < MAX_VARIANTS
        ):
            record.errors[error] += 1
        bug = _bug_in(move)
        record.crashing.add(rollout.step, bug is not None)
        if bug is not None:
            self.latest.add(f"bug of {move.tool}", rollout, move)
            if bug in record.bugs or len(record.bugs) < MAX_VARIANTS:
                record.bugs[bug] += 1


def _bug_in(move: Move) -> str | None:
    if move.status == "ok" or BUG_NOTE not in move.result:
        return None
    before = move.result.partition(BUG_NOTE)[0]
    return opening_of(before.rpartition("\n")[2])
