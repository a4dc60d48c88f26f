"""Testing whether a world behaves as it claims to."""

from collections.abc import Sequence
from dataclasses import dataclass

from sapwood.worlds.checks.calls import CallRunner, CallTrace, Effect, value_pattern
from sapwood.worlds.definitions import Claim
from sapwood.worlds.images import DbImage, run_script
from sapwood.worlds.instances import parse_call
from sapwood.worlds.invariants import Invariants, query_claim


@dataclass(frozen=True)
class ClaimResult:
    """How one claim fared. It holds if `problem` is None."""

    claim: Claim
    trace: CallTrace
    problem: str | None
    is_unenforced: bool = False  # whether the problem is that a rule is not enforced
    is_workflow: bool = False  # whether its actions, and not its set-up, decide what is refused

    @property
    def crosses_views(self) -> bool:
        """Whether one tool is to show what another did."""
        tools = {effect.call.name for effect in self.trace.effects[: len(self.claim.actions)]}
        return bool(self.claim.shows or self.claim.hides) and len(tools) > 1


async def check_claim(claim: Claim, runner: CallRunner, invariants: Invariants) -> ClaimResult:
    world = runner.world
    if claim.is_invariant:
        violations = Invariants([claim]).violations(world._image)
        problem = f"In the first state, {violations[0]}" if violations else None
        return ClaimResult(claim, CallTrace([]), problem)

    start = run_script(world._image, claim.setup)
    calls = [parse_call(line, world.tools, "a claim") for line in claim.calls]
    trace = await runner.run_from(start, calls)
    actions = trace.effects[: len(claim.actions)]
    is_workflow = bool(claim.refused and claim.actions) and await _depends_on_actions(trace, runner, start)

    problem = _why_unfinished(trace, actions, len(calls))
    if problem is not None:
        return ClaimResult(claim, trace, problem, is_workflow=is_workflow)
    if claim.refused and trace.effects[-1].accepted:
        problem = f"{trace.effects[-1]}, and is not refused"
        return ClaimResult(claim, trace, problem, is_unenforced=True, is_workflow=is_workflow)
    end = trace.effects[-1].after if trace.effects else start
    problem = _wrong_state(claim, end) or _wrong_view(claim, actions) or broken_invariant(trace, invariants)
    return ClaimResult(claim, trace, problem, is_workflow=is_workflow)


def broken_invariant(trace: CallTrace, invariants: Invariants) -> str | None:
    """Describe the first call that breaks an invariant, if one does."""
    for effect in trace.effects:
        violation = invariants.broken_between(effect.before, effect.after)
        if violation:
            return f"{effect}, and then {violation}"
    return None


def _why_unfinished(trace: CallTrace, actions: Sequence[Effect], call_count: int) -> str | None:
    """Say what kept a claim from getting to its last call with all its actions accepted."""
    if trace.failure:
        return trace.failure.summary
    if trace.crash:
        return str(trace.crash)
    for action in actions:
        if not action.accepted:
            return str(action)
    if len(trace.effects) < call_count:
        return "the episode ends before its last call"
    return None


async def _depends_on_actions(trace: CallTrace, runner: CallRunner, start: DbImage) -> bool:
    """Return whether the last call alone is accepted, or is refused for another reason."""
    if not trace.effects:
        return False
    last = trace.effects[-1]
    alone = await runner.run_from(start, [last.call])
    return any(effect.accepted or effect.result != last.result for effect in alone.effects)


def _wrong_state(claim: Claim, state: DbImage) -> str | None:
    if claim.holds:
        rows = query_claim(claim, "holds", state)
        first_value = next(iter(rows[0].values())) if rows else None
        if not first_value:
            return "`holds` is false"
    if claim.never:
        rows = query_claim(claim, "never", state)
        if rows:
            return f"`never` gives {rows[0]!r:.120}"
    return None


def _wrong_view(claim: Claim, actions: Sequence[Effect]) -> str | None:
    for field, must_show in (("shows", True), ("hides", False)):
        if not getattr(claim, field):
            continue
        last = actions[-1]
        values = [value for row in query_claim(claim, field, last.after) for value in row.values()]
        if not values:
            return f"`{field}` gives no value"
        for value in values:
            is_shown = bool(value_pattern(value).search(last.result))
            if is_shown != must_show:
                return f"{last}, {'with' if is_shown else 'without'} {value!r:.60}"
    return None
