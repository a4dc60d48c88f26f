"""The layout of a file of questions and answers: which column asks, and what is put around it."""

import re
from dataclasses import dataclass
from typing import Any

from sapwood.envs.files.columns import ColumnValues, TaskTable
from sapwood.envs.layouts import accepted, answers, choices, options, prompts
from sapwood.envs.layouts.chats import as_chat
from sapwood.envs.layouts.classes import classification

LETTERED = "lettered_choices"  # in a task's data: the texts of its options, in the order of their letters
OWN = "own"  # as a verifier: the user's reward function, which reads the columns itself

_CHATS = ("messages", "conversations", "conversation")
_QUESTIONS = (
    "prompt",  # it wins, as in TRL: it is the question with its system message or its template
    "question.stem",
    "question.text",
    "question",
    "problem",
    "query",
    "instruction",
    "input",
    *_CHATS,
    "question_stem",
    "question_text",
    "problem_text",
    "problem_statement",
    "inputs",
    "input_text",
    "squestion",
)
_STEMS = ("ctx", "goal", "sentence", "startphrase", "context", "premise", "text")  # before options alone
_VAGUE = ("content", "text", "task", "q")  # beside a column `answer`
_OF_A_PASSAGE = re.compile(
    r"\b(?:according to|based on|in) th(?:e|is) (?:passage|article|dialogue|conversation|story|report)[,?]",
    re.I,
)
_SHORT = 200  # characters of a question, which so has no passage in it
HEADER_NAMES = {*_QUESTIONS, *answers.NAMES, *options.NAMES, "answerkey", "context", "passage"}
# What a reward function gets as `answer`, unconverted.
_PLAIN_ANSWERS = (
    "answer",
    "ground_truth",
    "reward_model.ground_truth.target",
    "reward_model.ground_truth",
    "final_answer",
    "answers.text",
    "answers",
    *answers.NAMES,
)


@dataclass(frozen=True)
class QuestionLayout:
    verifier: str = "exact"
    shows_passages: bool = True  # or the environment has the model search them

    def __call__(self, table: TaskTable) -> dict[str, ColumnValues]:
        asked = _question(table, is_strict=self.verifier != OWN)
        if asked is None and (classified := classification(table)):
            return classified
        if asked is None and "answer" in table.names:
            asked = table.first(_VAGUE)
        if asked is None:
            return {}
        read = self._for_a_function if self.verifier == OWN else self._for_a_verifier
        found = read(table, *_apart_from_replies(asked))
        return {name: column for name, column in found.items() if column}

    def _for_a_function(
        self, table: TaskTable, asked: ColumnValues, replies: ColumnValues | None
    ) -> dict[str, ColumnValues | None]:
        """A user's function reads the columns itself, and says how the answer is to be written."""
        is_complete = asked.name == "prompt"  # TRL and verl show it as it is
        questions, offered = asked, None
        if not is_complete or "context" in table.mapping:
            questions = self._with_material(table, asked)
        if not is_complete or "choices" in table.mapping:
            offered = choices.find_choices(table, asked, is_strict=False)
        if offered:
            questions = prompts.with_options(questions, offered, is_own=True)
        right = table.find("answer", _PLAIN_ANSWERS) or replies
        return {"question": questions, "answer": right, LETTERED: offered.options if offered else None}

    def _for_a_verifier(
        self, table: TaskTable, asked: ColumnValues, replies: ColumnValues | None
    ) -> dict[str, ColumnValues | None]:
        questions = self._with_material(table, asked)
        if offered := choices.find_choices(table, asked, is_strict=True):
            if not offered.answers and "answer" in table.required:
                raise table.lacking("answer", "answer")
            right = offered.answers
            questions = prompts.with_options(questions, offered, is_own=False)
        elif right := answers.find_answers(table, self.verifier, replies):
            if abstaining := answers.with_unanswerable(table, right):
                right = abstaining
                questions = prompts.with_way_to_abstain(questions)
            if offered := choices.in_the_questions(asked, right):
                right = offered.answers
            elif self.verifier != "numeric":
                right = accepted.with_yes_and_no(right, asked)
        if right:
            questions = prompts.with_unit(table, questions, right)
        if right and self.shows_passages:
            _refuse_a_part_of_the_question(table, questions, right)
        questions = prompts.with_system(table, questions)
        return {"question": questions, "answer": right, LETTERED: offered.options if offered else None}

    def _with_material(self, table: TaskTable, asked: ColumnValues) -> ColumnValues:
        questions = prompts.with_instruction(table, asked)
        if not self.shows_passages:
            return questions
        questions = prompts.with_passages(table, questions, is_strict=self.verifier != OWN)
        return prompts.with_evidence(table, questions) if "db_id" in table.names else questions


def _refuse_a_part_of_the_question(table: TaskTable, questions: ColumnValues, right: ColumnValues) -> None:
    """Where what would be shown cannot be the whole task, and a column of an unknown name may be the rest."""
    if table.mapping.keys() & {"question", "context"}:
        return
    shown = list(map(str, questions.values))
    answered = set(zip(shown, map(str, right.values), strict=True))
    if len(set(shown)) < len(answered) / 2:
        reason = "the same question has different answers"
    elif questions.sources == ("input",) and not questions.mostly(_is_prose) and "code" in table.names:
        reason = "its input has no words"
    elif len(questions.sources) == 1 and questions.mostly(_speaks_of_a_passage):
        reason = "its questions speak of a passage that they do not hold"
    else:
        return
    others = table.each(name for name in table.names if name not in (*questions.sources, *right.sources))
    others = [one for one in others if one.name not in answers.NAMES and one.mostly(_is_prose)]
    if other := max(others, key=lambda one: len(set(map(str, one.values))), default=None):
        raise table.refusal(
            f"the task may be the column {questions.name} alone, or that with the column {other.name}, as "
            f"{reason}. Set env.columns.context=none or env.columns.context={other.name}."
        )


def _speaks_of_a_passage(question: Any) -> bool:
    return isinstance(question, str) and len(question) < _SHORT and bool(_OF_A_PASSAGE.search(question))


def _is_prose(value: Any) -> bool:
    return len(re.findall(r"(?<!\S)[^\W\d_]{2,}(?!\S)", str(value)[:1000])) >= 2


def _question(table: TaskTable, *, is_strict: bool) -> ColumnValues | None:
    if chosen := table.chosen("question"):
        return chosen
    found = table.first(_QUESTIONS)
    if found is None:
        return table.first(_STEMS) if next(options.offers(table), None) else None
    if found.name == "prompt":
        return _filled_template(table, found) or found
    if all(value in ("cause", "effect") for value in found.filled):  # COPA's
        return found.mapped("What is the more plausible {}?".format)
    if is_strict and found.name == "question" and (problem := table.column("problem")):
        _refuse_two_questions(table, found, problem)
    return found


def _filled_template(table: TaskTable, leads: ColumnValues) -> ColumnValues | None:
    """A `prompt` that many different questions share is an instruction, and not the task."""
    questions = table.first(("question", "problem"))
    if not questions or not all(isinstance(text, str) for text in (*leads.filled, *questions.filled)):
        return None
    if 2 * len(set(leads.filled)) > len(set(questions.filled)):
        return None
    gap = f"{{{questions.name}}}"
    return prompts.edited(
        questions, leads, lambda text, lead: lead.replace(gap, text) if gap in lead else f"{lead}\n\n{text}"
    )


def _refuse_two_questions(table: TaskTable, first: ColumnValues, second: ColumnValues) -> None:
    def are_unrelated(ours: Any, theirs: Any) -> bool:
        if not (isinstance(ours, str) and isinstance(theirs, str)) or len(theirs.split()) < 3:
            return False
        return theirs.strip() not in ours

    pairs = enumerate(zip(first.values, second.values, strict=True))
    differing = [row for row, pair in pairs if are_unrelated(*pair)]
    if 2 * len(differing) > len(table.rows):
        raise table.undecided("question", first, second, differing[0])


def _apart_from_replies(asked: ColumnValues) -> tuple[ColumnValues, ColumnValues | None]:
    """A whole conversation ends with the reply that is wanted, which the model must not see."""
    questions, replies = [], []
    for value in asked.values:
        chat = as_chat(value)
        ends_in_reply = asked.name != "prompt" and chat and len(chat) > 1 and chat[-1]["role"] == "assistant"
        replies.append(chat.pop().get("content") if chat and ends_in_reply else None)
        questions.append(chat or value)
    has_replies = any(reply is not None for reply in replies)
    return ColumnValues(questions, asked.sources), ColumnValues(
        replies, asked.sources
    ) if has_replies else None
