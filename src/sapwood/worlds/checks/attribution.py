"""Finding the part at fault when a task's solution, goal and request do not agree.

Tools and goals are written apart, so a fault in either shows as a difference between them.
The claims and invariants are a third, independent source, which says whose fault it is.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from sapwood.chat.calls import as_reply
from sapwood.worlds.checks.calls import CallTrace, value_pattern
from sapwood.worlds.checks.claims import broken_invariant
from sapwood.worlds.checks.reference_runs import ReferenceRun
from sapwood.worlds.checks.requests import RequestIndex, find_unknown_argument, find_unseen_answer
from sapwood.worlds.checks.writes import find_wrong_write
from sapwood.worlds.diff import Changes
from sapwood.worlds.invariants import Invariants, Violation
from sapwood.worlds.world import World

Culprit = Literal["data", "tool", "task text", "verifier", "agent"]


@dataclass(frozen=True)
class Attribution:
    """The part that is at fault, and the evidence for it."""

    culprit: Culprit
    evidence: str
    is_certain: bool = True  # false if it rests on a search for values in text, which may miss one


@dataclass(frozen=True)
class FaultLocator:
    """Attributes a task's fault to a part, with what is known about the whole world."""

    world: World
    invariants: Invariants
    requests: RequestIndex
    bad_rows: Sequence[Violation]  # in the first state
    suspect_tools: Collection[str]  # they take part in a claim that fails, or have no effect

    def locate(self, run: ReferenceRun) -> Attribution | None:
        """Return the part at fault, or None if the task is sound."""
        violation = self.invariants.broken_between(self.world._image, run.goal.start)
        if violation:
            return Attribution("data", f"after its set-up, {violation}")
        attribution = self._apparent_fault(run)
        if attribution is None:
            return None
        # A task that touches a bad row can go wrong in any way, so the row takes the blame.
        violation = self.bad_row_in(run.trace, *run.instance.values.values())
        if violation:
            return Attribution("data", f"{attribution.evidence}, and {violation}")
        return attribution

    def bad_row_in(self, trace: CallTrace, *values: object) -> Violation | None:
        """Return a bad row of the first state that the calls, their results or the `values` name."""
        results = [effect.result for effect in trace.effects]
        text = "\n".join(map(str, [*values, *trace.effects, *results]))
        for violation in self.bad_rows:
            if any(value_pattern(cell).search(text) for _, cell in violation.row):
                return violation
        return None

    def _apparent_fault(self, run: ReferenceRun) -> Attribution | None:
        """Try the explanations in order, from the most certain to the least."""
        return (
            self._null_in_request(run)
            or self._crash(run)
            or self._forbidden_call_accepted(run)
            or self._solution_fails(run)
            or self._nothing_required(run)
            or self._unclear_request(run)
        )

    def _null_in_request(self, run: ReferenceRun) -> Attribution | None:
        for name, value in run.instance.values.items():
            if value is None and f"{{{name}}}" in run.instance.template.request:
                return Attribution("data", f"its {name} is NULL")
        return None

    def _crash(self, run: ReferenceRun) -> Attribution | None:
        """Find an error in a tool or the verifier, or a call that breaks an invariant."""
        trace = run.trace
        if trace.failure:
            culprit: Culprit = "verifier" if trace.failure.part == "verifier" else "tool"
            return Attribution(culprit, trace.failure.summary)
        if trace.crash:
            return Attribution("tool", str(trace.crash))
        if run.forbidden_effect and run.forbidden_effect.crashed:
            return Attribution("tool", str(run.forbidden_effect))
        problem = broken_invariant(trace, self.invariants)
        return Attribution("tool", problem) if problem else None

    def _forbidden_call_accepted(self, run: ReferenceRun) -> Attribution | None:
        effect = run.forbidden_effect
        if not (run.calls and effect and effect.accepted):
            return None
        evidence = f"it is to be declined, but {effect}"
        violation = self.invariants.broken_between(effect.before, effect.after)
        if violation:
            return Attribution("tool", f"{evidence}, and then {violation}")
        return self._suspect_tool_or("verifier", evidence, run)

    def _solution_fails(self, run: ReferenceRun) -> Attribution | None:
        if not run.calls or run.trace.solved:
            return None
        refused = [effect for effect in run.trace.work if not effect.accepted]
        if refused and not run.goal.forbidden:
            if run.refused_by_setup:
                return Attribution("data", f"only because of its set-up, {refused[0]}")
            return self._suspect_tool_or("task text", f"it asks for what cannot be done: {refused[0]}", run)

        # The tools and the goal disagree. The goal is at fault, unless something speaks against a tool.
        missing, stray = run.goal.compare(run.end)
        evidence = f"its solution {_describe_mismatch(run, missing, stray)}"
        violation = self.invariants.broken_between(run.goal.start, run.goal.end)
        if violation:
            return Attribution("verifier", f"{evidence}; in its goal, {violation}")
        wrong_write = find_wrong_write(run, missing, stray, self.world.claims)
        if wrong_write:
            return Attribution("tool", f"{evidence}; {wrong_write}")
        return self._suspect_tool_or("verifier", evidence, run)

    def _nothing_required(self, run: ReferenceRun) -> Attribution | None:
        """Find a template whose `required` makes no change that counts."""
        if run.goal.required or not run.instance.template.required:
            return None
        if run.goal.start == run.goal.end:
            return Attribution("task text", "it asks for what is already so")
        return Attribution("verifier", "all that it requires is ignored, or is already so")

    def _unclear_request(self, run: ReferenceRun) -> Attribution | None:
        ambiguity = self.requests.find_ambiguity(run)
        if ambiguity:
            return Attribution("task text", ambiguity)
        unknown_argument = find_unknown_argument(run, self.world)
        if unknown_argument:
            return replace(self._suspect_tool_or("task text", unknown_argument, run), is_certain=False)
        unseen_answer = find_unseen_answer(run)
        if unseen_answer:
            return replace(self._suspect_tool_or("verifier", unseen_answer, run), is_certain=False)
        return None

    def _suspect_tool_or(self, culprit: Culprit, evidence: str, run: ReferenceRun) -> Attribution:
        """Blame a suspect tool if the task uses one, and otherwise `culprit`."""
        suspects = run.tools.intersection(self.suspect_tools)
        if suspects:
            return Attribution("tool", f"{evidence}; {min(suspects)} is faulty by itself too")
        return Attribution(culprit, evidence)


def _describe_mismatch(run: ReferenceRun, missing: Changes, stray: Changes) -> str:
    differences = []
    if missing:
        differences.append(f"lacks {_summarise(missing)}")
    if stray:
        differences.append(f"adds {_summarise(stray)}")
    if differences:
        return " and ".join(differences)
    return f"makes the right changes, ends with `{as_reply(run.calls[-1], None)[:80]}`, and fails"


def _summarise(changes: Changes) -> str:
    first = f"`{str(next(iter(changes)))[:200]}`"
    others = changes.total() - 1
    return f"{first} and {others} more" if others else first
