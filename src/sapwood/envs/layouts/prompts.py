"""Adds to a question what the model needs with it: its instruction, passages, table, unit and options."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from sapwood.envs.files.columns import ColumnValues, TaskTable, decoded, evenly_sampled, is_majority
from sapwood.envs.layouts import passages
from sapwood.envs.layouts.answers import NAMES as ANSWERS
from sapwood.envs.layouts.answers import UNANSWERABLE
from sapwood.envs.layouts.chats import as_chat
from sapwood.envs.layouts.choices import Choices
from sapwood.envs.layouts.units import find_units
from sapwood.verifiers.answers import final_answer, normalise
from sapwood.verifiers.choices import LETTERS
from sapwood.verifiers.extraction import marked_answers

CONTEXTS = (
    *passages.NAMES,
    "article",
    "story",
    "narrative",
    "body",
    "premise",
    "premises",
    "scenario",
    "knowledge",
    "flores_passage",
    "dialogue",
    "dialog",
    "para",
    "evidence",
    "input",
    "text",
)
_BACKGROUNDS = ("background", "theory", "rules", "situation")  # each is shown, beside any passage
_MAY_GIVE_THE_ANSWER = ("text", "knowledge", "input", "body", *_BACKGROUNDS)
_SENTENCE = re.compile(r"[.!?]|(?:\S+\s+){5}\S")  # or six words
_SEARCHED_CHARACTERS = 200
_CHAT_MARKUP = re.compile(r"\[/INST\]|<\|\w+\|>|<start_of_turn>|### ?(?:Response|Assistant)")
_SAMPLED_ROWS = 200
_SYSTEM = ("system", "system_prompt", "system_message")
_ONE_LETTER = "Answer with the letter of the right option."
_SEVERAL_LETTERS = "Answer with the letters of all the right options."


def with_instruction(table: TaskTable, questions: ColumnValues) -> ColumnValues:
    """Put the column `instruction` before the questions, unless the recipe has chosen those alone."""
    if "question" in table.mapping and "instruction" not in table.mapping:
        return questions
    instruction = table.find("instruction", ["instruction"])
    if instruction and instruction.name not in questions.sources:
        return _prepend(questions, instruction)
    return questions


def with_passages(table: TaskTable, bare: ColumnValues, *, is_strict: bool) -> ColumnValues:
    """Put the passages and the table before the `bare` questions.

    Unless `is_strict`, what may be a passage or a solution is left out, and the file is not refused.
    """
    questions = _with_second_part(table, bare)
    chosen = table.chosen("context")
    if chosen:
        texts = _as_passages(chosen)
        if not texts:
            raise table.refusal(
                f"the column {chosen.name} cannot be read as passages. "
                "Give a text, or a list of texts or of objects with a title and a text."
            )
        return _prepend(questions, texts)
    if table.is_off("context") or bare.mostly(as_chat):  # a chat is written out already
        return questions
    taken = {*questions.sources, *table.mapping.values()}

    def passages_among(names: Iterable[str]) -> Iterator[ColumnValues]:
        for column in table.each(name for name in names if name not in taken):
            texts = _as_passages(column) if _is_a_passage(column, bare) else None
            if texts and not _gives_the_answer(table, texts, bare, is_strict=is_strict):
                yield texts

    # The prompt is built from its end. FinQA's report has a text on each side of its table.
    for lines in _lines(table, "post_text"):
        questions = _prepend(questions, lines)
    questions = _with_table(table, questions)
    parts = _lines(table, "pre_text")
    parts += islice(passages_among(CONTEXTS), 1)
    parts += passages_among(_BACKGROUNDS)
    if "lecture" in table.names:  # ScienceQA's hint is its context. Elsewhere a hint is optional help
        parts += passages_among(["hint"])
    for part in reversed(parts):
        questions = _prepend(questions, part)
    return questions


def _with_second_part(table: TaskTable, questions: ColumnValues) -> ColumnValues:
    """Join the two columns in which Alpaca and HellaSwag each keep a question."""
    if questions.name == "instruction":
        inputs = table.column("input")
        if inputs:
            return edited(questions, inputs, lambda text, more: f"{text}\n\n{more}")
    if questions.name == "ctx":
        topics = table.column("activity_label")
        if topics:
            return edited(questions, topics, lambda text, topic: f"{topic}: {text}")
    return questions


def _lines(table: TaskTable, name: str) -> list[ColumnValues]:
    """The column, if there is one, as a text with a line for each item."""
    columns = filter(None, map(_as_passages, table.each([name])))
    return [column.mapped(lambda text: text.replace("\n\n", "\n")) for column in columns]


def _as_passages(column: ColumnValues) -> ColumnValues | None:
    """Each row's passages as one text, or None if a row holds something else."""
    lists = column.mapped(passages.out_of_cell).mapped(passages.passages_in)
    return lists.mapped("\n\n".join) if len(lists.filled) == len(column.filled) else None


def _is_a_passage(column: ColumnValues, questions: ColumnValues) -> bool:
    if column.name == "evidence":  # as a bare text, it is more often the reason for the answer
        return column.mostly(
            lambda value: isinstance(value, list) and all(isinstance(item, dict) for item in value)
        )
    if column.name == "text":  # it may be the whole example written out, with its answer
        pairs = zip(column.values, questions.values, strict=True)
        repeating = sum(str(question).strip() in str(text) for text, question in pairs)
        is_written_out = is_majority(repeating, len(column.filled)) or column.mostly(_has_chat_markup)
        return questions.name != "instruction" and not is_written_out
    if column.name in (*_BACKGROUNDS, "para"):  # or it is a label, such as a colour or a field of study
        return column.mostly(lambda value: _SENTENCE.search(str(value)[:_SEARCHED_CHARACTERS]))
    return not column.mostly(as_chat)


def _has_chat_markup(value: Any) -> bool:
    return bool(_CHAT_MARKUP.search(str(value)))


def _gives_the_answer(
    table: TaskTable, texts: ColumnValues, questions: ColumnValues, *, is_strict: bool
) -> bool:
    """Whether a column with a vague name is the solution. A passage may hold the answer too."""
    answers = table.chosen("answer") or table.first(ANSWERS)
    if texts.name not in _MAY_GIVE_THE_ANSWER or not answers:
        return False
    pairs = [pair for pair in zip(texts.values, answers.values, strict=True) if None not in pair]
    pairs = [
        (text, normalise(final_answer(str(answer)))) for text, answer in evenly_sampled(pairs, _SAMPLED_ROWS)
    ]
    marking = sum(_has_words(" ".join(marked_answers(text)), answer) for text, answer in pairs)
    if is_majority(marking, len(pairs)):
        return True
    # An answer that is not marked counts only in a column `text` that follows the question.
    names = list(table.names)
    if texts.name != "text" or questions.name not in names[: names.index("text")]:
        return False
    containing = sum(_has_words(text, answer) for text, answer in pairs)
    if not is_majority(containing, len(pairs)):
        return False
    if is_strict:
        raise table.refusal(
            "the column text may be a passage to read or the solution, as it follows the question and holds "
            "the answer. Set env.columns.context=text or env.columns.context=none."
        )
    return True


def _has_words(text: str, words: str) -> bool:
    return bool(words) and f" {words} " in f" {normalise(text)} "


def _with_table(table: TaskTable, questions: ColumnValues) -> ColumnValues:
    column = table.first(("table.table", "table"))
    if not column or not column.mostly(_as_table):
        return questions
    questions = _prepend(questions, column.mapped(_as_table))
    title = table.first(("table_title", "table_caption"))
    return edited(questions, title, lambda text, lead: f"{lead}\n{text}") if title else questions


def _as_table(value: Any) -> str | None:
    """A table as lines of text, or None if the cell holds only a table's name."""
    rows = decoded(value)
    if isinstance(rows, dict) and isinstance(rows.get("rows"), list):
        rows = [rows.get("header", []), *rows["rows"]]
    if isinstance(rows, list) and all(isinstance(row, list) for row in rows):
        return "\n".join(" | ".join(map(str, row)) for row in rows if row)
    return value if isinstance(value, str) and len(value.split()) > 1 else None


def with_evidence(table: TaskTable, questions: ColumnValues) -> ColumnValues:
    """Append BIRD's hint, which says what the question's words mean in the database."""
    evidence = table.find("evidence", ("evidence", "external_knowledge", "hint"))
    if evidence is None:
        return questions
    return edited(
        questions, evidence, lambda text, hint: text if str(hint) in text else f"{text}\nEvidence: {hint}"
    )


def with_way_to_abstain(questions: ColumnValues) -> ColumnValues:
    request = f'If the passage does not say, reply "{UNANSWERABLE}".'
    return edited(questions, questions, lambda text, _: f"{text}\n\n{request}")


def _prepend(questions: ColumnValues, leads: ColumnValues) -> ColumnValues:
    """Put each row's lead before its question, without repeating a text that the other holds."""

    def with_lead(text: str, lead: Any) -> str:
        lead = str(lead).strip()
        if lead in text:
            return text
        return lead if lead.endswith(text.strip()) else f"{lead}\n\n{text}"

    return edited(questions, leads, with_lead)


def with_unit(table: TaskTable, questions: ColumnValues, answers: ColumnValues) -> ColumnValues:
    """Name the unit that the file gives beside the answer, as a bare number is right only in that."""
    units = find_units(table, questions, answers)
    if not units:
        return questions
    return edited(questions, units, lambda text, unit: f"{text}\nThe unit of the answer: {str(unit).strip()}")


def with_options(questions: ColumnValues, choices: Choices, *, asks_for_letter: bool) -> ColumnValues:
    """List the options under their letters, unless the question does so itself."""
    request = []
    if asks_for_letter:
        request = ["", _SEVERAL_LETTERS if choices.takes_several else _ONE_LETTER]

    def listed(text: str, texts: Sequence[str]) -> str:
        if _shows_options(text, texts):
            return text
        lines = [f"{letter}. {option}" for letter, option in zip(LETTERS, texts, strict=False)]
        return "\n".join([text.rstrip(), "", *lines, *request])

    return edited(questions, choices.options, listed)


def _shows_options(text: str, texts: Sequence[str]) -> bool:
    """Whether a text has the options under the very letters that they would get."""
    for letter, option in zip(LETTERS, texts, strict=False):
        starts = (match.end() for match in re.finditer(rf"(?<!\w){letter} ?[).:][\s$]*", text, re.I))
        if not any(text.startswith(option.lstrip("$"), start) for start in starts):
            return False
    return True


def with_system(table: TaskTable, questions: ColumnValues) -> ColumnValues:
    """Make a chat of each question that has a system message in a column of its own."""
    system = table.find("system", _SYSTEM)
    if not system:
        return questions
    values = []
    for question, text in zip(questions.values, system.values, strict=True):
        chat = [{"role": "user", "content": question}] if isinstance(question, str) else as_chat(question)
        if chat and isinstance(text, str) and chat[0]["role"] != "system":
            question = [{"role": "system", "content": text}, *chat]
        values.append(question)
    return ColumnValues(values, (*questions.sources, *system.sources))


def edited(questions: ColumnValues, parts: ColumnValues, edit: Callable[[str, Any], str]) -> ColumnValues:
    """Apply `edit` to each question, or to the last user message of a chat, with its row's part."""

    def edit_row(question: Any, part: Any) -> Any:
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

    values = list(map(edit_row, questions.values, parts.values))
    return ColumnValues(values, tuple(dict.fromkeys([*questions.sources, *parts.sources])))
