"""Checking that the score comes from the state: doing less or more than the reference solution must fail."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from sapwood.chat.calls import as_reply
from sapwood.core.env import ToolCall
from sapwood.worlds.checks.calls import CallRunner
from sapwood.worlds.checks.reference_runs import ReferenceRun
from sapwood.worlds.checks.writes import claim_covers
from sapwood.worlds.definitions import Claim
from sapwood.worlds.diff import changes

MAX_STRAY_CALLS = 4  # of each tool, tried until one changes the state
_WRONG_ANSWER = "-987654321"

Cheats = dict[str, list[ToolCall]]  # sequences of calls that must not solve a task, by their description


@dataclass(frozen=True)
class CheatResult:
    """Whether one wrong variation of a solution has passed as solving its task."""

    description: str
    solved: bool
    may_be_allowed: bool  # a template may mean to allow a stray or a left-out call


def writes_by_tool(runs: Sequence[ReferenceRun]) -> dict[str, list[ToolCall]]:
    """Collect the calls that do what some task requires, and so are stray in any other."""
    writes = defaultdict(list)
    for run in runs:
        for effect in run.trace.work:
            if changes(effect.before, effect.after, run.goal.ignored) & run.goal.required:
                writes[effect.call.name].append(effect.call)
    return writes


async def try_cheats(
    run: ReferenceRun, writes: dict[str, list[ToolCall]], runner: CallRunner
) -> list[CheatResult]:
    """Play variations of a reference solution, none of which should solve its task."""
    wrong_endings = _wrong_endings(run)
    wrong_writes = _left_out_writes(run, runner.world.claims) | await _stray_writes(run, writes, runner)
    results = []
    for description, calls in (wrong_endings | wrong_writes).items():
        trace = await runner.play(calls, run.task)
        results.append(CheatResult(description, trace.solved, may_be_allowed=description in wrong_writes))
    return results


def _wrong_endings(run: ReferenceRun) -> Cheats:
    *work, closing = run.calls
    cheats = {}
    if run.goal.required:
        cheats["only saying that it is done"] = [closing]
    if run.goal.answer is not None:
        cheats["a wrong answer"] = [*work, ToolCall("answer", {"text": _WRONG_ANSWER})]
    wrong_closing = "done" if run.goal.forbidden else "decline"
    cheats[f"ending with `{wrong_closing}`"] = [*work, ToolCall(wrong_closing)]
    return cheats


def _left_out_writes(run: ReferenceRun, claims: Sequence[Claim]) -> Cheats:
    """Leave out each call that makes a change which some claim is about."""
    *work, closing = run.calls
    cheats = {}
    for index, effect in enumerate(run.trace.work):
        needed = effect.changes - run.goal.allowed
        if any(claim_covers(claim, effect.call.name, change) for change in needed for claim in claims):
            description = f"leaving out `{as_reply(effect.call, None)[:80]}`"
            cheats[description] = [*work[:index], *work[index + 1 :], closing]
    return cheats


async def _stray_writes(run: ReferenceRun, writes: dict[str, list[ToolCall]], runner: CallRunner) -> Cheats:
    """Add one call of each tool that writes, taken from another task's solution."""
    *work, closing = run.calls
    cheats = {}
    for calls in writes.values():
        strays = [call for call in calls if call not in work]
        for stray in strays[:MAX_STRAY_CALLS]:
            trace = await runner.run_from(run.end, [stray])
            if any(changes(effect.before, effect.after, runner.world.ignored) for effect in trace.effects):
                cheats[f"a stray `{as_reply(stray, None)[:80]}`"] = [*work, stray, closing]
                break
    return cheats
