"""Calls in orders and with arguments that no solution has, in search of a crash or a broken invariant."""

import random
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from sapwood.core.env import ToolCall
from sapwood.worlds.checks.calls import CallRunner, CallTrace
from sapwood.worlds.checks.claims import broken_invariant
from sapwood.worlds.invariants import Invariants

SEQUENCES_PER_TRACE = 2
CALLS_PER_SEQUENCE = 6
LOCAL_VALUE_WEIGHT = 3  # against 1 for the value that a call had in its own trace


async def try_random_calls(
    traces: Sequence[CallTrace], runner: CallRunner, invariants: Invariants
) -> str | None:
    """Go on from within each trace with random calls, and describe the first problem that shows."""
    rng = random.Random(0)
    traces = [trace for trace in traces if trace.work]
    known_calls = [effect.call for trace in traces for effect in trace.work]
    for trace in traces * SEQUENCES_PER_TRACE:
        calls = _with_local_values(rng.choices(known_calls, k=CALLS_PER_SEQUENCE), trace, rng)
        start = rng.choice(trace.work).after
        played = await runner.run_from(start, calls)
        problem = played.crash or broken_invariant(played, invariants)
        if problem:
            return f"In a random order of calls, {problem}"
    return None


def _with_local_values(calls: Sequence[ToolCall], trace: CallTrace, rng: random.Random) -> list[ToolCall]:
    """Mostly give each parameter a value that it had in the trace, so that the calls meet the same rows."""
    local_values = defaultdict[tuple[str, type], list[Any]](list)
    for effect in trace.work:
        for name, value in effect.call.arguments.items():
            local_values[name, type(value)].append(value)

    def draw(name: str, value: Any) -> Any:
        return rng.choice([value, *local_values[name, type(value)] * LOCAL_VALUE_WEIGHT])

    return [
        ToolCall(call.name, {name: draw(name, value) for name, value in call.arguments.items()})
        for call in calls
    ]
