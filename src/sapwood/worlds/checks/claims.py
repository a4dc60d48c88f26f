"""Whether a world behaves as it claims to."""

from collections.abc import Sequence
from dataclasses import dataclass

from sapwood.worlds.checks.stage import Effect, Scene, Stage, mention
from sapwood.worlds.definitions import Claim
from sapwood.worlds.filling import parsed
from sapwood.worlds.images import DbImage, after
from sapwood.worlds.invariants import Invariants, asked


def broken_in(scene: Scene, invariants: Invariants) -> str | None:
    for effect in scene.effects:
        if violation := invariants.broken_between(effect.before, effect.after):
            return f"{effect}, and then {violation}"
    return None


@dataclass(frozen=True)
class Verdict:
    claim: Claim
    scene: Scene
    problem: str | None
    is_lax: bool = False  # whether the problem is that a rule is not enforced
    needs_its_steps: bool = False  # whether its actions, and not its set-up, decide what is refused

    @property
    def crosses_views(self) -> bool:
        """Whether one tool is to show what another did."""
        names = {effect.call.name for effect in self.scene.effects[: len(self.claim.actions)]}
        return bool(self.claim.shows or self.claim.hides) and len(names) > 1


async def try_claim(claim: Claim, stage: Stage, invariants: Invariants) -> Verdict:
    if claim.is_invariant:
        own = Invariants([claim]).violations(stage.world._image)
        return Verdict(claim, Scene([]), f"In the first state, {own[0]}" if own else None)
    start = after(stage.world._image, claim.setup)
    calls = [parsed(line, stage.world.tools, "a claim") for line in claim.calls]
    scene = await stage.rehearse(calls, start)
    actions = scene.effects[: len(claim.actions)]
    attempts = scene.effects[len(claim.actions) :]
    stopped = scene.crash or next((effect for effect in actions if not effect.accepted), None)
    is_workflow = bool(claim.refused and claim.actions) and await _needs_its_steps(scene, stage, start)
    if scene.failure or stopped or len(scene.effects) < len(calls):
        problem = (
            scene.failure.summary
            if scene.failure
            else str(stopped or "the episode ends before its last call")
        )
        return Verdict(claim, scene, problem, needs_its_steps=is_workflow)
    if attempts and attempts[0].accepted:
        return Verdict(claim, scene, f"{attempts[0]}, and is not refused", True, is_workflow)
    end = scene.effects[-1].after if scene.effects else start
    problem_after = _wrong_state(claim, end) or _wrong_view(claim, actions) or broken_in(scene, invariants)
    return Verdict(claim, scene, problem_after, needs_its_steps=is_workflow)


async def _needs_its_steps(scene: Scene, stage: Stage, start: DbImage) -> bool:
    """Without them, its last call is accepted, or is refused for another reason."""
    if not scene.effects:
        return False
    last = scene.effects[-1]
    alone = (await stage.rehearse([last.call], start)).effects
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
                if bool(mention(value).search(last.result)) != is_wanted:
                    return f"{last}, {'without' if is_wanted else 'with'} {value!r:.60}"
    return None
