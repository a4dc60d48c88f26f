"""Putting before the model what a question needs: its instruction, passages, table, unit and options."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from sapwood.envs.files.columns import ColumnValues, TaskTable, decoded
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
_SETTINGS = ("background", "theory", "rules", "situation")  # each is shown, beside any passage
_MAY_GIVE_THE_ANSWER = ("text", "knowledge", "input", "body", *_SETTINGS)
_CHAT_MARKUP = re.compile(r"\[/INST\]|<\|\w+\|>|<start_of_turn>|### ?(?:Response|Assistant)")
_SAMPLED_ROWS = 200
_SYSTEM = ("system", "system_prompt", "system_message")
_ONE_LETTER = "Answer with the letter of the right option."
_SEVERAL_LETTERS = "Answer with the letters of all the right options."


def with_instruction(table: TaskTable, questions: ColumnValues) -> ColumnValues:
    if "question" in table.mapping and "instruction" not in table.mapping:
        return questions
    instruction = table.find("instruction", ["instruction"])
    if instruction and instruction.name not in questions.sources:
        return _before(questions, instruction)
    return questions


def with_passages(table: TaskTable, questions: ColumnValues, *, is_strict: bool) -> ColumnValues:
    """Unless `is_strict`, what may be a passage or a solution is left out, and the file is not refused."""
    asked = questions
    if asked.name == "instruction" and (given := table.column("input")):  # Alpaca's layout
        questions = edited(questions, given, lambda text, more: f"{text}\n\n{more}")
    if asked.name == "ctx" and (topic := table.column("activity_label")):  # HellaSwag's
        questions = edited(questions, topic, lambda text, lead: f"{lead}: {text}")
    if chosen := table.chosen("context"):
        if not (texts := _as_passages(chosen)):
            raise table.refusal(
                f"the column {chosen.name} cannot be read as passages. "
                "Give a text, or a list of texts or of objects with a title and a text."
            )
        return _before(questions, texts)
    if table.is_off("context") or asked.mostly(as_chat):  # which is written out already
        return questions
    taken = {*questions.sources, *table.mapping.values()}

    def shown(names: Iterable[str]) -> Iterator[ColumnValues]:
        for column in table.each(name for name in names if name not in taken):
            texts = _as_passages(column) if _is_a_passage(column, asked) else None
            if texts and not _gives_the_answer(table, texts, asked, is_strict=is_strict):
                yield texts

    for lines in _lines(table, "post_text"):  # FinQA's report has a text on each side of its table
        questions = _before(questions, lines)
    questions = _with_table(table, questions)
    parts = [*_lines(table, "pre_text"), *islice(shown(CONTEXTS), 1), *shown(_SETTINGS)]
    if "lecture" in table.names:  # ScienceQA's hint is its context. Elsewhere a hint is optional help
        parts += shown(["hint"])
    for texts in reversed(parts):
        questions = _before(questions, texts)
    return questions


def _lines(table: TaskTable, name: str) -> list[ColumnValues]:
    texts = filter(None, map(_as_passages, table.each([name])))
    return [one.mapped(lambda text: text.replace("\n\n", "\n")) for one in texts]


def _as_passages(column: ColumnValues) -> ColumnValues | None:
    listed = column.mapped(passages.out_of_cell).mapped(passages.passages_in)
    return listed.mapped("\n\n".join) if len(listed.filled) == len(column.filled) else None


def _is_a_passage(column: ColumnValues, questions: ColumnValues) -> bool:
    if column.name == "evidence":  # as a bare text, it is more often the reason for the answer
        return column.mostly(
            lambda value: isinstance(value, list) and all(isinstance(one, dict) for one in value)
        )
    if column.name == "text":  # it may be the whole example written out, with its answer
        pairs = zip(column.values, questions.values, strict=True)
        repeating = sum(str(question).strip() in str(text) for text, question in pairs)
        is_written_out = 2 * repeating > len(column.filled) or column.mostly(_has_chat_markup)
        return questions.name != "instruction" and not is_written_out
    if column.name in (*_SETTINGS, "para"):  # or it is a label, such as a colour or a field of study
        return column.mostly(lambda value: re.search(r"[.!?]|(?:\S+\s+){5}\S", str(value)[:200]))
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
    pairs = pairs[:: len(pairs) // _SAMPLED_ROWS + 1]
    pairs = [(text, normalise(final_answer(str(answer)))) for text, answer in pairs]
    if 2 * sum(_has_words(" ".join(marked_answers(text)), answer) for text, answer in pairs) > len(pairs):
        return True
    order = list(table.names)
    if texts.name != "text" or questions.name not in order[: order.index("text")]:
        return False
    if 2 * sum(_has_words(text, answer) for text, answer in pairs) <= len(pairs):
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
    questions = _before(questions, column.mapped(_as_table))
    title = table.first(("table_title", "table_caption"))
    return edited(questions, title, lambda text, lead: f"{lead}\n{text}") if title else questions


def _as_table(value: Any) -> str | None:
    """None for a table's name."""
    rows = decoded(value)
    if isinstance(rows, dict) and isinstance(rows.get("rows"), list):
        rows = [rows.get("header", []), *rows["rows"]]
    if isinstance(rows, list) and all(isinstance(row, list) for row in rows):
        return "\n".join(" | ".join(map(str, row)) for row in rows if row)
    return value if isinstance(value, str) and len(value.split()) > 1 else None


def with_evidence(table: TaskTable, questions: ColumnValues) -> ColumnValues:
    """BIRD's hint, which says what the question's words mean in the database."""
    evidence = table.find("evidence", ("evidence", "external_knowledge", "hint"))
    if evidence is None:
        return questions
    return edited(
        questions, evidence, lambda text, hint: text if str(hint) in text else f"{text}\nEvidence: {hint}"
    )


def with_way_to_abstain(questions: ColumnValues) -> ColumnValues:
    request = f'If the passage does not say, reply "{UNANSWERABLE}".'
    return edited(questions, questions, lambda text, _: f"{text}\n\n{request}")


def _before(questions: ColumnValues, leads: ColumnValues) -> ColumnValues:
    def led(text: str, lead: Any) -> str:
        lead = str(lead).strip()
        if lead in text:
            return text
        return lead if lead.endswith(text.strip()) else f"{lead}\n\n{text}"

    return edited(questions, leads, led)


def with_unit(table: TaskTable, questions: ColumnValues, right: ColumnValues) -> ColumnValues:
    """The answer is a bare number, and is right only in the unit that the file gives beside it."""
    if not (units := find_units(table, questions, right)):
        return questions
    return edited(questions, units, lambda text, unit: f"{text}\nThe unit of the answer: {str(unit).strip()}")


def with_options(questions: ColumnValues, offered: Choices, *, is_own: bool) -> ColumnValues:
    # How to write the answer is for a user's own grader to say.
    request = [] if is_own else ["", _SEVERAL_LETTERS if offered.takes_several else _ONE_LETTER]

    def listed(text: str, texts: Sequence[str]) -> str:
        if _shows_options(text, texts):
            return text
        lines = [f"{letter}. {option}" for letter, option in zip(LETTERS, texts, strict=False)]
        return "\n".join([text.rstrip(), "", *lines, *request])

    return edited(questions, offered.options, listed)


def _shows_options(text: str, texts: Sequence[str]) -> bool:
    """Under the very letters that they would get."""
    for letter, option in zip(LETTERS, texts, strict=False):
        starts = (match.end() for match in re.finditer(rf"(?<!\w){letter} ?[).:][\s$]*", text, re.I))
        if not any(text.startswith(option.lstrip("$"), start) for start in starts):
            return False
    return True


def with_system(table: TaskTable, questions: ColumnValues) -> ColumnValues:
    if not (system := table.find("system", _SYSTEM)):
        return questions
    values = []
    for question, text in zip(questions.values, system.values, strict=True):
        chat = [{"role": "user", "content": question}] if isinstance(question, str) else as_chat(question)
        if chat and isinstance(text, str) and chat[0]["role"] != "system":
            question = [{"role": "system", "content": text}, *chat]
        values.append(question)
    return ColumnValues(values, (*questions.sources, *system.sources))


def edited(questions: ColumnValues, parts: ColumnValues, edit: Callable[[str, Any], str]) -> ColumnValues:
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
    return ColumnValues(values, tuple(dict.fromkeys([*questions.sources, *parts.sources])))
