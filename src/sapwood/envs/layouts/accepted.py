"""The right answers in a column of answers: one, a list of which any is right, or a list as a whole."""

import json
import re
from collections.abc import Mapping
from typing import Any

from sapwood.envs.files.columns import ColumnValues, TaskTable, decoded, is_empty
from sapwood.envs.files.rows import plain_name

_ANSWER_FIELDS = ("target", "text", "value", "answer", "spans", "number", "aliases")
_FIELDS_ONLY_OF_ANSWERS = {"aliases", "answer_start", "spans"}
_PLURAL = re.compile(r"(?:answers|truths|targets|aliases|spans)(?:\.\w+)?$")
_IN_PARTS = re.compile("multi.?span|^list", re.I)
_YES_OR_NO = re.compile(
    r"(?:^|[.?!:\n]\s*)(?:is|are|was|were|do|does|did|can|could|has|have|had|will|would|should)\b[^.?!\n]*\??\s*$",
    re.I,
)
_SEARCHED_CHARACTERS = 1000  # at the end of a question
_TRUTHS = {"true": ["yes"], "false": ["no"]}
_BITS = {"1": ["yes", "true"], "0": ["no", "false"]}


def right_answers(column: ColumnValues) -> ColumnValues:
    """Each row's answer, or its list of answers of which any is right."""
    # A list among other texts, as in a column of a program's outputs, is one answer and stays as it is.
    if _PLURAL.search(column.name) or column.mostly(lambda value: not isinstance(_out_of_cell(value), str)):
        column = column.mapped(_out_of_cell)
    return column.mapped(lambda value: value if _are_numbers(value) else any_of(value))


def any_of(value: Any) -> Any:
    """One answer, or a list of which any is right, or None if the value holds none."""
    answers: list[Any] = []
    for answer in _flattened(value):
        if answer not in answers:
            answers.append(answer)
    if len(answers) == 1:
        return answers[0]
    return answers or None


def as_a_whole(value: Any) -> Any:
    """A list as the one text that a reply has to give."""
    return json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, list) else value


def with_lists_resolved(table: TaskTable, answers: ColumnValues, verifier: str) -> ColumnValues:
    """Join each list that is the parts of one answer, and refuse the file if a list may mean either."""
    stored = table.column(answers.name)
    if not stored:
        return answers
    values = list(answers.values)
    for index, (row, cell) in enumerate(zip(table.rows, stored.values, strict=True)):
        parts = decoded(cell) if _has_several_parts(row) else None
        if isinstance(parts, list):
            values[index] = as_a_whole(parts) if _are_numbers(parts) else ", ".join(map(str, parts))
        elif _may_be_whole(cell, values[index], verifier) and not _PLURAL.search(stored.name):
            raise table.refusal(
                f"the column {stored.name} may hold one answer that is a list, or several answers of which "
                f"any is right: {table.places[index]} has {cell!r:.60}. "
                f"Set env.columns.answer_whole={stored.name} or env.columns.answer_any_of={stored.name}."
            )
    return ColumnValues(values, answers.sources)


def with_yes_and_no(answers: ColumnValues, questions: ColumnValues) -> ColumnValues:
    """Accept yes and no too. A table has true and false as text, and SuperGLUE has them as 1 and 0."""

    def spelled(answer: Any) -> str:
        return str(answer).strip().lower()

    if all(spelled(answer) in _TRUTHS for answer in answers.filled):
        return answers.mapped(lambda answer: [answer, *_TRUTHS[spelled(answer)]])
    are_bits = all(spelled(answer) in _BITS for answer in answers.filled)
    if are_bits and questions.mostly(_asks_yes_or_no):
        return answers.mapped(lambda answer: [*_BITS[spelled(answer)], spelled(answer)])
    return answers


def _asks_yes_or_no(question: Any) -> bool:
    return bool(_YES_OR_NO.search(str(question)[-_SEARCHED_CHARACTERS:]))


def _has_several_parts(row: Mapping[str, Any]) -> bool:
    """Whether the file says that this row's answer has several parts."""
    if _IN_PARTS.search(str(row.get("answer_type"))):
        return True
    return str(row.get("is_multiple_answer")).lower() == "true"


def _may_be_whole(cell: Any, answer: Any, verifier: str) -> bool:
    if _are_numbers(cell):  # to the other verifiers it is one value
        return verifier == "exact"
    return isinstance(cell, str) and isinstance(answer, list) and isinstance(decoded(cell), list)


def _are_numbers(value: Any) -> bool:
    return isinstance(value, list) and len(value) > 1 and all(isinstance(item, int | float) for item in value)


def _out_of_cell(value: Any) -> Any:
    """Parse a cell that holds quoted texts or answers with their fields. [1, 2] may be an interval."""
    parsed = decoded(value)
    entries = parsed if isinstance(parsed, list) else [parsed]
    return parsed if entries and all(map(_is_an_answer, entries)) else value


def _is_an_answer(value: Any) -> bool:
    if isinstance(value, Mapping):
        return not _FIELDS_ONLY_OF_ANSWERS.isdisjoint(value)
    return isinstance(value, str)


def _flattened(value: Any) -> list[Any]:
    """All the answers within a value, which may be a list or an object."""
    if isinstance(value, list):
        return [answer for item in value for answer in _flattened(item)]
    if isinstance(value, Mapping):
        fields = {plain_name(str(name)): inner for name, inner in value.items()}
        if fields.keys().isdisjoint(_ANSWER_FIELDS):
            return [value]  # the verifier asks for the name of its field
        filled = [name for name in _ANSWER_FIELDS if _flattened(fields.get(name))]
        used = [name for name in filled if name in (filled[0], "aliases")]
        return [answer for name in used for answer in _flattened(fields[name])]
    if isinstance(value, bool):
        return ["yes", "true"] if value else ["no", "false"]
    if isinstance(value, float) and value.is_integer():
        return [int(value)]
    return [] if is_empty(value) else [value]
