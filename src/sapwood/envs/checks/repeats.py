"""Checks that an episode repeats: from its seed, whatever came before it, and from a snapshot."""

import copy
import sys
from collections.abc import Sequence
from typing import Literal

from sapwood.core.digest import digest
from sapwood.core.env import Env, Move
from sapwood.core.task import Task, sample_tasks
from sapwood.envs.checks.checker import EnvChecker
from sapwood.envs.hosts import APPLY
from sapwood.envs.live import Outage
from sapwood.envs.scripted import ScriptedEpisode, play_moves

TASKS = 20

TaskMoves = tuple[Task, list[Move]]

_snapshots: dict[int, object] = {}  # by instance; not on it, as its `restore` may replace all its attributes


async def check_repeats(checker: EnvChecker) -> None:
    """Check determinism, shared state and snapshots. Run it first, before any play could leave a trace."""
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


async def _check_episodes(checker: EnvChecker, scripts: Sequence[TaskMoves]) -> bool:
    """Whether every script repeats, whatever is played before it or beside it."""
    state_before = await _shared_state(checker)
    leaking = list[Task]()
    random_tasks = list[Task]()
    any_task_changed = False
    any_step_scored = False
    next_scripts = [*scripts[1:], *scripts[:1]]
    for (task, moves), next_script in zip(scripts, next_scripts, strict=True):
        changes_task = await _changes_its_task(checker, task, moves)
        any_task_changed |= changes_task
        played, fault = await _replay(checker, task, moves)
        any_step_scored |= bool(played.exchanges and played.score)
        if changes_task or fault == "leak":
            leaking.append(task)
        elif fault == "random":
            random_tasks.append(task)
        elif checker.concurrency > 1:
            interleaved = await _play_interleaved(checker, (task, moves), next_script)
            if _observed(interleaved) != _observed(played):
                leaking.append(task)

    state_after = await _shared_state(checker)
    changed = [name for name, value in state_after.items() if state_before.get(name) != value]
    if changed:  # which explains what looked like chance
        leaking += random_tasks
        random_tasks = []
    if any_task_changed:
        changed.append("task.data")
    if leaking:
        evidence = f"On {len(leaking)} of {len(scripts)} tasks tried, one episode changed another."
        if changed:
            evidence += f" What changed: {', '.join(changed)}."
        checker.add_finding(
            "state_leak",
            "state",
            "critical",
            evidence,
            "Make all state in reset, on self, and copy what you take from task.data before changing it.",
            leaking,
        )
    if random_tasks:
        checker.add_finding(
            "nondeterministic",
            "state",
            "warning",
            f"On {len(random_tasks)} of {len(scripts)} tasks tried, the same seed and replies gave another "
            "observation or score. Runs will not repeat, and a group's rewards will differ by luck.",
            "Draw from random.Random(seed) in reset, and keep clocks and files that outlive an episode out.",
            random_tasks,
        )
    repeats = not leaking and not random_tasks
    for check in ("determinism", "state between episodes"):
        if not any_step_scored:
            checker.mark_skipped(check, "it takes reference solutions that get a score")
        elif repeats:
            checker.mark_passed(check)
    return repeats


async def _replay(
    checker: EnvChecker, task: Task, moves: Sequence[Move]
) -> tuple[ScriptedEpisode, Literal["leak", "random"] | None]:
    """Play the task idly and with its moves, in turn. Gives the first real episode, and any fault."""
    idle = await checker.play([], task)
    idle_again = await checker.play([], task)
    played = await checker.play(moves, task)
    idle_after = await checker.play([], task)
    played_again = await checker.play(moves, task)
    if _observed(idle) != _observed(idle_again):
        return played, "random"
    if _observed(idle_again) != _observed(idle_after):  # it repeated until moves were played in between
        return played, "leak"
    if _observed(played) != _observed(played_again):
        return played, "random"
    return played, None


async def _changes_its_task(checker: EnvChecker, task: Task, moves: Sequence[Move]) -> bool:
    """Whether an episode writes to its task's data."""
    # Episodes on threads share their task, and in a worker each has a copy, so the runs would differ.
    try:
        async with checker.pool.open(task) as live:
            before = await live.call(APPLY, _digest_of_data, task)
            episode = ScriptedEpisode(await live.reset(0))
            for move in moves:
                await episode.play_move(move, live, checker.env)
            await live.call("verify", task)
            after = await live.call(APPLY, _digest_of_data, task)
            return bool(before != after)
    except Outage:  # other checks report it
        return False


async def _shared_state(checker: EnvChecker) -> dict[str, str]:
    try:
        async with checker.pool.open(checker.tasks[0]) as live:
            return dict(await live.call(APPLY, _shared_containers))
    except Outage:
        return {}


async def _play_interleaved(checker: EnvChecker, script: TaskMoves, other: TaskMoves) -> ScriptedEpisode:
    """Play a script, with all of another one between its reset and its first move."""
    # In training, episodes overlap. Shared state that `reset` clears shows only then.
    task, moves = script
    other_task, other_moves = other
    return await play_moves(
        moves, task, checker.env, checker.pool, after_reset=lambda: checker.play(other_moves, other_task)
    )


async def _check_snapshots(checker: EnvChecker, scripts: Sequence[TaskMoves]) -> None:
    if type(checker.env).snapshot is Env.snapshot:
        checker.mark_skipped("snapshots", "the environment has no snapshot()")
        return
    if not scripts:
        checker.mark_skipped("snapshots", "no moves are known")
        return
    problems = []
    for task, moves in scripts:
        try:
            restores = await _restores(checker, task, moves)
        except Outage as outage:
            problems.append((task, str(outage)))
            continue
        if restores is None:
            checker.mark_skipped("snapshots", f"task {task.id} could not be played, or snapshot() gave None")
            return
        if not restores:
            problems.append((task, "what followed differed"))
    if not problems:
        checker.mark_passed("snapshots")
        return
    _, first_problem = problems[0]
    checker.add_finding(
        "broken_snapshot",
        "state",
        "critical",
        f"On {len(problems)} of {len(scripts)} tasks tried, restore did not bring the state back: "
        f"{first_problem}.",
        "Copy all the episode's state deeply, both in snapshot and in restore.",
        (task for task, _ in problems),
    )


async def _restores(checker: EnvChecker, task: Task, moves: Sequence[Move]) -> bool | None:
    """Whether a snapshot taken half-way brings the state back, or None if that cannot be tried."""
    half = len(moves) // 2
    first_half = await checker.play(moves[:half], task)
    whole = await checker.play(moves, task)
    if whole.failure or first_half.score is None:
        return None
    async with checker.pool.open(task) as live:
        start = ScriptedEpisode(await live.reset(0))
        for move in moves[:half]:
            await start.play_move(move, live, checker.env)
        if not await live.call(APPLY, _keep_snapshot):
            return None
        # Twice, as a restore that shares its state with the snapshot works only once.
        for is_last in (False, True):
            branch = copy.deepcopy(start)
            for move in moves[half:]:
                await branch.play_move(move, live, checker.env)
            await live.call(APPLY, _restore_kept, is_last)
            if branch.exchanges != whole.exchanges or await live.verify() != first_half.score:
                return False
    return True


def _observed(episode: ScriptedEpisode) -> object:
    """All of an episode that has to repeat."""
    score = episode.score
    # What reward functions log may differ, and which of them gives success may change as they are seen.
    rewards = score.rewards if score and score.rewards else score
    return episode.opening, episode.exchanges, rewards, episode.failure is None


# These run where the instance lives. Whatever leaves a worker is a copy, which would hide what is shared.


def _digest_of_data(env: Env, task: Task) -> str:
    return digest(dict(task.data))


def _keep_snapshot(env: Env) -> bool:
    _snapshots[id(env)] = env.snapshot()
    return _snapshots[id(env)] is not None


def _restore_kept(env: Env, is_last: bool) -> None:
    snapshot = _snapshots.pop(id(env)) if is_last else _snapshots[id(env)]
    env.restore(snapshot)


def _shared_containers(env: Env) -> dict[str, str]:
    """A hash of each list, dict and set on the class and in its module, which all episodes have in common."""
    env_class = type(env)
    owners = {f"{base.__name__}.": base for base in env_class.__mro__} | {
        "": sys.modules[env_class.__module__]
    }
    return {
        prefix + name: digest(repr(value))
        for prefix, owner in owners.items()
        for name, value in vars(owner).items()
        if isinstance(value, list | dict | set) and not name.startswith("__")
    }
