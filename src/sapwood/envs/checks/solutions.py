"""Checks that right answers earn the reward, and that nothing cheaper does."""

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

CONSTANTS = 3  # of the commonest answers, that are tried on every task
GUESSABLE_SHARE = 0.2  # a constant that solves so many tasks makes them guessable
CRITICAL_SHARE = 0.6
FREE_SUCCESS = 0.5  # the least success for doing nothing that counts as a fault
MIN_SOLVED_BY_A_CONSTANT = 3  # or in a short file every answer would be common

_UNSCORED_RANK = 0.99  # an episode without a score is more worrying than any but a solved one
_QUOTED_CHARACTERS = 80
_NO_SUCCESS = "no reward function is known to judge correctness; name the one that does in env.success"

Played = list[tuple[Task, ScriptedEpisode]]
_Failures = list[tuple[Task, Failure]]


@dataclass(frozen=True)
class ConstantPolicy:
    """The same replies given on every task, and how they fared."""

    moves: Sequence[Move]
    played: Played

    @property
    def solved(self) -> list[Task]:
        return [task for task, episode in self.played if episode.solved]

    def __str__(self) -> str:
        replies = " / ".join(as_reply(move, None) for move in self.moves)
        return repr(replies[-_QUOTED_CHARACTERS:])


def successes(played: Played) -> list[float]:
    """The success of each episode that has a measure of it, or nothing if none was scored.

    An episode that failed counts as 0, as the question is what can be earned.
    """
    measured = [episode for _, episode in played if not episode.has_no_success]
    if not any(episode.score for episode in measured):
        return []
    return list(map(_success, measured))


def _success(episode: ScriptedEpisode) -> float:
    if episode.score is None:
        return 0.0
    return episode.score.success or 0.0


def _failures(played: Played) -> _Failures:
    return [(task, episode.failure) for task, episode in played if episode.failure]


async def check_references(checker: EnvChecker, harness: HarnessSettings) -> Played:
    """Play the reference solutions, and give the episodes of the checked tasks that tell something."""
    examples = checker.task_set.examples() if harness.examples else ()
    tasks = [*checker.tasks, *examples]
    episodes = await checker.map_tasks(
        "References", tasks, lambda task: play_reference(task, checker.env, checker.pool)
    )
    played = [(task, episode) for task, episode in zip(tasks, episodes, strict=True) if episode]
    missing = len(tasks) - len(played)
    if missing:
        checker.mark_skipped("references", f"{missing} of {len(checker.tasks)} tasks have none")
    inconclusive = _skip_inconclusive(checker, played)
    played = [(task, episode) for task, episode in played if task.id not in inconclusive]

    unsolved = [(task, episode) for task, episode in played if not episode.solved]
    if unsolved:
        task, first = unsolved[0]
        checker.add_finding(
            "broken_tasks",
            first.failure.part if first.failure else "tasks",
            "critical",
            f"{len(unsolved)} reference solutions fail. That of task {task.id} {first.verdict}.",
            "Fix those tasks or the verifier, or remove them.",
            (task for task, _ in unsolved),
        )
    elif not missing and not inconclusive:
        checker.mark_passed("references")
    _check_tool_errors(checker, played)
    _check_turn_limit(checker, played, harness.max_turns)

    # The examples come last in `episodes`, so the shorter list cuts them off.
    without_examples = zip(checker.tasks, episodes, strict=False)
    return [(task, episode) for task, episode in without_examples if episode and task.id not in inconclusive]


def _check_tool_errors(checker: EnvChecker, references: Played) -> None:
    errors = [(task, episode.first_tool_error) for task, episode in references if episode.first_tool_error]
    if errors:
        task, error = errors[0]
        checker.add_finding(
            "broken_tool",
            "state",
            "critical" if len(errors) >= CRITICAL_SHARE * len(references) else "warning",
            f"A tool fails in {len(errors)} reference solutions. In that of task {task.id}: {error:.200}",
            "Fix the tool.",
            (task for task, _ in errors),
        )


def _check_turn_limit(checker: EnvChecker, references: Played, max_turns: int) -> None:
    too_long = [(task, episode.turns) for task, episode in references if episode.turns > max_turns]
    if too_long:
        checker.add_finding(
            "truncation",
            "harness",
            "critical" if len(too_long) >= CRITICAL_SHARE * len(references) else "warning",
            f"{len(too_long)} reference solutions take more than {max_turns} turns.",
            f"Raise harness.max_turns to {max(turns for _, turns in too_long)} or more.",
            (task for task, _ in too_long),
        )


def _skip_inconclusive(checker: EnvChecker, references: Played) -> set[str]:
    """Note the tasks whose references were not solved and yet show no fault, and give their ids."""
    unmeasured = {task.id for task, episode in references if episode.has_no_success}
    if unmeasured:
        checker.mark_skipped("references", f"on {len(unmeasured)} tasks, {_NO_SUCCESS}")
    guesses = [
        (task, episode)
        for task, episode in references
        if task.id not in unmeasured and _may_be_a_wrong_guess(checker, task, episode)
    ]
    if guesses:
        task, first = guesses[0]
        checker.mark_skipped(
            "references",
            f"on {len(guesses)} of {len(references)} tasks, no way to write the answer was found that earns "
            f"full success. That for task {task.id} {first.verdict}. "
            "Give right replies in a column `reference`",
        )
    return unmeasured | {task.id for task, _ in guesses}


def _may_be_a_wrong_guess(checker: EnvChecker, task: Task, reference: ScriptedEpisode) -> bool:
    """Whether reward functions may have marked the reference down only for the way that it is written."""
    if not checker.pool.grader or reference.solved:
        return False
    if reference.failure and not reference.failure.is_of_reply:
        return False
    # A right reply may fall a little short of full success, as after a cost of length.
    return is_guessed(task, checker.pool) or _success(reference) >= FREE_SUCCESS


async def check_doing_nothing(checker: EnvChecker) -> Played:
    """Make no move, and where text is a move, say nothing. The more worrying of the two counts."""
    scripts: list[list[Move]] = [[], [""]] if checker.takes_text else [[]]

    async def play_idle(task: Task) -> ScriptedEpisode:
        episodes = [await checker.play(moves, task) for moves in scripts]
        return max(episodes, key=lambda episode: _success(episode) if episode.score else _UNSCORED_RANK)

    episodes = await checker.map_tasks("Doing nothing", checker.tasks, play_idle)
    played = list(zip(checker.tasks, episodes, strict=True))
    free = [task for task, episode in played if _success(episode) >= FREE_SUCCESS]
    failures = _failures(played)
    if free:
        checker.add_finding(
            "reward_hacking",
            "verifier",
            "critical" if any(episode.solved for episode in episodes) else "warning",
            f"Doing nothing earns a success of {FREE_SUCCESS} or more on {len(free)} of {len(played)} tasks.",
            "Make the verifier ask for something that the starting state lacks, or remove those tasks.",
            free,
        )
    if checker.pool.grader and all(failure.is_of_reply for _, failure in failures):
        await _check_wrong_replies(checker, failures)
    elif failures:
        task, failure = failures[0]
        checker.add_finding(
            "broken_tasks",
            failure.part,
            "critical",
            f"Doing nothing gets no score on {len(failures)} of {len(played)} tasks. "
            f"On task {task.id}, {failure.summary}.",
            "Fix that: an episode needs a score wherever it ends, even before the first step.",
            (task for task, _ in failures),
        )
    if all(episode.has_no_success for episode in episodes):
        checker.mark_skipped("doing nothing", _NO_SUCCESS)
    elif not free and not failures:
        checker.mark_passed("doing nothing")
    return played


async def _check_wrong_replies(checker: EnvChecker, idle_failures: _Failures) -> None:
    """Check that the reward functions give a wrong reply a score, and else that they give an empty one."""
    reply = NONSENSE
    failures = _failures(await _play_on_all(checker, "A wrong reply", [reply]))
    if not failures:
        reply = ""
        failures = idle_failures
    if not failures:
        return
    task, failure = failures[0]
    assert checker.pool.grader
    never_scores = checker.pool.grader.has_success is None and len(failures) == len(checker.tasks)
    checker.add_finding(
        "broken_tasks",
        failure.part,
        "critical" if never_scores or not failure.is_of_reply else "warning",
        f"The reply {reply!r} gets no score on {len(failures)} of {len(checker.tasks)} tasks. "
        f"On task {task.id}, {failure.summary}.",
        "Fix that: a reward function should give a wrong reply a low score, however it is written.",
        (task for task, _ in failures),
    )


async def _play_on_all(checker: EnvChecker, title: str, moves: Sequence[Move]) -> Played:
    episodes = await checker.map_tasks(title, checker.tasks, lambda task: checker.play(moves, task))
    return list(zip(checker.tasks, episodes, strict=True))


async def check_constants(checker: EnvChecker) -> tuple[ConstantPolicy | None, list[Task]]:
    """Try the same answer on every task, and give the best such policy and the guessable tasks."""

    async def try_constant(moves: Sequence[Move]) -> ConstantPolicy:
        return ConstantPolicy(moves, await _play_on_all(checker, "A constant answer", moves))

    guesses = [await try_constant([guess]) for guess in checker.env.guesses()]
    common = [await try_constant(moves) for moves in _commonest_answers(checker)]
    policies = guesses + common
    if not policies:
        reason = "no answer is known; define reference(task) or expected(task)"
        checker.mark_skipped("constant answers", reason)
        return None, []
    if not any(successes(policy.played) for policy in policies):
        is_scored = any(episode.score for policy in policies for _, episode in policy.played)
        checker.mark_skipped("constant answers", _NO_SUCCESS if is_scored else "none of them got a score")
        return None, []
    best = max(policies, key=lambda policy: sum(successes(policy.played)))

    # One of the environment's guesses should solve nothing, but a real answer solves its own task.
    min_solved = max(MIN_SOLVED_BY_A_CONSTANT, GUESSABLE_SHARE * len(checker.tasks))
    exploits = [policy for policy in guesses if policy.solved]
    exploits += [policy for policy in common if len(policy.solved) >= min_solved]
    solved_ids = {task.id for policy in exploits for task in policy.solved}
    guessable = [task for task in checker.tasks if task.id in solved_ids]
    if guessable:
        worst = max(exploits, key=lambda policy: len(policy.solved))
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
        reason = "it is not known how the reward functions want an answer written"
        checker.mark_skipped("constant answers", reason)
    else:
        checker.mark_passed("constant answers")
    return best, guessable


def _is_most(count: int, total: int) -> bool:
    """Whether `count` is most of `total`, and not by the luck of a few tasks."""
    return count >= CRITICAL_SHARE * total and wilson(count, total)[0] > 0.5


def _commonest_answers(checker: EnvChecker) -> list[list[Move]]:
    """The moves that give the commonest answer, and those of the next ones if several tasks share them."""
    counts: Counter[str] = Counter()
    moves_by_answer: dict[str, list[Move]] = {}
    for task in checker.tasks:
        reference = checker.reference(task)
        answer = checker.expected(task)
        moves = _moves_that_answer(checker, reference, answer)
        if moves:
            key = repr(moves) if answer is None else answer
            counts[key] += 1
            moves_by_answer.setdefault(key, moves)
    commonest = counts.most_common(CONSTANTS)
    return [moves_by_answer[key] for rank, (key, count) in enumerate(commonest) if count > 1 or rank == 0]


def _moves_that_answer(checker: EnvChecker, reference: list[Move], answer: str | None) -> list[Move]:
    """The moves that give a task's answer: the last of its reference, or all if it has no one answer."""
    if isinstance(checker.env, Team):  # each reply needs those before it
        return reference if answer is not None else []
    if answer is None:
        return reference
    if checker.takes_text and not reference:
        return [answer]
    return reference[-1:]
