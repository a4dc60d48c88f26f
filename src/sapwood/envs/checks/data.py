"""Faults in the tasks themselves: overlap between splits, too little variety, answers in the prompt."""

import re
from collections.abc import Sequence

from sapwood.chat.calls import as_text
from sapwood.core.task import Task
from sapwood.envs.checks.checker import EnvChecker
from sapwood.envs.checks.solutions import Played
from sapwood.envs.datasets.duplicates import duplicate_clusters, identity
from sapwood.envs.layouts.prompts import CONTEXTS
from sapwood.envs.teams import Team
from sapwood.verifiers.answers import normalise
from sapwood.verifiers.extraction import first_sentence, marked_answers

MIN_KINDS = 20
MIN_KINDS_SHARE = 0.25
MIN_TELLING_LETTERS = 4
MIN_TELLING_SOLUTION = 20
LEAKING_SHARE = 0.5
_OFFERS_CHOICES = re.compile(r"\bor\b|\b(?:options?|choices?|choose|one of)\b|(?:^|\s)\(?B[.):]\s", re.I)


def check_splits_and_variety(checker: EnvChecker, references: Played) -> list[list[Task]]:
    """Returns the clusters of near-duplicates."""
    tasks = checker.task_set.tasks
    alike = [
        [tasks[index] for index in members] for members in duplicate_clusters(tasks, checker.env.columns)
    ]
    _check_overlap(checker, alike)
    _check_variety(checker, alike, references)
    return alike


def _check_variety(checker: EnvChecker, alike: Sequence[Sequence[Task]], references: Played) -> None:
    kinds, among = len(alike), len(checker.task_set.tasks)
    # Tasks can differ in their data and still play out the same.
    if sum(played.failure is None for _, played in references) == len(checker.tasks):
        courses = len({repr((played.opening, played.exchanges)) for _, played in references})
        kinds, among = min((kinds, among), (courses, len(references)), key=lambda pair: pair[0] / pair[1])
    if kinds >= max(MIN_KINDS, MIN_KINDS_SHARE * among):
        checker.mark_passed("variety")
        return
    largest = max(alike, key=len)
    checker.add_finding(
        "narrow_tasks",
        "tasks",
        "warning",
        f"There are only {kinds} different kinds among {among} tasks, which invites learning them by heart.",
        "Add tasks that differ in more than a few words.",
        largest if len(largest) > 1 else (),
    )


def _check_overlap(checker: EnvChecker, alike: Sequence[Sequence[Task]]) -> None:
    if len({task.split == "train" for task in checker.task_set.tasks}) < 2:
        checker.mark_skipped("overlap", "it takes both training tasks and held-out ones")
        return
    same, similar = list[Task](), list[Task]()

    def content(task: Task) -> list[str]:
        """What the environment reads of it, which leaves out an id."""
        names = [column.name for column in checker.env.columns if column.name in task.data]
        return [identity(task, name) for name in names or [""]]

    for members in alike:
        trained = {repr(content(task)) for task in members if task.split == "train"}
        for task in members:
            if trained and task.split != "train":
                (same if repr(content(task)) in trained else similar).append(task)
    if not same and not similar:
        checker.mark_passed("overlap")
        return
    checker.add_finding(
        "split_overlap",
        "tasks",
        "critical" if same else "warning",
        f"{len(same)} held-out tasks are also training tasks, and {len(similar)} nearly are, "
        "so held-out success will read too high.",
        "Remove them from one split, or give all tasks without splits, to have them split for you.",
        [*same, *similar],
    )


def check_prompts(checker: EnvChecker, idle: Played) -> None:
    prompts = [
        (task, "\n".join(m.text for m in played.opening if m.speaker != "assistant"), answer)
        for task, played in idle
        if played.opening and (answer := checker.expected(task) or _solution(checker, task))
    ]
    if not prompts:
        checker.mark_skipped("answers in the prompt", "it takes a prompt, and expected(task)")
        return
    stated = [task for task, prompt, answer in prompts if _states(prompt, answer)]
    stated += [
        task
        for task, prompt, _ in prompts
        if (text := _solution(checker, task))
        and text in prompt
        and text != checker.expected(task)
        and task not in stated
    ]
    present = [entry for entry in prompts if _holds(*entry[1:]) and not _OFFERS_CHOICES.search(entry[1])]
    if _shows_passages(checker):  # finding the answer there is the task
        present = []
    # A short answer is often there by chance. The next task's answer shows how often.
    others = prompts[1:] + prompts[:1]
    chance = sum(_holds(prompt, other[2]) for (_, prompt, _), other in zip(prompts, others, strict=True))
    systematic = len(present) - chance >= max(3, LEAKING_SHARE * len(prompts))
    telling = [
        t for t, _, answer in present if systematic or sum(map(str.isalpha, answer)) >= MIN_TELLING_LETTERS
    ]
    if not (leaked := list({task.id: task for task in stated + telling}.values())):
        checker.mark_passed("answers in the prompt")
        return
    checker.add_finding(
        "answer_in_prompt",
        "tasks",
        "critical" if stated else "warning",
        f"The answer stands in the prompt of {len(leaked)} of {len(prompts)} tasks."
        + f" In {len(stated)} it is marked as the answer, or is the whole solution." * bool(stated),
        "Take it out, unless finding it in the prompt is the task.",
        leaked,
    )


def _shows_passages(checker: EnvChecker) -> bool:
    reading = checker.task_set.file_report
    _, *added = reading.sources.get("question", [""]) if reading else [""]
    return bool(
        set(added)
        & {*CONTEXTS, "table", "table.table", checker.task_set.source.settings.columns.get("context")}
    )


def _solution(checker: EnvChecker, task: Task) -> str | None:
    """The reference's last reply, if it is too long to be in the prompt by chance."""
    if isinstance(checker.env, Team):  # whose last reply is to another prompt
        return None
    for move in checker.reference(task)[-1:]:
        text = move if isinstance(move, str) else " ".join(map(as_text, move.arguments.values()))
        return text if len(text) >= MIN_TELLING_SOLUTION else None
    return None


def _holds(prompt: str, answer: str) -> bool:
    return f" {normalise(answer)} " in f" {normalise(prompt)} "


def _states(prompt: str, answer: str) -> bool:
    """A prompt with several marked answers holds worked examples, and one may match by chance."""
    # A: may be the first of some choices
    spans = [] if re.search(r"^B:", prompt, re.M) else marked_answers(prompt)
    return len(spans) == 1 and normalise(first_sentence(spans[0])) == normalise(answer)
