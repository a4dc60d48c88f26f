"""What a harness does to an environment: it steps it, saves its state, and restores that for a fork."""

import copy
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractAsyncContextManager

from sapwood.chat.calls import BadCall
from sapwood.core.env import Action, Step
from sapwood.core.message import Message
from sapwood.envs.errors.tool_errors import ToolBugStep
from sapwood.envs.live import EpisodeEnv, Outage
from sapwood.harness.history import ForkPoint, History

OpenEnv = Callable[[], AbstractAsyncContextManager[EpisodeEnv]]  # each call opens a fresh instance

_DEFINE_SNAPSHOTS = "to fork this environment, define snapshot() and restore()"


async def step_env(env: EpisodeEnv, action: Action | BadCall) -> Step:
    """Take the action. A malformed call is only answered, and changes nothing."""
    if isinstance(action, BadCall):
        return Step((env.refuse(action),))
    return await env.step(action)


def turn_weight(step: Step) -> float:
    """The weight of the turn that led to a step, which is 0 if it met a tool's bug and the episode goes on.

    Leaving the whole episode out would let a model that is failing escape its score by crashing a tool.
    """
    return 0.0 if isinstance(step, ToolBugStep) and not step.done else 1.0


async def snapshot_env(env: EpisodeEnv) -> object | None:
    """A copy of the environment's state, or None if it takes no snapshots."""
    return _copy_snapshot(await env.call("snapshot"))


async def restore_env(env: EpisodeEnv, point: ForkPoint, irreversible_tools: Collection[str]) -> None:
    """Bring a fresh environment to a fork point, from its snapshot or else by replaying the actions."""
    opening = await env.reset(point.seed)
    if point.snapshot is None:
        await _replay(env, point.history, opening, irreversible_tools)
    else:
        await env.call("restore", _copy_snapshot(point.snapshot))


async def _replay(
    env: EpisodeEnv, history: History, opening: Sequence[Message], irreversible_tools: Collection[str]
) -> None:
    if tuple(opening) != history.opening:
        raise _replay_mismatch(turn=1)
    # The results of the first action are what the second turn sees.
    for turn, transition in enumerate(history.transitions, 2):
        action = transition.action
        if action is None:
            continue
        if isinstance(action, Action) and any(call.name in irreversible_tools for call in action.calls):
            raise Outage("state", f"an irreversible tool cannot be replayed; {_DEFINE_SNAPSHOTS}")
        step = await step_env(env, action)
        if tuple(step.observation) != transition.results or tuple(step.images) != transition.images:
            raise _replay_mismatch(turn)


def _replay_mismatch(turn: int) -> Outage:
    return Outage("state", f"a replay saw something else at turn {turn}; {_DEFINE_SNAPSHOTS}")


def _copy_snapshot(snapshot: object) -> object:
    # Forks play at the same time and must share no state, whatever the environment hands out or keeps.
    try:
        return copy.deepcopy(snapshot)
    except Exception as error:
        raise Outage("state", f"a snapshot cannot be copied ({error}); make it of plain values") from None
