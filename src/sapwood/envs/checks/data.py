"""Faults in the tasks themselves: overlap between splits, too little variety, answers in the prompt."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from sapwood.chat.calls import as_text
from sapwood.core.task import Task
from sapwood.envs.checks.checker import EnvChecker
from sapwood.envs.checks.solutions import Played
from sapwood.envs.datasets.duplicates import column_text, duplicate_clusters
from sapwood.envs.layouts.prompts import CONTEXTS
from sapwood.envs.teams import Team
from sapwood.verifiers.answers import normalise
from sapwood.verifiers.extraction import first_sentence, marked_answers

MIN_KINDS = 20
MIN_KINDS_SHARE = 0.25
# A shorter answer or solution may well be in a prompt by chance.
MIN_LEAKED_LETTERS = 4
MIN_LEAKED_SOLUTION = 20
# If so many more prompts hold their answer than chance explains, a short answer counts too.
LEAKING_SHARE = 0.5
MIN_LEAKING_TASKS = 3
_OFFERS_CHOICES = re.compile(r"\bor\b|\b(?:options?|choices?|choose|one of)\b|(?:^|\s)\(?B[.):]\s", re.I)


@dataclass(frozen=True)
class _TaskPrompt:
    """A task's prompt, and the answer that it should not give away."""

    task: Task
    text: str
    answer: str


def check_splits_and_variety(checker: EnvChecker, references: Played) -> list[list[Task]]:
    """Look for tasks that are in two splits or too much alike, and give the clusters of near-duplicates."""
    tasks = checker.task_set.tasks
    indices = duplicate_clusters(tasks, checker.env.columns)
    clusters = [[tasks[index] for index in cluster] for cluster in indices]
    _check_overlap(checker, clusters)
    _check_variety(checker, clusters, references)
    return clusters


def _check_variety(checker: EnvChecker, clusters: Sequence[Sequence[Task]], references: Played) -> None:
    kinds = len(clusters)
    among = len(checker.task_set.tasks)
    # Tasks can differ in their data and still play out the same.
    if sum(episode.failure is None for _, episode in references) == len(checker.tasks):
        trajectories = len({repr((episode.opening, episode.exchanges)) for _, episode in references})
        if trajectories / len(references) < kinds / among:
            kinds = trajectories
            among = len(references)
    if kinds >= max(MIN_KINDS, MIN_KINDS_SHARE * among):
        checker.mark_passed("variety")
        return
    largest = max(clusters, key=len)
    checker.add_finding(
        "narrow_tasks",
        "tasks",
        "warning",
        f"There are only {kinds} different kinds among {among} tasks, which invites learning them by heart.",
        "Add tasks that differ in more than a few words.",
        largest if len(largest) > 1 else (),
    )


def _check_overlap(checker: EnvChecker, clusters: Sequence[Sequence[Task]]) -> None:
    splits = {task.split for task in checker.task_set.tasks}
    if "train" not in splits or splits == {"train"}:
        checker.mark_skipped("overlap", "it takes both training tasks and held-out ones")
        return

    def content(task: Task) -> tuple[str, ...]:
        """What the environment reads of it, which leaves out an id."""
        names = [column.name for column in checker.env.columns if column.name in task.data]
        return tuple(column_text(task, name) for name in names or [""])

    same = []
    similar = []
    for cluster in clusters:
        trained = {content(task) for task in cluster if task.split == "train"}
        for task in cluster:
            if not trained or task.split == "train":
                continue
            if content(task) in trained:
                same.append(task)
            else:
                similar.append(task)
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
    """Look for prompts that give their answer away. `idle` are episodes that show each task's opening."""
    prompts = _prompts_with_answers(checker, idle)
    if not prompts:
        checker.mark_skipped("answers in the prompt", "it takes a prompt, and expected(task)")
        return
    stated = [prompt.task for prompt in prompts if _states_answer(prompt.text, prompt.answer)]
    for prompt in prompts:
        if _contains_solution(checker, prompt) and prompt.task not in stated:
            stated.append(prompt.task)
    # In reading comprehension, finding the answer in the prompt is the task.
    mentioned = [] if _shows_passages(checker) else _tasks_that_mention_answer(prompts)
    leaked = {task.id: task for task in stated + mentioned}
    if not leaked:
        checker.mark_passed("answers in the prompt")
        return
    evidence = f"The answer stands in the prompt of {len(leaked)} of {len(prompts)} tasks."
    if stated:
        evidence += f" In {len(stated)} it is marked as the answer, or is the whole solution."
    checker.add_finding(
        "answer_in_prompt",
        "tasks",
        "critical" if stated else "warning",
        evidence,
        "Take it out, unless finding it in the prompt is the task.",
        leaked.values(),
    )


def _prompts_with_answers(checker: EnvChecker, idle: Played) -> list[_TaskPrompt]:
    prompts = []
    for task, episode in idle:
        if not episode.opening:
            continue
        answer = checker.expected(task) or _solution(checker, task)
        if answer:
            text = "\n".join(message.text for message in episode.opening if message.speaker != "assistant")
            prompts.append(_TaskPrompt(task, text, answer))
    return prompts


def _tasks_that_mention_answer(prompts: Sequence[_TaskPrompt]) -> list[Task]:
    mentioning = [
        prompt
        for prompt in prompts
        if _mentions(prompt.text, prompt.answer) and not _OFFERS_CHOICES.search(prompt.text)
    ]
    # A short answer is often there by chance. The next task's answer shows how often.
    shifted = [*prompts[1:], prompts[0]]
    by_chance = sum(
        _mentions(prompt.text, other.answer) for prompt, other in zip(prompts, shifted, strict=True)
    )
    if len(mentioning) - by_chance >= max(MIN_LEAKING_TASKS, LEAKING_SHARE * len(prompts)):
        return [prompt.task for prompt in mentioning]
    return [
        prompt.task for prompt in mentioning if sum(map(str.isalpha, prompt.answer)) >= MIN_LEAKED_LETTERS
    ]


def _shows_passages(checker: EnvChecker) -> bool:
    """Whether the layout of the task file added a passage or a table to the question."""
    report = checker.task_set.file_report
    if report is None:
        return False
    added_columns = report.sources.get("question", ())[1:]
    passage_columns = {
        *CONTEXTS,
        "table",
        "table.table",
        checker.task_set.source.settings.columns.get("context"),
    }
    return not passage_columns.isdisjoint(added_columns)


def _contains_solution(checker: EnvChecker, prompt: _TaskPrompt) -> bool:
    solution = _solution(checker, prompt.task)
    return solution is not None and solution in prompt.text and solution != checker.expected(prompt.task)


def _solution(checker: EnvChecker, task: Task) -> str | None:
    """The reference's last reply, if it is too long to be in the prompt by chance."""
    if isinstance(checker.env, Team):  # whose last reply is to another prompt
        return None
    moves = checker.reference(task)
    if not moves:
        return None
    last = moves[-1]
    text = last if isinstance(last, str) else " ".join(map(as_text, last.arguments.values()))
    return text if len(text) >= MIN_LEAKED_SOLUTION else None


def _mentions(prompt: str, answer: str) -> bool:
    return f" {normalise(answer)} " in f" {normalise(prompt)} "


def _states_answer(prompt: str, answer: str) -> bool:
    """Whether the prompt marks its own answer as the answer."""
    if re.search(r"^B:", prompt, re.M):  # then "A:" is the first of some choices
        return False
    # A prompt with several marked answers holds few-shot examples, and one may match by chance.
    spans = marked_answers(prompt)
    return len(spans) == 1 and normalise(first_sentence(spans[0])) == normalise(answer)
