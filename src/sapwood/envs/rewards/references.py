"""Guesses at a right reply: where a task keeps its answer, and how a grader may want it written."""

import re
import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sapwood.core.task import Task
from sapwood.envs.questions import answer_of
from sapwood.envs.rewards.inputs import ground_truth_of
from sapwood.verifiers.answers import final_answer

MAX_OWN_FORMS = 8
MAX_MARKER_LENGTH = 60
REFERENCE = "column reference"

Affixes = tuple[str, str]  # the text before an answer, and after it

_THOUGHT = "Let me see."
COMMON_FORMS: tuple[Affixes, ...] = (
    ("", ""),
    ("#### ", ""),
    ("\\boxed{", "}"),
    ("Answer: ", ""),
    ("The answer is ", ""),
    ("<answer>", "</answer>"),
    (f"<think>{_THOUGHT}</think>\n\\boxed{{", "}"),
    (f"<think>{_THOUGHT}</think>\n<answer>", "</answer>"),
    (f"<think>{_THOUGHT}</think>\n<answer>\\boxed{{", "}</answer>"),
    (f"<think>\n{_THOUGHT}\n</think>\n<answer>\n", "\n</answer>"),
    (f"<reasoning>\n{_THOUGHT}\n</reasoning>\n<answer>\n", "\n</answer>\n"),
)

# Every digit and letter becomes another. No digit becomes 0, which could start a number.
_ROTATED = str.maketrans(
    string.digits + string.ascii_lowercase + string.ascii_uppercase,
    "4567891234" + "bcdefghijklmnopqrstuvwxyza" + "BCDEFGHIJKLMNOPQRSTUVWXYZA",
)


@dataclass(frozen=True)
class AnswerForm:
    """How to make a reply of a task's answer."""

    place: str = "answer"  # a key of `answers_in`
    before: str = ""
    after: str = ""

    def right(self, task: Task) -> str | None:
        """The reply that gives the task's answer, if it has one in that place."""
        answer = answers_in(task).get(self.place)
        return None if answer is None else self.around(answer)

    def around(self, answer: str) -> str:
        return f"{self.before}{answer}{self.after}"


def answers_in(task: Task) -> dict[str, str]:
    """Each text that might be the task's answer, by where it was found."""
    found: dict[str, Any] = {REFERENCE: task.data.get("reference")}
    answer = answer_of(task)
    if answer is not None:
        found["answer"] = answer
        found["final answer"] = final_answer(answer)
    truth = ground_truth_of(task.data)
    if isinstance(truth, Mapping):
        found |= {f"ground_truth.{key}": value for key, value in truth.items()}
    found |= {f"column {name}": value for name, value in task.data.items()}
    texts = {place: _as_text(value) for place, value in found.items()}
    return {place: text for place, text in texts.items() if text}


def _as_text(value: Any) -> str:
    first = value[0] if isinstance(value, list) and value else value
    return str(first) if isinstance(first, str | int | float) else ""


def wrong_answer(answer: str) -> str:
    """A wrong answer of the same length and shape, which only a function for correctness tells apart."""
    pieces = re.split(r"(\\[A-Za-z]+)", answer)  # LaTeX's commands stay
    changed = [piece if index % 2 else piece.translate(_ROTATED) for index, piece in enumerate(pieces)]
    wrong = "".join(changed)
    return wrong if wrong != answer else "x" * len(answer)


def own_forms(strings: Sequence[str]) -> list[Affixes]:
    """The forms that a grader's own tags, markers and regular expressions suggest."""
    short = [text for text in strings if len(text) <= MAX_MARKER_LENGTH]
    tags = [tag for text in short for tag in re.findall(r"</(\w+)>", text)]
    forms = [(f"<{tag}>", f"</{tag}>") for tag in tags if tag not in ("think", "reasoning")]
    for text in short:
        around_group = re.fullmatch(r"(.+?)(?<!\\)\(.+(?<!\\)\)(.*)", text)
        if around_group:  # a regular expression, whose group is the answer
            forms.append((_matching(around_group[1]), _matching(around_group[2])))
        elif re.fullmatch(r"[^\\]*[:=>#] ?", text):  # a marker, such as "Final answer:"
            forms.append((text.rstrip() + " ", ""))
    return [form for form in dict.fromkeys(forms) if form not in COMMON_FORMS][:MAX_OWN_FORMS]


def _matching(pattern: str) -> str:
    """A text that a simple regular expression matches."""
    text = re.sub(r"\\s[*+?]?", " ", pattern)
    text = re.sub(r"\(\?\w+\)|(?<!\\)(\.\*\??|[$^?])", "", text)
    return re.sub(r"\\(\W)", r"\1", text)
