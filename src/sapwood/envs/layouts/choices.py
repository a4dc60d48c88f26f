"""Multiple choice: which of a file's columns are the options, and which option an answer means."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from sapwood.envs.files.columns import (
    MAX_FAULTY_SHARE,
    MEANINGS,
    ColumnValues,
    TaskTable,
    decoded,
    is_majority,
)
from sapwood.envs.files.rows import plain_name
from sapwood.envs.layouts.answers import WITHHELD
from sapwood.envs.layouts.chats import as_chat
from sapwood.envs.layouts.options import (
    OptionsCandidate,
    QuestionOptions,
    option_candidates,
    shuffled,
    written_in,
)
from sapwood.verifiers.answers import final_answer
from sapwood.verifiers.choices import LETTERS

# The columns that may say which option is right. A letter or an index is surer than a text.
KEYS = (
    "answerkey",
    "answer_key",
    "answer_letter",
    "answer_label",
    "answer_idx",
    "answer",
    "answer_index",
    "final_answer",
    "correct",
    "correct_answer",
    "correct_option",
    "correct_choice",
    "correct_index",
    "correct_idx",
    "correct_answer_num",
    "cop",
    "gold",
    "gold_label",
    "gold_index",
    "ground_truth",
    "reward_model.ground_truth",
    "label",
    "target",
    "targets",
    "answers",
    "key",
    "solution",
    "output",
)
_NAMED_A_KEY = re.compile(r"(?:correct|right|gold)_?(?:op|ans|choice|letter|ind|idx|label)\w*|ans")
_SEVERAL_LETTERS = re.compile(r"[A-Z](?:[ ,;]*[A-Z])+")
_LETTER_AND_TEXT = re.compile(r"\(?([A-Za-z])[).:]\s*(.+)", re.S)
_STARTS_WITH_LETTERS = re.compile(r"\s*\(?[A-Z]+(?:[).:]|\s*$)")
_MAX_BARE_LETTER = len("(A)")  # a longer answer may be a solution that ends in its letter
_MAX_LABEL = 29  # characters

Picked = tuple[int, ...] | None  # the indices of the options that an answer names


@dataclass(frozen=True)
class Choices:
    """The options of each row, and its answer in their letters."""

    options: ColumnValues  # each row's texts, in the order of their letters
    answers: ColumnValues | None  # a letter; "AC" if both are needed; a list of letters if any one is right

    @property
    def takes_several(self) -> bool:
        """Whether any question needs several letters for its answer."""
        if not self.answers:
            return False
        pairs = zip(self.options.values, self.answers.values, strict=True)
        return any(options and isinstance(answer, str) and len(answer) > 1 for options, answer in pairs)


def find_choices(table: TaskTable, questions: ColumnValues, *, is_strict: bool) -> Choices | None:
    """The file's options and answers. Unless `is_strict`, an unclear answer is no reason to refuse it."""
    for candidate in option_candidates(table, is_strict=is_strict):
        if not candidate.options.filled:
            continue
        if candidate.options.mostly(lambda options: options.right):
            return _from_marked_options(table, candidate.options, questions)
        if _are_withheld(table) and candidate.options.name != "answers":
            candidate = replace(candidate, is_certain=True)  # no answer can confirm it
        answers = _find_letters(table, candidate, questions, is_strict=is_strict)
        if answers or candidate.is_certain:
            return Choices(_option_texts(table, candidate.options), answers)
    return None


def in_the_questions(questions: ColumnValues, answers: ColumnValues) -> Choices | None:
    """The options that questions list themselves, if the answer is a letter, so that "B) plum" is right."""
    texts: list[list[str] | None] = []
    letters = []
    for question, answer in zip(questions.values, answers.values, strict=True):
        is_a_letter = isinstance(answer, str) and _STARTS_WITH_LETTERS.match(answer)
        options = written_in(_last_text(question)) if is_a_letter else None
        picked = _by_label(answer, options) if options else None
        if options and picked:
            texts.append(list(options.texts))
            letters.append(_letters(picked))
        else:
            texts.append(None)
            letters.append(answer)
    if not any(texts):
        return None
    return Choices(ColumnValues(texts, questions.sources), ColumnValues(letters, answers.sources))


def _letters(picked: Sequence[int]) -> str:
    return "".join(LETTERS[index] for index in picked)


def _are_withheld(table: TaskTable) -> bool:
    key = table.first(KEYS)
    return bool(key and key.name != "answer" and all(str(value) == WITHHELD for value in key.filled))


def _last_text(question: Any) -> str:
    chat = as_chat(question)
    return str(chat[-1].get("content") if chat else question)


def _option_texts(table: TaskTable, column: ColumnValues) -> ColumnValues:
    for place, options in zip(table.places, column.values, strict=True):
        if options and len(options.texts) > len(LETTERS):
            raise table.refusal(
                f"{place} has {len(options.texts)} options, and there are {len(LETTERS)} letters. "
                "Write them into the question, and set env.columns.choices=none."
            )
    return column.mapped(lambda options: list(options.texts))


def _from_marked_options(table: TaskTable, column: ColumnValues, questions: ColumnValues) -> Choices:
    """The choices of a file whose options say themselves which of them are right."""
    if all(options.right[:1] == (0,) for options in column.filled):  # or the answer would always be A
        pairs = zip(column.values, questions.values, strict=True)
        values = [shuffled(options, question) if options else None for options, question in pairs]
        column = ColumnValues(values, column.sources)

    def answer(options: QuestionOptions) -> str | list[str] | None:
        letters = [LETTERS[index] for index in options.right]
        if len(letters) == 1:
            return letters[0]
        return letters or None

    return Choices(_option_texts(table, column), column.mapped(answer))


def _find_letters(
    table: TaskTable, candidate: OptionsCandidate, questions: ColumnValues, *, is_strict: bool
) -> ColumnValues | None:
    """The answers of the first column in which nearly all name an option, when they are read in one way."""
    forced_way, keys = _answer_keys(table, candidate)
    rows = [row for row, options in enumerate(candidate.options.values) if options]
    near_misses = []  # each column that does not fit, with the rows that name no option
    for key in keys:
        answered = [row for row in rows if key.values[row] is not None]
        if 2 * len(answered) < len(rows):
            continue
        ways = [forced_way] if forced_way else _possible_ways(candidate, key, questions)
        readings = {way: _read_column(way, key, candidate.options) for way in ways}
        misses = {way: [row for row in answered if picks[row] is None] for way, picks in readings.items()}
        fewest = min(misses.values(), key=len)
        if len(fewest) <= MAX_FAULTY_SHARE * len(answered):
            fitting = {way: picks for way, picks in readings.items() if len(misses[way]) == len(fewest)}
            way = _choose_way(table, candidate, key, fitting, is_strict=is_strict)
            return replace(_as_letters(table, key, candidate.options, fitting[way]), meaning=way)
        if is_strict and not forced_way and _may_be_terms(candidate, questions):
            _refuse_positions(table, candidate, key)
        near_misses.append((key, fewest))
    if not is_strict or not near_misses:
        return None

    # Columns that no answer fits are simply no options, unless something else says that they are.
    key, missed = min(near_misses, key=lambda pair: len(pair[1]))
    if candidate.is_certain or forced_way or 2 * len(missed) < len(rows):
        row = missed[0]
        raise table.refusal(
            f"{table.places[row]} has the {key.name} {key.values[row]!r:.40}, which is none of its "
            f"options in {', '.join(candidate.options.sources)}. Fix it, name another column with "
            "env.columns.answer=..., or set env.columns.choices=none if they are no options."
        )
    return None


def _answer_keys(table: TaskTable, candidate: OptionsCandidate) -> tuple[str | None, list[ColumnValues]]:
    """The way of reading that `env.columns` asks for, if any, and the columns that may hold the answer."""
    # All are looked up, as that refuses a name which the file lacks.
    chosen: dict[str | None, ColumnValues | None] = {way: table.chosen(f"answer_{way}") for way in _WAYS}
    chosen[None] = table.chosen("answer")
    for way, column in chosen.items():
        if column:
            return way, [column]
    others = [name for name in table.names if _NAMED_A_KEY.fullmatch(name) and name not in KEYS]
    return None, [key for key in table.each([*KEYS, *others]) if key.name not in candidate.options.sources]


def _may_be_terms(candidate: OptionsCandidate, questions: ColumnValues) -> bool:
    """Whether columns `a`, `b` and so on may be two things to compare, or the terms of a sum."""
    if candidate.options.name != "a":
        return False
    if len(candidate.options.sources) <= 2:
        return True
    pairs = zip(candidate.options.values, questions.values, strict=True)
    are_in_question = [
        _are_numbers(options) and all(text.lstrip("-") in str(question) for text in options.texts)
        for options, question in pairs
        if options
    ]
    return is_majority(sum(are_in_question), len(are_in_question))


def _refuse_positions(table: TaskTable, candidate: OptionsCandidate, key: ColumnValues) -> None:
    """Refuse the file if every answer would also fit as the position of one of the columns."""
    for way in ("index", "number"):
        picks = _read_column(way, key, candidate.options)
        if None not in picks and len(set(picks)) > 1:
            raise table.refusal(
                f"the column {key.name} may be the answer itself, or {MEANINGS[way]} that picks one of the "
                f"options {', '.join(candidate.options.sources)}. "
                f"Set env.columns.choices=none or env.columns.answer_{way}={key.name}."
            )


def _possible_ways(candidate: OptionsCandidate, key: ColumnValues, questions: ColumnValues) -> Sequence[str]:
    """The ways to read the answers. Where the options are in doubt, only those that no chance would fit."""
    if _may_be_terms(candidate, questions):
        return ["label"]
    are_numbers = not candidate.is_certain and candidate.options.mostly(_are_numbers)
    if candidate.options.name == "answers" and key.name != "correct_answer":  # they may all be right
        return ["label"] if are_numbers and key.name == "answer" else ["label", "index", "number"]
    return list(_WAYS)


def _are_numbers(options: QuestionOptions) -> bool:
    return all(re.fullmatch(r"-?[\d.]+", text) for text in options.texts)


def _read_column(way: str, key: ColumnValues, column: ColumnValues) -> list[Picked]:
    pairs = zip(key.values, column.values, strict=True)
    return [_read_answer(way, value, options) for value, options in pairs]


def _read_answer(way: str, value: Any, options: QuestionOptions | None) -> Picked:
    """The options that an answer names. One that is a list names all that its items do."""
    if value is None or options is None:
        return None
    read = _WAYS[way]
    picked = read(value, options)
    if picked:  # an option may itself look like a list
        return picked
    items = decoded(value)
    if not isinstance(items, list):
        return None
    picks = [read(item, options) for item in items]
    if not picks or None in picks:
        return None
    return tuple(sorted({index for picked in picks for index in picked or ()}))


def _choose_way(
    table: TaskTable,
    candidate: OptionsCandidate,
    key: ColumnValues,
    fitting: Mapping[str, list[Picked]],
    *,
    is_strict: bool,
) -> str:
    """The likeliest of the ways that fit. If `is_strict`, two that pick different options refuse the file."""
    if "label" in fitting and candidate.options.mostly(lambda options: options.labels):
        return "label"
    likely = dict(fitting)
    if "index" in likely and not candidate.counts_from_one:
        likely.pop("number", None)
    if "index" in likely and not key.mostly(lambda value: isinstance(value, str)):
        likely.pop("text", None)
    way, *other_ways = likely
    if not is_strict:
        return way
    for other_way in other_ways:
        for row, (picked, other_picked) in enumerate(zip(likely[way], likely[other_way], strict=True)):
            if picked and other_picked and picked != other_picked:
                texts = candidate.options.values[row].texts
                raise table.refusal(
                    f"the column {key.name} may hold {MEANINGS[way]} or {MEANINGS[other_way]}: "
                    f"{table.places[row]} has {key.values[row]!r:.40}, which means the option "
                    f"{texts[picked[0]]!r:.40} or {texts[other_picked[0]]!r:.40}. "
                    f"Set env.columns.answer_{way}={key.name} or env.columns.answer_{other_way}={key.name}."
                )
    return way


def _as_letters(
    table: TaskTable, key: ColumnValues, column: ColumnValues, picks: Sequence[Picked]
) -> ColumnValues:
    texts = _option_texts(table, column)
    values = []
    for value, options, picked in zip(key.values, texts.values, picks, strict=True):
        if options is None:  # a row without options keeps its answer
            values.append(value)
        else:
            values.append(_letters(picked) if picked else None)
    return ColumnValues(values, key.sources)


def _by_label(value: Any, options: QuestionOptions) -> Picked:
    """Read an answer as the file's own label, a letter with its text, or one or more letters."""
    if isinstance(value, Mapping | list):
        return None
    text = final_answer(value) if len(str(value)) > _MAX_BARE_LETTER else str(value).strip()
    if len(text) <= _MAX_LABEL:
        label = plain_name(text).strip("().")
        if label in options.labels:
            return (options.labels.index(label),)
    text = re.sub(r"^(?:option|choice)[ _]*", "", text, flags=re.I)
    letters = LETTERS[: len(options.texts)]
    letter_and_text = _LETTER_AND_TEXT.fullmatch(text)
    if letter_and_text:
        index = letters.find(letter_and_text[1].upper())
        if _by_text(letter_and_text[2], options) == (index,):
            return (index,)
    are_several = _SEVERAL_LETTERS.fullmatch(text)
    named = re.findall("[A-Z]", text) if are_several else [text.strip("(). ").upper()]
    if not all(len(letter) == 1 and letter in letters for letter in named):
        return None
    return tuple(sorted(set(map(letters.index, named))))


def _by_index(value: Any, options: QuestionOptions, first: int = 0) -> Picked:
    digits = re.fullmatch(r"\s*(\d{1,2})(?:\.0)?\s*", str(value))
    if not digits:
        return None
    index = int(digits[1]) - first
    return (index,) if 0 <= index < len(options.texts) else None


def _by_number(value: Any, options: QuestionOptions) -> Picked:
    return _by_index(value, options, first=1)


def _by_text(value: Any, options: QuestionOptions) -> Picked:
    """Read an answer as an option's text, exactly or else but for case and a full stop."""
    text = str(value).strip()
    if text in options.texts:
        return (options.texts.index(text),)
    loose_texts = [option.casefold().removesuffix(".") for option in options.texts]
    loose_text = text.casefold().removesuffix(".")
    return (loose_texts.index(loose_text),) if loose_text in loose_texts else None


# The ways in which an answer may name an option, the surest first. The keys are those of `MEANINGS`.
_WAYS: Mapping[str, Callable[[Any, QuestionOptions], Picked]] = {
    "label": _by_label,
    "index": _by_index,
    "number": _by_number,
    "text": _by_text,
}
