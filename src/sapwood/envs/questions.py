"""A task that is a question and its answer: its columns, its prompt, and the built-in verifiers."""

from dataclasses import replace

from sapwood import verifiers
from sapwood.core.env import Opening
from sapwood.core.episode import Score
from sapwood.core.task import Column, Task
from sapwood.envs.files.columns import LayoutColumn
from sapwood.envs.layouts.chats import unrendered
from sapwood.envs.layouts.questions import HEADER_NAMES, LETTERED, QuestionLayout
from sapwood.verifiers.choices import choice

# The layout finds both columns. Their aliases are all that `tasks_version` 1 goes by, so they never change.
QUESTION = LayoutColumn(
    "question",
    ("prompt", "problem", "query", "instruction", "input"),
    identifies=True,
    layout=QuestionLayout(),
    header_names=HEADER_NAMES,
)
ANSWER = Column(
    "answer",
    (
        "ground_truth",
        "reward_model.ground_truth.target",
        "reward_model.ground_truth",
        "answers.text",
        "answers",
        "solution",
        "target",
        "output",
        "label",
    ),
)


def question_columns(*, needs_answer: bool, verifier: str = "exact") -> list[Column]:
    """The columns of a file of questions. `verifier` is a built-in one's name, or "own" for a user's."""
    return [
        replace(QUESTION, layout=QuestionLayout(verifier)),
        replace(ANSWER, required=needs_answer),
        Column("reference", required=False),
    ]


def as_opening(task: Task) -> Opening:
    """The task's question as the model is shown it: a text, or chat messages."""
    question = task.data["question"]
    if question == task.data.get("instruction") and task.data.get("input"):  # Alpaca's layout
        return f"{question}\n\n{task.data['input']}"
    if not isinstance(question, list):
        return unrendered(str(question)) or str(question)
    match question:
        case [{"role": "user", "content": str(text)}]:  # TinyZero's holds a whole chat, already rendered
            return unrendered(text) or question
    return question


def answer_of(task: Task) -> str | None:
    """The task's answer as a text, or the first if several are right."""
    answer = task.data.get("answer")
    if answer in (None, []):
        return None
    return str(answer[0] if isinstance(answer, list) else answer)


def compare(verifier: str, reply: str, task: Task) -> Score:
    """Score a reply against the task's answer, with the built-in verifier of that name."""
    answer = task.data["answer"]
    options = task.data.get(LETTERED)
    if options:
        return choice(reply, options, answer)
    verify = getattr(verifiers, verifier)
    # `exact` takes a list of right answers itself. To the others, a list of numbers is one answer.
    if verifier != "exact" and answer and isinstance(answer, list) and isinstance(answer[0], str):
        return max((verify(reply, accepted) for accepted in answer), key=lambda score: score.success)
    return verify(reply, answer)
