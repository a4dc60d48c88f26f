"""The layout of a file of questions and answers: which column asks, and what is put around it."""

import re
from dataclasses import dataclass
from typing import Any

from sapwood.envs.files.columns import ColumnValues, TaskTable, is_majority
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
_SEARCHED_CHARACTERS = 1000  # of a cell, for words
_MIN_QUESTION_WORDS = 3  # fewer in a column `problem` are a name, and no second question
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
    """Finds the columns `question` and `answer`, and any options, for one verifier."""

    verifier: str = "exact"
    shows_passages: bool = True  # or the environment has the model search them

    def __call__(self, table: TaskTable) -> dict[str, ColumnValues]:
        stored = _find_questions(table, is_strict=self.verifier != OWN)
        if stored is None:
            classified = classification(table)
            if classified:
                return classified
        if stored is None and "answer" in table.names:
            stored = table.first(_VAGUE)
        if stored is None:
            return {}
        bare, replies = _split_off_replies(stored)
        if self.verifier == OWN:
            columns = self._for_a_function(table, bare, replies)
        else:
            columns = self._for_a_verifier(table, bare, replies)
        return {name: column for name, column in columns.items() if column}

    def _for_a_function(
        self, table: TaskTable, bare: ColumnValues, replies: ColumnValues | None
    ) -> dict[str, ColumnValues | None]:
        """A user's function reads the columns itself, and says how the answer is to be written."""
        is_complete = bare.name == "prompt"  # TRL and verl show it as it is
        questions = bare
        offered = None
        if not is_complete or "context" in table.mapping:
            questions = self._with_material(table, bare)
        if not is_complete or "choices" in table.mapping:
            offered = choices.find_choices(table, bare, is_strict=False)
        if offered:
            questions = prompts.with_options(questions, offered, asks_for_letter=False)
        right = table.find("answer", _PLAIN_ANSWERS) or replies
        return {"question": questions, "answer": right, LETTERED: offered.options if offered else None}

    def _for_a_verifier(
        self, table: TaskTable, bare: ColumnValues, replies: ColumnValues | None
    ) -> dict[str, ColumnValues | None]:
        questions = self._with_material(table, bare)
        offered = choices.find_choices(table, bare, is_strict=True)
        right = offered.answers if offered else answers.find_answers(table, self.verifier, replies)
        if offered:
            if not right and "answer" in table.required:
                raise table.lacking("answer", "answer")
            questions = prompts.with_options(questions, offered, asks_for_letter=True)
        elif right:
            with_abstentions = answers.with_unanswerable(table, right)
            if with_abstentions:
                right = with_abstentions
                questions = prompts.with_way_to_abstain(questions)
            offered = choices.in_the_questions(bare, right)
            if offered:
                right = offered.answers
            elif self.verifier != "numeric":
                right = accepted.with_yes_and_no(right, bare)
        if right:
            questions = prompts.with_unit(table, questions, right)
        if right and self.shows_passages:
            _refuse_incomplete_questions(table, questions, right)
        questions = prompts.with_system(table, questions)
        return {"question": questions, "answer": right, LETTERED: offered.options if offered else None}

    def _with_material(self, table: TaskTable, bare: ColumnValues) -> ColumnValues:
        questions = prompts.with_instruction(table, bare)
        if not self.shows_passages:
            return questions
        questions = prompts.with_passages(table, questions, is_strict=self.verifier != OWN)
        return prompts.with_evidence(table, questions) if "db_id" in table.names else questions


def _refuse_incomplete_questions(table: TaskTable, questions: ColumnValues, right: ColumnValues) -> None:
    """Refuse the file if its questions cannot be the whole task, and an unknown column may be the rest."""
    if table.mapping.keys() & {"question", "context"}:
        return
    reason = _sign_of_missing_part(table, questions, right)
    if not reason:
        return
    unread = table.each(name for name in table.names if name not in (*questions.sources, *right.sources))
    prose = [column for column in unread if column.name not in answers.NAMES and column.mostly(_is_prose)]
    if prose:
        other = max(prose, key=lambda column: len(set(map(str, column.values))))
        raise table.refusal(
            f"the task may be the column {questions.name} alone, or that with the column {other.name}, as "
            f"{reason}. Set env.columns.context=none or env.columns.context={other.name}."
        )


def _sign_of_missing_part(table: TaskTable, questions: ColumnValues, right: ColumnValues) -> str | None:
    texts = list(map(str, questions.values))
    pairs = set(zip(texts, map(str, right.values), strict=True))
    if len(set(texts)) < len(pairs) / 2:
        return "the same question has different answers"
    if questions.sources == ("input",) and not questions.mostly(_is_prose) and "code" in table.names:
        return "its input has no words"
    if len(questions.sources) == 1 and questions.mostly(_speaks_of_a_passage):
        return "its questions speak of a passage that they do not hold"
    return None


def _speaks_of_a_passage(question: Any) -> bool:
    return isinstance(question, str) and len(question) < _SHORT and bool(_OF_A_PASSAGE.search(question))


def _is_prose(value: Any) -> bool:
    words = re.findall(r"(?<!\S)[^\W\d_]{2,}(?!\S)", str(value)[:_SEARCHED_CHARACTERS])
    return len(words) > 1


def _find_questions(table: TaskTable, *, is_strict: bool) -> ColumnValues | None:
    chosen = table.chosen("question")
    if chosen:
        return chosen
    column = table.first(_QUESTIONS)
    if column is None:
        has_options = any(options.option_candidates(table))
        return table.first(_STEMS) if has_options else None
    if column.name == "prompt":
        return _filled_template(table, column) or column
    if all(value in ("cause", "effect") for value in column.filled):  # COPA's
        return column.mapped("What is the more plausible {}?".format)
    if is_strict and column.name == "question":
        _refuse_two_questions(table, column)
    return column


def _filled_template(table: TaskTable, templates: ColumnValues) -> ColumnValues | None:
    """Put each question into its `prompt`, if many share one and so it is only an instruction."""
    questions = table.first(("question", "problem"))
    if not questions or not all(isinstance(text, str) for text in (*templates.filled, *questions.filled)):
        return None
    if is_majority(len(set(templates.filled)), len(set(questions.filled))):
        return None
    placeholder = f"{{{questions.name}}}"

    def fill(question: str, template: str) -> str:
        if placeholder in template:
            return template.replace(placeholder, question)
        return f"{template}\n\n{question}"

    return prompts.edited(questions, templates, fill)


def _refuse_two_questions(table: TaskTable, questions: ColumnValues) -> None:
    """Refuse the file if it also has a column `problem`, which mostly says something else."""

    def are_unrelated(question: Any, problem: Any) -> bool:
        if not (isinstance(question, str) and isinstance(problem, str)):
            return False
        return len(problem.split()) >= _MIN_QUESTION_WORDS and problem.strip() not in question

    problems = table.column("problem")
    if not problems:
        return
    pairs = enumerate(zip(questions.values, problems.values, strict=True))
    differing = [row for row, pair in pairs if are_unrelated(*pair)]
    if is_majority(len(differing), len(table.rows)):
        raise table.undecided("question", questions, problems, differing[0])


def _split_off_replies(column: ColumnValues) -> tuple[ColumnValues, ColumnValues | None]:
    """Part each conversation from its last reply, which is the answer and must not be shown."""
    questions = []
    replies = []
    for value in column.values:
        chat = as_chat(value)
        reply = None
        if column.name != "prompt" and chat and len(chat) > 1 and chat[-1]["role"] == "assistant":
            reply = chat.pop().get("content")
        questions.append(chat or value)
        replies.append(reply)
    has_replies = any(reply is not None for reply in replies)
    reply_column = ColumnValues(replies, column.sources) if has_replies else None
    return ColumnValues(questions, column.sources), reply_column
