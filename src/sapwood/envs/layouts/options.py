"""Reads the options of multiple-choice questions, in the forms that files give them."""

import itertools
import random
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from sapwood.core.digest import derive_seed
from sapwood.envs.files.columns import ColumnValues, TaskTable, decoded, first_value, is_empty
from sapwood.envs.files.rows import plain_name
from sapwood.verifiers.choices import LETTERS

NAMES = (
    "choices",
    "options",
    "question.choices",
    "endings",
    "answer_choices",
    "answer_options",
    "choice_list",
    "option_list",
    "mc1_targets",
    "target_scores",
)
# These hold options only if another column says which is right.
_DOUBTFUL_NAMES = ("answers", "candidates", "alternatives", "option", "choice", "multiple_choice_targets")
_ONE_OPTION = re.compile(
    r"(|option|choice|answer|ans|opt|op|sol|ending|mc_answer|alternative)_?([a-z]|\d\d?)"
)
_WRONG_ANSWERS = re.compile(r"(?:(?:best_)?incorrect_?answer|wrong_?answer|distractor)(_?\d+|s)?")
_RIGHT_ANSWERS = ("correct_answer", "best_answer", "right_answer", "answer")
_TEXTS = ("text", "choices", "content", "value", "option", "choice", "answer", "atext")
_LABELS = ("label", "labels", "key", "letter", "id", "aid")
_MARKS = ("correct", "is_correct", "iscorrect")
_LETTERED = re.compile(r"\s*\(?([A-Za-z]) ?[).:\uff0e\u3001]\s*(.+)", re.S)
_SCALARS = (str, int, float)
# What the names of a column for each option may end in.
_SUFFIX_SERIES = (
    list(LETTERS.lower()),
    [str(number) for number in range(len(LETTERS) + 1)],
    [str(number) for number in range(1, len(LETTERS) + 1)],
)
_MIN_OPTIONS = 2
_TRIED_STARTS = 3  # the last places in a question where a list of options may begin


@dataclass(frozen=True)
class QuestionOptions:
    """The options of one question."""

    texts: tuple[str, ...]
    labels: tuple[str, ...] = ()  # the file's own, in lower case
    right: tuple[int, ...] = ()  # if the options themselves say so. Any one of these is right


@dataclass(frozen=True)
class OptionsCandidate:
    """What may be the options of each row."""

    options: ColumnValues
    is_certain: bool  # or else they are options only if an answer picks among them
    counts_from_one: bool = False  # as the columns option1 and option2 do


def option_candidates(table: TaskTable, *, is_strict: bool = False) -> Iterator[OptionsCandidate]:
    """All that may be the file's options, the likeliest first."""
    if table.is_off("choices"):
        return
    column = table.find("choices", NAMES)
    if column:
        options = column.mapped(_options)
        are_texts = column.mostly(lambda value: isinstance(value, str | list))
        if is_strict and (options.filled or are_texts or "choices" in table.mapping):
            _refuse_unreadable(table, column, options)
        if options.filled:
            yield OptionsCandidate(options, is_certain=True)
    yield from _in_columns(table)
    yield from _with_distractors(table)
    for column in table.each(_DOUBTFUL_NAMES):
        options = column.mapped(_options)
        if len(options.filled) == len(column.filled):
            yield OptionsCandidate(options, is_certain=False)


def written_in(question: str) -> QuestionOptions | None:
    """The options at the end of a question's own text."""
    starts = list(re.finditer(r"(?<!\S)\(?A[).:]", question))
    for start in reversed(starts[-_TRIED_STARTS:]):
        texts = _lettered_parts(question[start.start() :])
        if texts:
            texts[-1] = texts[-1].partition("\n")[0]  # an instruction may follow the last option
            return _of_texts(texts)
    return None


def shuffled(options: QuestionOptions, question: object) -> QuestionOptions:
    """The options in a random order, which is the same every time, wherever the row is in its file."""
    order = list(range(len(options.texts)))
    random.Random(derive_seed(question, options.texts)).shuffle(order)
    texts = tuple(options.texts[index] for index in order)
    return QuestionOptions(texts, right=tuple(sorted(map(order.index, options.right))))


def _refuse_unreadable(table: TaskTable, column: ColumnValues, parsed: ColumnValues) -> None:
    for place, value, options in zip(table.places, column.values, parsed.values, strict=True):
        if options is None and not _holds_nothing(decoded(value)):
            raise table.refusal(
                f"{place} has the {column.name} {value!r:.60}, which cannot be read as a question's options. "
                "Give a list of two texts or more, or set env.columns.choices=none."
            )


def _holds_nothing(value: Any) -> bool:
    """Whether a cell stands for no options, as in a file where only some questions have them."""
    if isinstance(value, Mapping | list):
        inner = value.values() if isinstance(value, Mapping) else value
        return all(map(_holds_nothing, inner))
    return is_empty(value) or str(value).lower() in ("none", "null", "nan", "n/a")


def _in_columns(table: TaskTable) -> Iterator[OptionsCandidate]:
    """Options that have a column each, such as A to D, `opa` to `opd`, or `option1` and `option2`."""
    by_stem: defaultdict[str, dict[str, str]] = defaultdict(dict)
    for name in table.names:
        match = _ONE_OPTION.fullmatch(name)
        if match:
            stem, suffix = match.groups()
            by_stem[stem][suffix] = name
    for stem, by_suffix in by_stem.items():
        for series in _SUFFIX_SERIES:
            names = tuple(by_suffix[suffix] for suffix in itertools.takewhile(by_suffix.__contains__, series))
            if len(names) < _MIN_OPTIONS:
                continue
            values = [_of_cells([row.get(name) for name in names], names) for row in table.rows]
            is_certain = stem in ("option", "choice", "ending")
            yield OptionsCandidate(ColumnValues(values, names), is_certain, counts_from_one=series[0] == "1")
            break


def _of_cells(cells: Sequence[Any], names: Sequence[str]) -> QuestionOptions | None:
    options = _of_texts(cells)
    if options is None or options.labels:
        return options
    # An answer may be the name of an option's column. A bare number is left to be read as an index.
    return options if names[0].isdigit() else replace(options, labels=tuple(names[: len(options.texts)]))


def _with_distractors(table: TaskTable) -> Iterator[OptionsCandidate]:
    """The right answer in one column and the wrong ones in others, as in GPQA and SciQ."""
    right = table.find("answer", _RIGHT_ANSWERS)
    wrong = table.each(name for name in table.names if _WRONG_ANSWERS.fullmatch(name))
    # TruthfulQA's incorrect_answers is one text that lists wrong answers, and no option.
    wrong = [column for column in wrong if not column.name.endswith("s") or column.mostly(_is_a_list)]
    if not right or not wrong:
        return
    values: list[QuestionOptions | None] = []
    for row, answer in enumerate(right.values):
        texts = [answer]
        for column in wrong:
            cell = column.values[row]
            texts += decoded(cell) if column.name.endswith("s") and _is_a_list(cell) else [cell]
        options = _of_texts([text for text in texts if text is not None]) if answer is not None else None
        values.append(QuestionOptions(options.texts, right=(0,)) if options else None)
    sources = (right.name, *(column.name for column in wrong))
    yield OptionsCandidate(ColumnValues(values, sources), is_certain=False)


def _is_a_list(value: Any) -> bool:
    return isinstance(decoded(value), list)


def _options(value: Any) -> QuestionOptions | None:
    """The options in one cell, or None if it cannot be read as such."""
    value = decoded(value)
    if isinstance(value, str):
        return _of_texts(_split_options(value))
    if isinstance(value, Mapping):
        return _of_mapping(value)
    if not isinstance(value, list):
        return None
    if value and all(isinstance(entry, Mapping) for entry in value):
        names = dict.fromkeys(name for entry in value for name in entry)
        return _of_lists({name: [entry.get(name) for entry in value] for name in names})
    if all(isinstance(entry, list) for entry in value) and not _holds_nothing(value):
        return _of_nested(value)
    return _of_texts(value)


def _of_nested(entries: Sequence[list[Any]]) -> QuestionOptions | None:
    """Pairs of a letter and a text, or options that are themselves lists."""
    letters = [str(entry[0]).upper() for entry in entries if len(entry) == 2]
    if letters == list(LETTERS[: len(entries)]):
        return _labelled([text for _, text in entries], letters)
    return _of_texts(list(map(str, entries)))


def _split_options(text: str) -> list[str]:
    """Split a text of options: lettered, as MathQA's "a ) 38 , b ) 27", or on lines, or between bars."""
    lettered = _lettered_parts(text)
    if lettered:
        return lettered
    text = text.strip()
    for separator in "\n|":
        if separator in text:
            return text.split(separator)
    return text.split(";")


def _lettered_parts(text: str) -> list[str]:
    """The parts of a text that starts with A and goes on through the alphabet, without their letters."""
    is_lower_case = text.lstrip("( \n")[:1].islower()
    starts: list[re.Match[str]] = []
    for letter in LETTERS.lower() if is_lower_case else LETTERS:
        lead = r"[\s,;|]" if starts else r"\A\s*"
        marker = re.compile(rf"{lead}\(?{letter} ?[).:]")
        start = marker.search(text, starts[-1].end() if starts else 0)
        if not start:
            break
        starts.append(start)
    if len(starts) < _MIN_OPTIONS:
        return []
    ends = [start.start() for start in starts[1:]] + [len(text)]
    return [text[start.end() : end].strip(" \n,;|") for start, end in zip(starts, ends, strict=True)]


def _of_mapping(value: Mapping[Any, Any]) -> QuestionOptions | None:
    """An object of lists, or one from each text to its mark, or from each label to its text."""
    if any(isinstance(item, list) for item in value.values()):
        return _of_lists(value)
    fields = {str(name): item for name, item in value.items() if item is not None}  # Parquet pads with nulls
    if _are_marks(list(fields.values())):
        return _labelled(texts=list(fields), labels=list(fields.values()))
    if all(_ONE_OPTION.fullmatch(plain_name(name).strip("().")) for name in fields):
        return _labelled(texts=list(fields.values()), labels=list(fields))
    return None


def _of_lists(value: Mapping[Any, Any]) -> QuestionOptions | None:
    """A list of texts, beside one of their labels or of marks for the right one."""
    lists = {plain_name(str(name)): item for name, item in value.items() if isinstance(item, list)}
    texts = first_value(lists, _TEXTS)
    if texts is None:
        return None
    labels = first_value(lists, (*_MARKS, *_LABELS))
    if labels is None:
        return _of_texts(texts)
    return _labelled(texts, labels) if len(labels) == len(texts) else None


def _labelled(texts: Sequence[Any], labels: Sequence[Any]) -> QuestionOptions | None:
    if _are_marks(labels):
        options = _of_texts(texts)
        right = tuple(index for index, mark in enumerate(labels) if mark)
        return QuestionOptions(options.texts, right=right) if options else None
    names = [plain_name(str(label)).strip("().") for label in labels]
    pairs = list(zip(names, texts, strict=True))
    if sorted(names) == list(LETTERS.lower()[: len(names)]):
        pairs.sort(key=lambda pair: pair[0])  # an option may speak of the others by their letters
    options = _of_texts([text for _, text in pairs])
    if options is None:
        return None
    return QuestionOptions(options.texts, labels=tuple(name for name, _ in pairs[: len(options.texts)]))


def _are_marks(values: Sequence[Any]) -> bool:
    """Whether they are 1 or true for a right option, and 0 or false for a wrong one."""
    return all(isinstance(value, int | float) and value in (0, 1) for value in values) and any(values)


def _of_texts(values: Sequence[Any]) -> QuestionOptions | None:
    """Options without their own letters, as in AQuA's "A)21", and without empty ones at the end."""
    if not all(value is None or isinstance(value, _SCALARS) for value in values):
        return None
    texts = ["" if is_empty(value) else str(value).strip() for value in values]
    while texts and not texts[-1]:
        texts.pop()
    if len(texts) < _MIN_OPTIONS:
        return None
    matches = list(filter(None, map(_LETTERED.fullmatch, texts)))
    if "".join(match[1] for match in matches).upper() == LETTERS[: len(texts)]:
        texts = [match[2] for match in matches]
    return QuestionOptions(tuple(texts))
