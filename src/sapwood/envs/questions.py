"""A task that is a question and its answer: its columns, its prompt, and the built-in verifiers."""

from dataclasses import replace

from sapwood import verifiers
from sapwood.core.env import Opening
from sapwood.core.episode import Score
from sapwood.core.task import Column, Task

# As in TRL, `prompt` wins: it is the question with its system message or its template.
QUESTION = Column(
    "question", ("prompt", "question", "problem", "query", "instruction", "input"), identifies=True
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
    return [QUESTION, replace(ANSWER, required=needs_answer), Column("reference", required=False)]


def as_opening(task: Task) -> Opening:
    question = task.data["question"]
    if question == task.data.get("instruction") and task.data.get("input"):  # Alpaca's layout
        return f"{question}\n\n{task.data['input']}"
    return question if isinstance(question, list) else str(question)


def answer_of(task: Task) -> str | None:
    answer = task.data.get("answer")
    return None if answer in (None, []) else str(answer[0] if isinstance(answer, list) else answer)


def compare(verifier: str, reply: str, task: Task) -> Score:
    return getattr(verifiers, verifier)(reply, task.data["answer"])
