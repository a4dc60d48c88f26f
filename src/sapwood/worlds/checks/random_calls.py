"""Calls in orders and with arguments that no solution has, in search of a crash or a broken invariant."""

import random
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from sapwood.core.env import ToolCall
from sapwood.worlds.checks.calls import CallRunner, CallTrace
from sapwood.worlds.checks.claims import broken_in
from sapwood.worlds.invariants import Invariants

WANDERINGS = 2  # from each scene
CALLS = 6


async def wander(scenes: Sequence[CallTrace], runner: CallRunner, invariants: Invariants) -> str | None:
    """Each goes on from within a scene, mostly with the values that its parameters had there."""
    rng = random.Random(0)
    scenes = [scene for scene in scenes if scene.work]
    known = [effect.call for scene in scenes for effect in scene.work]
    for scene in scenes * WANDERINGS:
        near = defaultdict[tuple[str, type], list[Any]](list)
        for name, value in (pair for effect in scene.work for pair in effect.call.arguments.items()):
            near[name, type(value)].append(value)
        calls = [
            ToolCall(
                call.name, {k: rng.choice([v, *near[k, type(v)] * 3]) for k, v in call.arguments.items()}
            )
            for call in rng.choices(known, k=CALLS)
        ]
        played = await runner.rehearse(calls, rng.choice(scene.work).after)
        if problem := played.crash or broken_in(played, invariants):
            return f"In a random order of calls, {problem}"
    return None
