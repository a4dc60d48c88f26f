"""The options of multiple-choice questions, in the forms that files give them."""

import random
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from sapwood.core.digest import derive_seed
from sapwood.envs.files.columns import ColumnValues, TaskTable, decoded, is_empty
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


@dataclass(frozen=True)
class Options:
    texts: tuple[str, ...]
    labels: tuple[str, ...] = ()  # the file's own, in lower case
    right: tuple[int, ...] = ()  # if the options themselves say so. Any one of these is right


@dataclass(frozen=True)
class Offer:
    """What may be the options of each row."""

    found: ColumnValues
    is_certain: bool  # or else they are options only if an answer picks among them
    counts_from_one: bool = False  # as the columns option1 and option2 do


def offers(table: TaskTable, *, is_strict: bool = False) -> Iterator[Offer]:
    """The likeliest first."""
    if table.is_off("choices"):
        return
    if column := table.find("choices", NAMES):
        found = column.mapped(_options)
        are_texts = column.mostly(lambda value: isinstance(value, str | list))
        if is_strict and (found.filled or are_texts or "choices" in table.mapping):
            _refuse_unreadable(table, column, found)
        if found.filled:
            yield Offer(found, is_certain=True)
    yield from _in_columns(table)
    yield from _with_distractors(table)
    for column in table.each(_DOUBTFUL_NAMES):
        found = column.mapped(_options)
        if len(found.filled) == len(column.filled):
            yield Offer(found, is_certain=False)


def written_in(question: str) -> Options | None:
    """The options at the end of a question's own text."""
    for first in reversed(list(re.finditer(r"(?<!\S)\(?A[).:]", question))[-3:]):
        if texts := _lettered_parts(question[first.start() :]):
            return _of_texts([*texts[:-1], texts[-1].partition("\n")[0]])
    return None


def shuffled(options: Options, question: object) -> Options:
    """The same order every time, wherever the row is in its file."""
    order = list(range(len(options.texts)))
    random.Random(derive_seed(question, options.texts)).shuffle(order)
    texts = tuple(options.texts[index] for index in order)
    return Options(texts, right=tuple(sorted(map(order.index, options.right))))


def _refuse_unreadable(table: TaskTable, column: ColumnValues, found: ColumnValues) -> None:
    for place, value, options in zip(table.places, column.values, found.values, strict=True):
        if options is None and not _holds_nothing(decoded(value)):
            raise table.refusal(
                f"{place} has the {column.name} {value!r:.60}, which cannot be read as a question's options. "
                "Give a list of two texts or more, or set env.columns.choices=none."
            )


def _holds_nothing(value: Any) -> bool:
    """As in a file where only some questions have options."""
    if isinstance(value, Mapping | list):
        inner = value.values() if isinstance(value, Mapping) else value
        return all(map(_holds_nothing, inner))
    return is_empty(value) or str(value).lower() in ("none", "null", "nan", "n/a")


def _in_columns(table: TaskTable) -> Iterator[Offer]:
    """A column for each option, such as A to D, `opa` to `opd`, or `option1` and `option2`."""
    families: defaultdict[str, dict[str, str]] = defaultdict(dict)
    for name in table.names:
        if match := _ONE_OPTION.fullmatch(name):
            families[match[1]][match[2]] = name
    for stem, members in families.items():
        for series in (LETTERS.lower(), [str(n) for n in range(27)], [str(n) for n in range(1, 27)]):
            count = next((n for n, suffix in enumerate(series) if suffix not in members), len(series))
            if count < 2:
                continue
            names = tuple(members[suffix] for suffix in series[:count])
            values = [_of_cells([row.get(name) for name in names], names) for row in table.rows]
            is_certain = stem in ("option", "choice", "ending")
            yield Offer(ColumnValues(values, names), is_certain, counts_from_one=series[0] == "1")
            break


def _of_cells(cells: Sequence[Any], names: Sequence[str]) -> Options | None:
    options = _of_texts(cells)
    if options is None or options.labels:
        return options
    # An answer may be the name of an option's column. A bare number is left to be read as an index.
    return options if names[0].isdigit() else replace(options, labels=tuple(names[: len(options.texts)]))


def _with_distractors(table: TaskTable) -> Iterator[Offer]:
    """The right answer in one column and the wrong ones in others, as in GPQA and SciQ."""
    right = table.find("answer", _RIGHT_ANSWERS)
    wrong = table.each(name for name in table.names if _WRONG_ANSWERS.fullmatch(name))
    # TruthfulQA's incorrect_answers is one text that lists wrong answers, and no option.
    wrong = [one for one in wrong if not one.name.endswith("s") or one.mostly(_is_a_list)]
    if not right or not wrong:
        return
    values: list[Options | None] = []
    for answer, *others in zip(right.values, *(one.values for one in wrong), strict=True):
        texts = [answer]
        for other, one in zip(others, wrong, strict=True):
            texts += decoded(other) if one.name.endswith("s") and _is_a_list(other) else [other]
        options = _of_texts([text for text in texts if text is not None]) if answer is not None else None
        values.append(options and Options(options.texts, right=(0,)))
    yield Offer(ColumnValues(values, (right.name, *(one.name for one in wrong))), is_certain=False)


def _is_a_list(value: Any) -> bool:
    return isinstance(decoded(value), list)


def _options(value: Any) -> Options | None:
    value = decoded(value)
    if isinstance(value, str):
        return _of_texts(_parted(value))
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


def _of_nested(entries: Sequence[list[Any]]) -> Options | None:
    """Pairs of a letter and a text, or options that are themselves lists."""
    letters = [str(entry[0]).upper() for entry in entries if len(entry) == 2]
    if letters == list(LETTERS[: len(entries)]):
        return _labelled([text for _, text in entries], letters)
    return _of_texts(list(map(str, entries)))


def _parted(text: str) -> list[str]:
    """One text with all options: lettered, as MathQA's "a ) 38 , b ) 27", or on lines, or between bars."""
    gap = next((gap for gap in "\n|" if gap in text.strip()), ";")
    return _lettered_parts(text) or text.strip().split(gap)


def _lettered_parts(text: str) -> list[str]:
    starts: list[re.Match[str]] = []
    for letter in LETTERS:
        lead = r"[\s,;|]" if starts else r"\A\s*"
        same_case = letter.lower() if text.lstrip("( \n")[:1].islower() else letter
        marker = re.compile(rf"{lead}\(?{same_case} ?[).:]")
        if not (start := marker.search(text, starts[-1].end() if starts else 0)):
            break
        starts.append(start)
    if len(starts) < 2:
        return []
    ends = [start.start() for start in starts[1:]] + [len(text)]
    return [text[start.end() : end].strip(" \n,;|") for start, end in zip(starts, ends, strict=True)]


def _of_mapping(value: Mapping[Any, Any]) -> Options | None:
    if any(isinstance(one, list) for one in value.values()):
        return _of_lists(value)
    given = {str(name): one for name, one in value.items() if one is not None}  # Parquet pads with nulls
    if _are_marks(list(given.values())):
        return _labelled(list(given), list(given.values()))
    if all(_ONE_OPTION.fullmatch(plain_name(name).strip("().")) for name in given):
        return _labelled(list(given.values()), list(given))
    return None


def _of_lists(value: Mapping[Any, Any]) -> Options | None:
    """A list of texts, beside one of their labels or of marks for the right one."""
    lists = {plain_name(str(name)): one for name, one in value.items() if isinstance(one, list)}
    texts = next((lists[name] for name in _TEXTS if name in lists), None)
    if texts is None:
        return None
    labels = next((lists[name] for name in (*_MARKS, *_LABELS) if name in lists), None)
    if labels is None:
        return _of_texts(texts)
    return _labelled(texts, labels) if len(labels) == len(texts) else None


def _labelled(texts: Sequence[Any], labels: Sequence[Any]) -> Options | None:
    if _are_marks(labels):
        options = _of_texts(texts)
        return options and Options(options.texts, right=tuple(n for n, mark in enumerate(labels) if mark))
    names = [plain_name(str(label)).strip("().") for label in labels]
    pairs = list(zip(names, texts, strict=True))
    if sorted(names) == list(LETTERS.lower()[: len(names)]):
        pairs.sort(key=lambda pair: pair[0])  # an option may speak of the others by their letters
    options = _of_texts([text for _, text in pairs])
    return options and Options(options.texts, tuple(name for name, _ in pairs[: len(options.texts)]))


def _are_marks(values: Sequence[Any]) -> bool:
    """1 or true for a right option, and 0 or false for a wrong one."""
    return all(isinstance(value, int | float) and value in (0, 1) for value in values) and any(values)


def _of_texts(values: Sequence[Any]) -> Options | None:
    """Without their own letters, as in AQuA's "A)21", and without empty ones at the end."""
    if not all(value is None or isinstance(value, _SCALARS) for value in values):
        return None
    texts = ["" if is_empty(value) else str(value).strip() for value in values]
    while texts and not texts[-1]:
        texts.pop()
    if len(texts) < 2:
        return None
    matches = list(filter(None, map(_LETTERED.fullmatch, texts)))
    if "".join(match[1] for match in matches).upper() == LETTERS[: len(texts)]:
        texts = [match[2] for match in matches]
    return Options(tuple(texts))
