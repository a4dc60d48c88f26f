"""Whether a world behaves as it claims to."""

from collections.abc import Sequence
from dataclasses import dataclass

from sapwood.worlds.checks.calls import CallRunner, CallTrace, Effect, value_pattern
from sapwood.worlds.definitions import Claim
from sapwood.worlds.images import DbImage, after
from sapwood.worlds.instances import parsed
from sapwood.worlds.invariants import Invariants, asked


def broken_in(scene: CallTrace, invariants: Invariants) -> str | None:
    for effect in scene.effects:
        if violation := invariants.broken_between(effect.before, effect.after):
            return f"{effect}, and then {violation}"
    return None


@dataclass(frozen=True)
class ClaimResult:
    claim: Claim
    scene: CallTrace
    problem: str | None
    is_lax: bool = False  # whether the problem is that a rule is not enforced
    needs_its_steps: bool = False  # whether its actions, and not its set-up, decide what is refused

    @property
    def crosses_views(self) -> bool:
        """Whether one tool is to show what another did."""
        names = {effect.call.name for effect in self.scene.effects[: len(self.claim.actions)]}
        return bool(self.claim.shows or self.claim.hides) and len(names) > 1


async def try_claim(claim: Claim, runner: CallRunner, invariants: Invariants) -> ClaimResult:
    if claim.is_invariant:
        own = Invariants([claim]).violations(runner.world._image)
        return ClaimResult(claim, CallTrace([]), f"In the first state, {own[0]}" if own else None)
    start = after(runner.world._image, claim.setup)
    calls = [parsed(line, runner.world.tools, "a claim") for line in claim.calls]
    scene = await runner.rehearse(calls, start)
    actions = scene.effects[: len(claim.actions)]
    attempts = scene.effects[len(claim.actions) :]
    stopped = scene.crash or next((effect for effect in actions if not effect.accepted), None)
    is_workflow = bool(claim.refused and claim.actions) and await _needs_its_steps(scene, runner, start)
    if scene.failure or stopped or len(scene.effects) < len(calls):
        problem = (
            scene.failure.summary
            if scene.failure
            else str(stopped or "the episode ends before its last call")
        )
        return ClaimResult(claim, scene, problem, needs_its_steps=is_workflow)
    if attempts and attempts[0].accepted:
        return ClaimResult(claim, scene, f"{attempts[0]}, and is not refused", True, is_workflow)
    end = scene.effects[-1].after if scene.effects else start
    problem_after = _wrong_state(claim, end) or _wrong_view(claim, actions) or broken_in(scene, invariants)
    return ClaimResult(claim, scene, problem_after, needs_its_steps=is_workflow)


async def _needs_its_steps(scene: CallTrace, runner: CallRunner, start: DbImage) -> bool:
    """Without them, its last call is accepted, or is refused for another reason."""
    if not scene.effects:
        return False
    last = scene.effects[-1]
    alone = (await runner.rehearse([last.call], start)).effects
    return any(effect.accepted or effect.result != last.result for effect in alone)


def _wrong_state(claim: Claim, state: DbImage) -> str | None:
    if claim.holds and not any(next(iter(row.values())) for row in asked(claim, "holds", state)[:1]):
        return "`holds` is false"
    if claim.never and (rows := asked(claim, "never", state)):
        return f"`never` gives {rows[0]!r:.120}"
    return None


def _wrong_view(claim: Claim, actions: Sequence[Effect]) -> str | None:
    for field, is_wanted in (("shows", True), ("hides", False)):
        if getattr(claim, field):
            last = actions[-1]
            if not (values := [v for row in asked(claim, field, last.after) for v in row.values()]):
                return f"`{field}` gives no value"
            for value in values:
                if bool(value_pattern(value).search(last.result)) != is_wanted:
                    return f"{last}, {'without' if is_wanted else 'with'} {value!r:.60}"
    return None
