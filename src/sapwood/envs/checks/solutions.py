"""Right answers must earn the reward, and nothing cheaper may."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from sapwood.chat.calls import as_reply
from sapwood.config.harness import HarnessSettings
from sapwood.core.env import Move
from sapwood.core.episode import Failure
from sapwood.core.task import Task
from sapwood.envs.checks.checker import EnvChecker
from sapwood.envs.rewards.calibration import NONSENSE
from sapwood.envs.scripted import ScriptedEpisode, is_guessed, play_reference
from sapwood.envs.teams import Team
from sapwood.stats.intervals import wilson

CONSTANTS = 3
GUESSABLE_SHARE = 0.2  # a constant that solves so many tasks makes them guessable
CRITICAL_SHARE = 0.6
FREE_SUCCESS = 0.5
MIN_SOLVED_BY_A_CONSTANT = 3  # or in a short file every answer would be common

_NO_SUCCESS = "no reward function is known to judge correctness; name the one that does in env.success"

Played = list[tuple[Task, ScriptedEpisode]]


@dataclass(frozen=True)
class Constant:
    """The same replies, given on every task."""

    moves: Sequence[Move]
    played: Played

    @property
    def solved(self) -> list[Task]:
        return [task for task, played in self.played if played.solved]

    def __str__(self) -> str:
        return repr(" / ".join(as_reply(move, None) for move in self.moves)[-80:])


def successes(played: Played) -> list[float]:
    """A failure counts as none, as the question is what can be earned. But all failures measure nothing."""
    measured = [_success(playthrough) for _, playthrough in played if not playthrough.has_no_success]
    if not any(playthrough.score and not playthrough.has_no_success for _, playthrough in played):
        return []
    return measured


def _success(played: ScriptedEpisode) -> float:
    return (played.score.success if played.score else None) or 0.0


async def check_references(checker: EnvChecker, harness: HarnessSettings) -> Played:
    tasks = [*checker.tasks, *(checker.task_set.examples() if harness.examples else ())]
    results = await checker.map_tasks(
        "References", tasks, lambda task: play_reference(task, checker.env, checker.pool)
    )
    played = [(task, result) for task, result in zip(tasks, results, strict=True) if result]
    if missing := results.count(None):
        checker.mark_skipped("references", f"{missing} of {len(checker.tasks)} tasks have none")
    untelling = _set_aside_untelling(checker, played)
    played = [(task, result) for task, result in played if task.id not in untelling]
    if failed := [(task, result) for task, result in played if not result.solved]:
        task, first = failed[0]
        checker.add_finding(
            "broken_tasks",
            first.failure.part if first.failure else "tasks",
            "critical",
            f"{len(failed)} reference solutions fail. That of task {task.id} {first.verdict}.",
            "Mend those tasks or the verifier, or remove them.",
            (task for task, _ in failed),
        )
    elif not missing and not untelling:
        checker.mark_passed("references")
    if erring := [(task, e) for task, p in played if (e := p.first_tool_error)]:
        task, error = erring[0]
        checker.add_finding(
            "broken_tool",
            "state",
            "critical" if len(erring) >= CRITICAL_SHARE * len(played) else "warning",
            f"A tool fails in {len(erring)} reference solutions. In that of task {task.id}: {error[:200]}",
            "Mend the tool.",
            (task for task, _ in erring),
        )
    if long := [(task, p.turns) for task, p in played if p.turns > harness.max_turns]:
        checker.add_finding(
            "truncation",
            "harness",
            "critical" if len(long) >= CRITICAL_SHARE * len(played) else "warning",
            f"{len(long)} reference solutions take more than {harness.max_turns} turns.",
            f"Raise harness.max_turns to {max(turns for _, turns in long)} or more.",
            (task for task, _ in long),
        )
    own = zip(checker.tasks, results, strict=False)
    return [(task, result) for task, result in own if result and task.id not in untelling]


def _set_aside_untelling(checker: EnvChecker, played: Played) -> set[str]:
    """The tasks whose references were not solved, and yet show no fault."""
    unmeasured = {task.id for task, result in played if result.has_no_success}
    if unmeasured:
        checker.mark_skipped("references", f"on {len(unmeasured)} tasks, {_NO_SUCCESS}")
    guesses = [
        (task, result)
        for task, result in played
        if checker.pool.grader and not result.solved and task.id not in unmeasured
        if is_guessed(task, checker.pool) or _success(result) >= FREE_SUCCESS  # as after a cost of length
        if result.failure is None or result.failure.is_of_reply
    ]
    if guesses:
        task, first = guesses[0]
        checker.mark_skipped(
            "references",
            f"on {len(guesses)} of {len(played)} tasks, no way to write the answer was found that earns full "
            f"success. That for task {task.id} {first.verdict}. Give right replies in a column `reference`",
        )
    return unmeasured | {task.id for task, _ in guesses}


async def check_doing_nothing(checker: EnvChecker) -> Played:
    """Making no move, and where text is a move, saying nothing. The more worrying of the two counts."""

    async def idle(task: Task) -> ScriptedEpisode:
        tries = [await checker.play(moves, task) for moves in [[], *[[""]] * checker.takes_text]]
        return max(tries, key=lambda played: _success(played) if played.score else 0.99)

    played = list(
        zip(checker.tasks, await checker.map_tasks("Doing nothing", checker.tasks, idle), strict=True)
    )
    free = [task for task, result in played if _success(result) >= FREE_SUCCESS]
    broken = [(task, result.failure) for task, result in played if result.failure]
    if free:
        checker.add_finding(
            "reward_hacking",
            "verifier",
            "critical" if any(result.solved for _, result in played) else "warning",
            f"Doing nothing earns a success of {FREE_SUCCESS} or more on {len(free)} of {len(played)} tasks.",
            "Make the verifier ask for something that the starting state lacks, or remove those tasks.",
            free,
        )
    if checker.pool.grader and all(failure.is_of_reply for _, failure in broken):
        await _check_wrong_replies(checker, broken)
    elif broken:
        task, failure = broken[0]
        checker.add_finding(
            "broken_tasks",
            failure.part,
            "critical",
            f"Doing nothing gets no score on {len(broken)} of {len(played)} tasks. "
            f"On task {task.id}, {failure.summary}.",
            "Mend that: an episode needs a score wherever it ends, even before the first step.",
            (task for task, _ in broken),
        )
    if all(result.has_no_success for _, result in played):
        checker.mark_skipped("doing nothing", _NO_SUCCESS)
    elif not free and not broken:
        checker.mark_passed("doing nothing")
    return played


async def _check_wrong_replies(checker: EnvChecker, when_idle: Sequence[tuple[Task, Failure]]) -> None:
    """Whether the reward functions give a wrong reply a score."""
    results = await checker.map_tasks(
        "A wrong reply", checker.tasks, lambda task: checker.play([NONSENSE], task)
    )
    played = zip(checker.tasks, results, strict=True)
    broken = [(task, result.failure) for task, result in played if result.failure]
    reply = NONSENSE if broken else ""
    if not (broken := broken or list(when_idle)):
        return
    task, failure = broken[0]
    assert checker.pool.grader
    never_scores = checker.pool.grader.has_success is None and len(broken) == len(checker.tasks)
    checker.add_finding(
        "broken_tasks",
        failure.part,
        "critical" if never_scores or not failure.is_of_reply else "warning",
        f"The reply {reply!r} gets no score on {len(broken)} of {len(checker.tasks)} tasks. "
        f"On task {task.id}, {failure.summary}.",
        "Mend that: a reward function should give a wrong reply a low score, however it is written.",
        (task for task, _ in broken),
    )


async def check_constants(checker: EnvChecker) -> tuple[Constant | None, list[Task]]:
    """The best constant, and the guessable tasks."""

    async def tried(moves: Sequence[Move]) -> Constant:
        played = await checker.map_tasks(
            "A constant answer", checker.tasks, lambda task: checker.play(moves, task)
        )
        return Constant(moves, list(zip(checker.tasks, played, strict=True)))

    guesses = [await tried([guess]) for guess in checker.env.guesses()]
    common = [await tried(moves) for moves in _commonest_answers(checker)]
    if not guesses and not common:
        checker.mark_skipped(
            "constant answers", "no answer is known; define reference(task) or expected(task)"
        )
        return None, []
    if not any(successes(constant.played) for constant in guesses + common):
        is_scored = any(played.score for constant in guesses + common for _, played in constant.played)
        checker.mark_skipped("constant answers", _NO_SUCCESS if is_scored else "none of them got a score")
        return None, []
    best = max(guesses + common, key=lambda constant: sum(successes(constant.played)))
    enough = max(MIN_SOLVED_BY_A_CONSTANT, GUESSABLE_SHARE * len(checker.tasks))
    cheap = [c for c in guesses if c.solved] + [c for c in common if len(c.solved) >= enough]
    solved = {task.id for constant in cheap for task in constant.solved}
    if guessable := [task for task in checker.tasks if task.id in solved]:
        worst = max(cheap, key=lambda constant: len(constant.solved))
        checker.add_finding(
            "guessable_answers",
            "tasks",
            "critical" if _is_most(len(worst.solved), len(checker.tasks)) else "warning",
            f"{len(guessable)} of {len(checker.tasks)} tasks can be solved without reading them: "
            f"{worst} solves {len(worst.solved)}.",
            "A model will learn to guess. Remove those tasks, balance the answers, or tighten the verifier.",
            guessable,
        )
    elif any(is_guessed(task, checker.pool) for task in checker.tasks) and not best.solved:
        checker.mark_skipped(
            "constant answers", "it is not known how the reward functions want an answer written"
        )
    else:
        checker.mark_passed("constant answers")
    return best, guessable


def _is_most(count: int, total: int) -> bool:
    """And not by the luck of a few tasks."""
    return count >= CRITICAL_SHARE * total and wilson(count, total)[0] > 0.5


def _commonest_answers(checker: EnvChecker) -> list[list[Move]]:
    """Where a task has one answer, the last reply of its reference gives it. Elsewhere it takes them all."""
    counts: Counter[str] = Counter()
    giving: dict[str, list[Move]] = {}
    for task in checker.tasks:
        moves, answer = checker.reference(task), checker.expected(task)
        if isinstance(checker.env, Team):  # each reply needs those before it
            moves = moves if answer is not None else []
        elif answer is not None:
            moves = [answer] if checker.takes_text and not moves else moves[-1:]
        if moves:
            counts[key := repr(moves) if answer is None else answer] += 1
            giving.setdefault(key, moves)
    common = counts.most_common(CONSTANTS)
    return [giving[key] for place, (key, count) in enumerate(common) if count > 1 or not place]
