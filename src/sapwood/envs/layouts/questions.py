"""A question with all that it needs: its instruction, its passage and its lettered options."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from sapwood.envs.files.columns import Found, Table
from sapwood.envs.layouts import answers, choices, options, passages
from sapwood.envs.layouts.chats import as_chat
from sapwood.verifiers.choices import LETTERS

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
)
_STEMS = ("ctx", "goal", "sentence", "startphrase", "context", "premise", "text")  # before options alone
CONTEXTS = (*passages.NAMES, "article", "story", "narrative", "body", "premise", "flores_passage", "input")
_SYSTEM = ("system", "system_prompt", "system_message")
HEADER_NAMES = {*_QUESTIONS, *answers.NAMES, *options.NAMES, "answerkey", "context", "passage"}

_ONE_LETTER = "Answer with the letter of the right option."
_SEVERAL_LETTERS = "Answer with the letters of all the right options."
_IF_UNANSWERABLE = f'If the passage does not say, reply "{answers.UNANSWERABLE}".'


@dataclass(frozen=True)
class QuestionLayout:
    verifier: str = "exact"
    shows_passages: bool = True  # or the environment has the model search them

    def __call__(self, table: Table) -> dict[str, Found]:
        is_own = self.verifier == OWN
        asked = _question(table, is_strict=not is_own)
        if asked is None:
            return {}
        questions, replies = _apart_from_replies(asked)
        is_complete = is_own and asked.name == "prompt"  # TRL and verl show it as it is
        offered = None if is_complete and "choices" not in table.mapping else self._choices(table, questions)
        found: dict[str, Found] = {}
        if not is_complete:
            questions = _with_instruction(table, questions)
        if self.shows_passages and (not is_complete or "context" in table.mapping):
            questions = _with_passages(table, questions)
            questions = with_evidence(table, questions) if "db_id" in table.names else questions
        if offered:
            questions = _with_options(questions, offered, is_own=is_own)
            found[LETTERED] = offered.options
        if is_own:
            right = table.find("answer", _PLAIN_ANSWERS) or replies
        elif offered and offered.answers:
            right = offered.answers
        elif offered and "answer" in table.required:
            raise table.lacking("answer", "answer")
        else:
            right = answers.find_answers(table, self.verifier, replies)
            if right and (abstaining := answers.with_unanswerable(table, right)):
                right = abstaining
                questions = _edited(questions, questions, lambda text, _: f"{text}\n\n{_IF_UNANSWERABLE}")
        if not is_own:
            questions = _with_system(table, questions)
        return found | {"question": questions} | ({"answer": right} if right else {})

    def _choices(self, table: Table, questions: Found) -> choices.Choices | None:
        return choices.find_choices(table, questions, is_strict=self.verifier != OWN)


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


def with_evidence(table: Table, questions: Found) -> Found:
    """BIRD's hint, which says what the question's words mean in the database."""
    evidence = table.find("evidence", ("evidence", "external_knowledge", "hint"))
    if evidence is None:
        return questions
    return _edited(
        questions, evidence, lambda text, hint: text if str(hint) in text else f"{text}\nEvidence: {hint}"
    )


def _question(table: Table, *, is_strict: bool) -> Found | None:
    if chosen := table.chosen("question"):
        return chosen
    found = table.first(_QUESTIONS)
    if found is None:
        return table.first(_STEMS) if next(options.offers(table), None) else None
    if found.name == "prompt":
        return _filled_template(table, found) or found
    if is_strict and found.name == "question" and (problem := table.column("problem")):
        _refuse_two_questions(table, found, problem)
    return found


def _filled_template(table: Table, prompts: Found) -> Found | None:
    """A `prompt` that many different questions share is an instruction, and not the task."""
    questions = table.first(("question", "problem"))
    if not questions or not all(isinstance(text, str) for text in (*prompts.filled, *questions.filled)):
        return None
    if 2 * len(set(prompts.filled)) > len(set(questions.filled)):
        return None
    gap = f"{{{questions.name}}}"
    return _edited(
        questions, prompts, lambda text, lead: lead.replace(gap, text) if gap in lead else f"{lead}\n\n{text}"
    )


def _refuse_two_questions(table: Table, first: Found, second: Found) -> None:
    def are_unrelated(ours: Any, theirs: Any) -> bool:
        if not (isinstance(ours, str) and isinstance(theirs, str)) or len(theirs.split()) < 3:
            return False
        return theirs.strip() not in ours

    pairs = enumerate(zip(first.values, second.values, strict=True))
    differing = [row for row, pair in pairs if are_unrelated(*pair)]
    if 2 * len(differing) > len(table.rows):
        raise table.undecided("question", first, second, differing[0])


def _apart_from_replies(asked: Found) -> tuple[Found, Found | None]:
    """A whole conversation ends with the reply that is wanted, which the model must not see."""
    questions, replies = [], []
    for value in asked.values:
        chat = as_chat(value)
        ends_in_reply = asked.name != "prompt" and chat and len(chat) > 1 and chat[-1]["role"] == "assistant"
        replies.append(chat.pop().get("content") if chat and ends_in_reply else None)
        questions.append(chat or value)
    has_replies = any(reply is not None for reply in replies)
    return Found(questions, asked.sources), Found(replies, asked.sources) if has_replies else None


def _with_instruction(table: Table, questions: Found) -> Found:
    instruction = table.find("instruction", ["instruction"])
    if "question" in table.mapping and "instruction" not in table.mapping:
        return questions
    if instruction and instruction.name not in questions.sources:
        return _before(questions, instruction)
    return questions


def _with_passages(table: Table, questions: Found) -> Found:
    if "context" in table.mapping:
        columns = list(filter(None, [table.chosen("context")]))
    else:
        taken = {*questions.sources, *table.mapping.values()}
        columns = table.each(name for name in CONTEXTS if name not in taken)
        columns = [column for column in columns if not column.mostly(as_chat)]
    if questions.name == "instruction" and (given := table.column("input")):  # Alpaca's layout
        questions = _edited(questions, given, lambda text, more: f"{text}\n\n{more}")
        columns = [column for column in columns if column.name != "input"]
    if questions.name == "ctx" and (topic := table.column("activity_label")):  # HellaSwag's
        questions = _edited(questions, topic, lambda text, lead: f"{lead}: {text}")
    if "context" not in table.mapping and questions.mostly(as_chat):  # it is written out already
        return questions
    for column in columns:
        listed = column.mapped(passages.out_of_cell).mapped(passages.passages_in)
        if len(listed.filled) == len(column.filled):
            return _before(questions, listed.mapped("\n\n".join))
        if "context" in table.mapping:
            raise table.refusal(
                f"the column {column.name} cannot be read as passages. "
                "Give a text, or a list of texts or of objects with a title and a text."
            )
    return questions


def _before(questions: Found, leads: Found) -> Found:
    def led(text: str, lead: Any) -> str:
        lead = str(lead).strip()
        if lead in text:
            return text
        return lead if lead.endswith(text.strip()) else f"{lead}\n\n{text}"

    return _edited(questions, leads, led)


def _with_options(questions: Found, offered: choices.Choices, *, is_own: bool) -> Found:
    # How to write the answer is for a user's own grader to say.
    request = [] if is_own else ["", _SEVERAL_LETTERS if offered.takes_several else _ONE_LETTER]

    def listed(text: str, texts: Sequence[str]) -> str:
        if _shows_options(text, texts):
            return text
        lines = [f"{letter}. {option}" for letter, option in zip(LETTERS, texts, strict=False)]
        return "\n".join([text.rstrip(), "", *lines, *request])

    return _edited(questions, offered.options, listed)


def _shows_options(text: str, texts: Sequence[str]) -> bool:
    """Under the very letters that they would get."""
    for letter, option in zip(LETTERS, texts, strict=False):
        starts = (match.end() for match in re.finditer(rf"(?<!\w){letter} ?[).:][\s$]*", text, re.I))
        if not any(text.startswith(option.lstrip("$"), start) for start in starts):
            return False
    return True


def _with_system(table: Table, questions: Found) -> Found:
    if not (system := table.find("system", _SYSTEM)):
        return questions
    values = []
    for question, text in zip(questions.values, system.values, strict=True):
        chat = [{"role": "user", "content": question}] if isinstance(question, str) else as_chat(question)
        if chat and isinstance(text, str) and chat[0]["role"] != "system":
            question = [{"role": "system", "content": text}, *chat]
        values.append(question)
    return Found(values, (*questions.sources, *system.sources))


def _edited(questions: Found, parts: Found, edit: Callable[[str, Any], str]) -> Found:
    """Each question, or the last user message of a chat, with its row's part."""

    def edited(question: Any, part: Any) -> Any:
        if question is None or part is None:
            return question
        if not isinstance(question, list):
            return edit(str(question), part)
        chat = as_chat(question) or []
        for message in reversed(chat):
            if message["role"] == "user" and isinstance(message.get("content"), str):
                message["content"] = edit(message["content"], part)
                return chat
        return question

    values = list(map(edited, questions.values, parts.values))
    return Found(values, tuple(dict.fromkeys([*questions.sources, *parts.sources])))
