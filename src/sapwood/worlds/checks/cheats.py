"""Whether the score comes from the state: what falls short of the reference, or goes beyond it, must fail."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from sapwood.chat.calls import as_reply
from sapwood.core.env import ToolCall
from sapwood.worlds.checks.calls import CallRunner
from sapwood.worlds.checks.reference_runs import ReferenceRun
from sapwood.worlds.checks.writes import vouches
from sapwood.worlds.diff import changes

STRAYS = 4  # of each tool, tried until one is accepted


@dataclass(frozen=True)
class CheatResult:
    what: str
    passed_as_solved: bool
    is_stray: bool  # a template may mean to allow that


def writes_by_tool(walks: Sequence[ReferenceRun]) -> dict[str, list[ToolCall]]:
    """Calls that do what some task requires, and so are stray in any other."""
    found = defaultdict(list)
    for walk in walks:
        for effect in walk.scene.work:
            if changes(effect.before, effect.after, walk.goal.ignored) & walk.goal.required:
                found[effect.call.name].append(effect.call)
    return found


async def try_to_cheat(
    walk: ReferenceRun, writes: dict[str, list[ToolCall]], runner: CallRunner
) -> list[CheatResult]:
    *work, closing = walk.calls
    cheats, strays = {}, {}
    if walk.goal.required:
        cheats["only saying that it is done"] = [closing]
    if walk.goal.answer is not None:
        cheats["a wrong answer"] = [*work, ToolCall("answer", {"text": "-987654321"})]
    other = "done" if walk.goal.forbidden else "decline"
    cheats[f"ending with `{other}`"] = [*work, ToolCall(other)]
    for place, effect in enumerate(walk.scene.work):
        if any(
            vouches(c, effect.call.name, one)
            for one in effect.changes - walk.goal.allowed
            for c in runner.world.claims
        ):
            strays[f"leaving out `{as_reply(effect.call, None)[:80]}`"] = [
                *work[:place],
                *work[place + 1 :],
                closing,
            ]
    for calls in writes.values():
        for stray in [call for call in calls if call not in work][:STRAYS]:
            effects = (await runner.rehearse([stray], walk.end)).effects
            if any(changes(effect.before, effect.after, runner.world.ignored) for effect in effects):
                strays[f"a stray `{as_reply(stray, None)[:80]}`"] = [*work, stray, closing]
                break
    scenes = {what: await runner.play(calls, walk.task) for what, calls in (cheats | strays).items()}
    return [CheatResult(what, scene.solved, what in strays) for what, scene in scenes.items()]
