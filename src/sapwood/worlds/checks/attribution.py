"""Which part is at fault when a task's own solution, goal and words do not agree.

Tools and goals are written apart, so a fault in either shows as a difference between them.
Claims and invariants are the third witness, which says whose it is.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from sapwood.chat.calls import as_reply
from sapwood.worlds.checks.calls import CallTrace, value_pattern
from sapwood.worlds.checks.claims import broken_in
from sapwood.worlds.checks.reference_runs import ReferenceRun
from sapwood.worlds.checks.requests import Requests, unknowable, unseen_answer
from sapwood.worlds.checks.writes import wayward
from sapwood.worlds.diff import Changes
from sapwood.worlds.invariants import Invariants, Violation
from sapwood.worlds.world import World

Culprit = Literal["data", "tool", "task text", "verifier", "agent"]


@dataclass(frozen=True)
class Attribution:
    culprit: Culprit
    evidence: str
    is_certain: bool = True  # or whether it rests on a search for values in text, which may miss one


@dataclass(frozen=True)
class FaultLocator:
    world: World
    invariants: Invariants
    requests: Requests
    bad_rows: Sequence[Violation]  # in the first state
    doubted: Collection[str]  # tools that take part in a claim that fails, or have no effect

    def blame(self, walk: ReferenceRun) -> Attribution | None:
        if violation := self.invariants.broken_between(self.world._image, walk.goal.start):
            return Attribution("data", f"after its set-up, {violation}")
        if (blame := self._at_first_sight(walk)) is None:
            return None
        if violation := self.bad_row_in(walk.scene, *walk.filling.values.values()):
            return Attribution("data", f"{blame.evidence}, and {violation}")
        return blame

    def _at_first_sight(self, walk: ReferenceRun) -> Attribution | None:
        template, scene = walk.filling.template, walk.scene
        nulls = [name for name, value in walk.filling.values.items() if value is None]
        if empty := [name for name in nulls if f"{{{name}}}" in template.request]:
            return Attribution("data", f"its {empty[0]} is NULL")
        if scene.failure:
            return Attribution(
                "verifier" if scene.failure.part == "verifier" else "tool", scene.failure.summary
            )
        if crash := scene.crash or (walk.attempt and walk.attempt.status == "tool_error" and walk.attempt):
            return Attribution("tool", str(crash))
        if broken := broken_in(scene, self.invariants):
            return Attribution("tool", broken)
        if walk.calls and (blame := self._when_forbidden(walk) or self._when_unsolved(walk)):
            return blame
        if template.required and not walk.goal.required:
            return self._when_free(walk)
        if ambiguity := self.requests.ambiguity(walk):
            return Attribution("task text", ambiguity)
        if unknown := unknowable(walk, self.world):
            return replace(self._tool_or("task text", unknown, walk), is_certain=False)
        if unseen := unseen_answer(walk):
            return replace(self._tool_or("verifier", unseen, walk), is_certain=False)
        return None

    def _when_forbidden(self, walk: ReferenceRun) -> Attribution | None:
        if not (walk.attempt and walk.attempt.accepted):
            return None
        evidence = f"it is to be declined, but {walk.attempt}"
        if violation := self.invariants.broken_between(walk.attempt.before, walk.attempt.after):
            return Attribution("tool", f"{evidence}, and then {violation}")
        return self._tool_or("verifier", evidence, walk)

    def _when_unsolved(self, walk: ReferenceRun) -> Attribution | None:
        if walk.scene.solved:
            return None
        refused = next((effect for effect in walk.scene.work if not effect.accepted), None)
        if refused and not walk.goal.forbidden:
            if walk.needs_no_setup:
                return Attribution("data", f"only because of its set-up, {refused}")
            return self._tool_or("task text", f"it asks for what cannot be done: {refused}", walk)
        missing, stray = walk.goal.compare(walk.end)
        sides = [f"{verb} {_some(side)}" for verb, side in (("lacks", missing), ("adds", stray)) if side]
        otherwise = f"makes the right changes, ends with `{as_reply(walk.calls[-1], None)[:80]}`, and fails"
        evidence = f"its solution {' and '.join(sides) or otherwise}"
        if violation := self.invariants.broken_between(walk.goal.start, walk.goal.end):
            return Attribution("verifier", f"{evidence}; in its goal, {violation}")
        if sign := next(wayward(walk, missing, stray, self.world.claims), None):
            return Attribution("tool", f"{evidence}; {sign}")
        return self._tool_or("verifier", evidence, walk)

    def _when_free(self, walk: ReferenceRun) -> Attribution:
        if walk.goal.start == walk.goal.end:
            return Attribution("task text", "it asks for what is already so")
        return Attribution("verifier", "all that it requires is ignored, or is already so")

    def _tool_or(self, culprit: Culprit, evidence: str, walk: ReferenceRun) -> Attribution:
        if doubted := sorted(walk.tools & set(self.doubted)):
            return Attribution("tool", f"{evidence}; {doubted[0]} is faulty by itself too")
        return Attribution(culprit, evidence)

    def bad_row_in(self, scene: CallTrace, *values: object) -> Violation | None:
        seen = "\n".join(map(str, [*values, *scene.effects, *(effect.result for effect in scene.effects)]))
        return next(
            (bad for bad in self.bad_rows if any(value_pattern(cell).search(seen) for _, cell in bad.row)),
            None,
        )


def _some(changes: Changes) -> str:
    return f"`{str(next(iter(changes)))[:200]}`" + f" and {changes.total() - 1} more" * (changes.total() > 1)
