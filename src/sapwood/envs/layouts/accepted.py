"""The right answers in a column of answers: one, a list of which any is right, or a list as a whole."""

import json
import re
from collections.abc import Mapping
from typing import Any

from sapwood.envs.files.columns import ColumnValues, TaskTable, decoded, is_empty
from sapwood.envs.files.rows import plain_name

_INNER = ("target", "text", "value", "answer", "spans", "number", "aliases")  # fields of an answer
_ONLY_OF_AN_ANSWER = {"aliases", "answer_start", "spans"}
_PLURAL = re.compile(r"(?:answers|truths|targets|aliases|spans)(?:\.\w+)?$")
_IN_PARTS = re.compile("multi.?span|^list", re.I)
_YES_OR_NO = re.compile(
    r"(?:^|[.?!:\n]\s*)(?:is|are|was|were|do|does|did|can|could|has|have|had|will|would|should)\b[^.?!\n]*\??\s*$",
    re.I,
)
_TRUTHS = {"true": ["yes"], "false": ["no"]}
_BITS = {"1": ["yes", "true"], "0": ["no", "false"]}


def right_answers(column: ColumnValues) -> ColumnValues:
    """A list among other texts, as in a column of a program's outputs, is one answer and stays as it is."""
    if _PLURAL.search(column.name) or column.mostly(lambda value: not isinstance(_out_of_cell(value), str)):
        column = column.mapped(_out_of_cell)
    return column.mapped(lambda value: value if _are_numbers(value) else any_of(value))


def any_of(value: Any) -> Any:
    """One answer, or a list of which any is right."""
    answers: list[Any] = []
    for one in _flattened(value):
        if one not in answers:
            answers.append(one)
    return answers[0] if len(answers) == 1 else answers or None


def as_a_whole(value: Any) -> Any:
    return json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, list) else value


def with_lists_settled(table: TaskTable, answers: ColumnValues, verifier: str) -> ColumnValues:
    """Where a list is the parts of one answer, none of them is right alone."""
    if not (stored := table.column(answers.name)):
        return answers
    values = list(answers.values)
    for row, (cell, is_in_parts) in enumerate(zip(stored.values, _in_parts(table), strict=True)):
        if is_in_parts and isinstance(parts := decoded(cell), list):
            values[row] = as_a_whole(parts) if _are_numbers(parts) else ", ".join(map(str, parts))
        elif _may_be_whole(cell, values[row], verifier) and not _PLURAL.search(stored.name):
            raise table.refusal(
                f"the column {stored.name} may hold one answer that is a list, or several answers of which "
                f"any is right: {table.places[row]} has {cell!r:.60}. "
                f"Set env.columns.answer_whole={stored.name} or env.columns.answer_any_of={stored.name}."
            )
    return ColumnValues(values, answers.sources)


def with_yes_and_no(answers: ColumnValues, questions: ColumnValues) -> ColumnValues:
    """A table has true and false as text, and SuperGLUE has them as 1 and 0."""

    def spelled(answer: Any) -> str:
        return str(answer).strip().lower()

    if all(spelled(answer) in _TRUTHS for answer in answers.filled):
        return answers.mapped(lambda answer: [answer, *_TRUTHS[spelled(answer)]])
    are_bits = all(spelled(answer) in _BITS for answer in answers.filled)
    if are_bits and questions.mostly(lambda question: _YES_OR_NO.search(str(question)[-1000:])):
        return answers.mapped(lambda answer: [*_BITS[spelled(answer)], spelled(answer)])
    return answers


def _in_parts(table: TaskTable) -> list[bool]:
    """For each row, whether the file says that its answer has several parts."""
    return [
        bool(_IN_PARTS.search(str(row.get("answer_type"))))
        or str(row.get("is_multiple_answer")).lower() == "true"
        for row in table.rows
    ]


def _may_be_whole(cell: Any, read: Any, verifier: str) -> bool:
    if _are_numbers(cell):  # to the other verifiers it is one value
        return verifier == "exact"
    return isinstance(cell, str) and isinstance(read, list) and isinstance(decoded(cell), list)


def _are_numbers(value: Any) -> bool:
    return isinstance(value, list) and len(value) > 1 and all(isinstance(one, int | float) for one in value)


def _out_of_cell(value: Any) -> Any:
    """Only quoted texts and answers with their fields: [1, 2] may be an interval."""
    held = decoded(value)
    entries = held if isinstance(held, list) else [held]
    return held if entries and all(map(_is_an_answer, entries)) else value


def _is_an_answer(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, Mapping) and bool(value.keys() & _ONLY_OF_AN_ANSWER))


def _flattened(value: Any) -> list[Any]:
    if isinstance(value, list):
        return [one for part in value for one in _flattened(part)]
    if isinstance(value, Mapping):
        fields = {plain_name(str(name)): inner for name, inner in value.items()}
        if not fields.keys() & set(_INNER):
            return [value]  # the verifier asks for the name of its field
        names = [name for name in _INNER if _flattened(fields.get(name))]
        return [one for name in names if name in (names[0], "aliases") for one in _flattened(fields[name])]
    if isinstance(value, bool):
        return ["yes", "true"] if value else ["no", "false"]
    if isinstance(value, float) and value.is_integer():
        return [int(value)]
    return [] if is_empty(value) else [value]
