"""An episode must repeat: from its seed, whatever came before it, and from a snapshot."""

import copy
import sys
from collections.abc import Sequence

from sapwood.core.digest import digest
from sapwood.core.env import Env, Move
from sapwood.core.task import Task, sample_tasks
from sapwood.envs.checks.checker import EnvChecker
from sapwood.envs.hosts import APPLY
from sapwood.envs.live import Outage
from sapwood.envs.scripted import ScriptedEpisode, play_moves

TASKS = 20

Script = tuple[Task, list[Move]]

_snapshots: dict[int, object] = {}  # by instance; not on it, as its `restore` may replace all its attributes


async def check_repeats(checker: EnvChecker) -> None:
    """To be run first, while nothing has been played that could have left a trace."""
    if checker.task_set.source.models:
        for check in ("determinism", "state between episodes", "snapshots"):
            checker.mark_skipped(check, "a model takes part in the environment, and need not repeat itself")
        return
    tasks = sample_tasks(checker.tasks, TASKS)
    scripts = [(task, checker.reference(task) or list(checker.env.guesses())[:1]) for task in tasks]
    if await _check_episodes(checker, scripts):
        await _check_snapshots(checker, [(task, moves) for task, moves in scripts if moves])
    else:
        checker.mark_skipped("snapshots", "episodes do not repeat even without them")


async def _check_episodes(checker: EnvChecker, scripts: Sequence[Script]) -> bool:
    shared = await _shared_state(checker)
    leaking = list[Task]()
    drifting = list[Task]()
    changed = False
    stepped = False
    for (task, moves), other in zip(scripts, [*scripts[1:], *scripts[:1]], strict=True):
        changes_task = await _changes_its_task(checker, task, moves)
        idle, idle_again, played, idle_after, played_again = [
            await checker.play(script, task) for script in ([], [], moves, [], moves)
        ]
        stepped |= bool(played.exchanges and played.score)
        changed |= changes_task
        if changes_task or _seen(idle) == _seen(idle_again) != _seen(idle_after):
            leaking.append(task)
        elif _seen(idle) != _seen(idle_again) or _seen(played) != _seen(played_again):
            drifting.append(task)
        elif checker.concurrency > 1 and _seen(await _interrupted(checker, (task, moves), other)) != _seen(
            played
        ):
            leaking.append(task)
    suspects = [name for name, value in (await _shared_state(checker)).items() if shared.get(name) != value]
    if suspects:
        leaking, drifting = leaking + drifting, []
    if leaking:
        carriers = ", ".join(suspects + ["task.data"] * changed)
        checker.add_finding(
            "state_leak",
            "state",
            "critical",
            f"On {len(leaking)} of {len(scripts)} tasks tried, one episode changed another."
            + f" What changed: {carriers}." * bool(carriers),
            "Make all state in reset, on self, and copy what you take from task.data before changing it.",
            leaking,
        )
    if drifting:
        checker.add_finding(
            "nondeterministic",
            "state",
            "warning",
            f"On {len(drifting)} of {len(scripts)} tasks tried, the same seed and replies gave another "
            "observation or score. Runs will not repeat, and a group's rewards will differ by luck.",
            "Draw from random.Random(seed) in reset, and keep clocks and files that outlive an episode out.",
            drifting,
        )
    if not stepped:
        for check in ("determinism", "state between episodes"):
            checker.mark_skipped(check, "it takes reference solutions that get a score")
    elif not leaking and not drifting:
        checker.mark_passed("determinism")
        checker.mark_passed("state between episodes")
    return not leaking and not drifting


async def _changes_its_task(checker: EnvChecker, task: Task, moves: Sequence[Move]) -> bool:
    """Episodes on threads share their task, and in a worker each has a copy, so the runs would differ."""
    try:
        async with checker.pool.open(task) as live:
            before = await live.call(APPLY, _digest_of_data, task)
            played = ScriptedEpisode(await live.reset(0))
            for move in moves:
                await played.play_move(move, live, checker.env)
            await live.call("verify", task)
            return bool(before != await live.call(APPLY, _digest_of_data, task))
    except Outage:  # other checks report it
        return False


async def _shared_state(checker: EnvChecker) -> dict[str, str]:
    try:
        async with checker.pool.open(checker.tasks[0]) as live:
            return dict(await live.call(APPLY, _shared_containers))
    except Outage:
        return {}


async def _interrupted(checker: EnvChecker, ours: Script, other: Script) -> ScriptedEpisode:
    """In training, episodes overlap. Shared state that `reset` clears shows only then."""
    return await play_moves(
        ours[1], ours[0], checker.env, checker.pool, lambda: checker.play(other[1], other[0])
    )


async def _check_snapshots(checker: EnvChecker, scripts: Sequence[Script]) -> None:
    problems = []
    offered = type(checker.env).snapshot is not Env.snapshot
    if not offered or not scripts:
        checker.mark_skipped(
            "snapshots", "no moves are known" if offered else "the environment has no snapshot()"
        )
        return
    for task, moves in scripts:
        try:
            if (restores := await _restores(checker, task, moves)) is None:
                checker.mark_skipped(
                    "snapshots", f"task {task.id} could not be played, or snapshot() gave None"
                )
                return
            problems += [] if restores else [(task, "what followed differed")]
        except Outage as outage:
            problems.append((task, str(outage)))
    if not problems:
        checker.mark_passed("snapshots")
        return
    checker.add_finding(
        "broken_snapshot",
        "state",
        "critical",
        f"On {len(problems)} of {len(scripts)} tasks tried, restore did not bring the state back: "
        f"{problems[0][1]}.",
        "Copy all the episode's state deeply, both in snapshot and in restore.",
        (task for task, _ in problems),
    )


async def _restores(checker: EnvChecker, task: Task, moves: Sequence[Move]) -> bool | None:
    """Twice from one snapshot, as a restore that shares its state with the snapshot works only once."""
    half = len(moves) // 2
    score_at_half = (await checker.play(moves[:half], task)).score
    whole = await checker.play(moves, task)
    if whole.failure or score_at_half is None:
        return None
    async with checker.pool.open(task) as live:
        start = ScriptedEpisode(await live.reset(0))
        for move in moves[:half]:
            await start.play_move(move, live, checker.env)
        if not await live.call(APPLY, _keep_snapshot):
            return None
        for is_last in (False, True):
            branch = copy.deepcopy(start)
            for move in moves[half:]:
                await branch.play_move(move, live, checker.env)
            await live.call(APPLY, _restore_kept, is_last)
            if branch.exchanges != whole.exchanges or await live.verify() != score_at_half:
                return False
    return True


def _seen(played: ScriptedEpisode) -> object:
    score = played.score
    # What reward functions log may differ, and which of them gives success may change as they are seen.
    verdict = score.rewards if score and score.rewards else score
    return played.opening, played.exchanges, verdict, played.failure is None


# These run where the instance lives. Whatever leaves a worker is a copy, which would hide what is shared.


def _digest_of_data(env: Env, task: Task) -> str:
    return digest(dict(task.data))


def _keep_snapshot(env: Env) -> bool:
    snapshot = _snapshots[id(env)] = env.snapshot()
    return snapshot is not None


def _restore_kept(env: Env, is_last: bool) -> None:
    env.restore(_snapshots.pop(id(env)) if is_last else _snapshots[id(env)])


def _shared_containers(env: Env) -> dict[str, str]:
    """Those on the class and in its module, which all episodes have in common."""
    kind = type(env)
    owners = {f"{base.__name__}.": base for base in kind.__mro__} | {"": sys.modules[kind.__module__]}
    return {
        prefix + name: digest(repr(value))
        for prefix, owner in owners.items()
        for name, value in vars(owner).items()
        if isinstance(value, list | dict | set) and not name.startswith("__")
    }
