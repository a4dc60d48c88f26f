"""Multiple choice: which of a file's columns are the options, and which option an answer means."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from sapwood.envs.files.columns import MAX_FAULTY_SHARE, MEANINGS, ColumnValues, TaskTable, decoded
from sapwood.envs.files.rows import plain_name
from sapwood.envs.layouts.answers import WITHHELD
from sapwood.envs.layouts.chats import as_chat
from sapwood.envs.layouts.options import Offer, Options, offers, shuffled, written_in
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

Picked = tuple[int, ...] | None  # the indices of the options that an answer names


@dataclass(frozen=True)
class Choices:
    options: ColumnValues  # each row's texts, in the order of their letters
    answers: ColumnValues | None  # a letter; "AC" if both are needed; a list of letters if any one is right

    @property
    def takes_several(self) -> bool:
        if not self.answers:
            return False
        pairs = zip(self.options.values, self.answers.values, strict=True)
        return any(options and isinstance(answer, str) and len(answer) > 1 for options, answer in pairs)


def find_choices(table: TaskTable, questions: ColumnValues, *, is_strict: bool) -> Choices | None:
    """Unless `is_strict`, an answer that cannot be told is no reason to refuse."""
    for offer in offers(table, is_strict=is_strict):
        if not offer.found.filled:
            continue
        if offer.found.mostly(lambda options: options.right):
            return _marked(table, offer.found, questions)
        if _are_withheld(table):
            offer = replace(offer, is_certain=offer.is_certain or offer.found.name != "answers")
        answers = _answers(table, offer, questions, is_strict=is_strict)
        if answers or offer.is_certain:
            return Choices(_texts(table, offer.found), answers)
    return None


def in_the_questions(questions: ColumnValues, answers: ColumnValues) -> Choices | None:
    """Where a question lists its own options and its answer is a letter, so that "B) plum" is right too."""
    listed: list[list[str] | None] = []
    letters = []
    for question, answer in zip(questions.values, answers.values, strict=True):
        starts_with_a_letter = isinstance(answer, str) and re.match(r"\s*\(?[A-Z]+(?:[).:]|\s*$)", answer)
        options = written_in(_last_text(question)) if starts_with_a_letter else None
        picked = options and _by_label(answer, options)
        listed.append(list(options.texts) if options and picked else None)
        letters.append("".join(LETTERS[index] for index in picked) if picked else answer)
    return (
        Choices(ColumnValues(listed, questions.sources), ColumnValues(letters, answers.sources))
        if any(listed)
        else None
    )


def _are_withheld(table: TaskTable) -> bool:
    key = table.first(KEYS)
    return bool(key and key.name != "answer" and all(str(value) == WITHHELD for value in key.filled))


def _last_text(question: Any) -> str:
    chat = as_chat(question)
    return str(chat[-1].get("content") if chat else question)


def _texts(table: TaskTable, found: ColumnValues) -> ColumnValues:
    for place, options in zip(table.places, found.values, strict=True):
        if options and len(options.texts) > len(LETTERS):
            raise table.refusal(
                f"{place} has {len(options.texts)} options, and there are {len(LETTERS)} letters. "
                "Write them into the question, and set env.columns.choices=none."
            )
    return found.mapped(lambda options: list(options.texts))


def _marked(table: TaskTable, found: ColumnValues, questions: ColumnValues) -> Choices:
    if all(options.right[:1] == (0,) for options in found.filled):  # or the answer would always be A
        pairs = zip(found.values, questions.values, strict=True)
        found = ColumnValues(
            [options and shuffled(options, question) for options, question in pairs], found.sources
        )

    def answer(options: Options) -> str | list[str] | None:
        letters = [LETTERS[index] for index in options.right]
        return letters[0] if len(letters) == 1 else letters or None

    return Choices(_texts(table, found), found.mapped(answer))


def _answers(
    table: TaskTable, offer: Offer, questions: ColumnValues, *, is_strict: bool
) -> ColumnValues | None:
    """From the first column in which every answer names an option, when all are read in one way."""
    forced = {way: found for way in _WAYS if (found := table.chosen(f"answer_{way}"))}
    if chosen := [*forced.values(), *filter(None, [table.chosen("answer")])]:
        keys = chosen[:1]
    else:
        others = [name for name in table.names if _NAMED_A_KEY.fullmatch(name) and name not in KEYS]
        keys = [key for key in table.each([*KEYS, *others]) if key.name not in offer.found.sources]
    nearest: tuple[int, ColumnValues, int] | None = (
        None  # the misses, the column, and the first row that is one
    )
    asked = [index for index, options in enumerate(offer.found.values) if options]
    for key in keys:
        answered = [index for index in asked if key.values[index] is not None]
        if 2 * len(answered) < len(asked):
            continue
        ways = list(forced)[:1] or _ways(offer, key, questions)
        readings = {way: _read(_WAYS[way], key, offer.found) for way in ways}
        misses = {way: [row for row in answered if picked[row] is None] for way, picked in readings.items()}
        fewest = min(misses.values(), key=len)
        if len(fewest) <= MAX_FAULTY_SHARE * len(answered):
            fitting = {way: picked for way, picked in readings.items() if len(misses[way]) == len(fewest)}
            way = _only_reading(table, offer, key, fitting, is_strict=is_strict)
            return replace(_as_letters(table, key, offer.found, fitting[way]), meaning=way)
        if is_strict and not forced and _may_be_terms(offer, questions):
            _refuse_positions(table, offer, key)
        if nearest is None or len(fewest) < nearest[0]:
            nearest = len(fewest), key, fewest[0]
    if is_strict and nearest and (offer.is_certain or forced or 2 * nearest[0] < len(asked)):
        _, key, row = nearest
        raise table.refusal(
            f"{table.places[row]} has the {key.name} {key.values[row]!r:.40}, which is none of its "
            f"options in {', '.join(offer.found.sources)}. Mend it, name another column with "
            "env.columns.answer=..., or set env.columns.choices=none if they are no options."
        )
    return None


def _may_be_terms(offer: Offer, questions: ColumnValues) -> bool:
    """Columns `a` and `b` may be two things to compare, and numbers that the question holds a sum's terms."""
    if offer.found.name != "a":
        return False
    if len(offer.found.sources) < 3:
        return True
    pairs = zip(offer.found.values, questions.values, strict=True)
    held = [
        _are_numbers(options) and all(text.lstrip("-") in str(question) for text in options.texts)
        for options, question in pairs
        if options
    ]
    return 2 * sum(held) > len(held)


def _refuse_positions(table: TaskTable, offer: Offer, key: ColumnValues) -> None:
    """If every answer would also fit as the position of one of the columns."""
    for way in ("index", "number"):
        picks = _read(_WAYS[way], key, offer.found)
        if None not in picks and len(set(picks)) > 1:
            raise table.refusal(
                f"the column {key.name} may be the answer itself, or {MEANINGS[way]} that picks one of the "
                f"options {', '.join(offer.found.sources)}. "
                f"Set env.columns.choices=none or env.columns.answer_{way}={key.name}."
            )


def _ways(offer: Offer, key: ColumnValues, questions: ColumnValues) -> Sequence[str]:
    """Where the options are in doubt, only the readings that would not fit by chance."""
    if _may_be_terms(offer, questions):
        return ["label"]
    are_numbers = not offer.is_certain and offer.found.mostly(_are_numbers)
    if offer.found.name == "answers" and key.name != "correct_answer":  # they may all be right
        return ["label"] if are_numbers and key.name == "answer" else ["label", "index", "number"]
    return list(_WAYS)


def _are_numbers(options: Options) -> bool:
    return all(re.fullmatch(r"-?[\d.]+", text) for text in options.texts)


def _is_text(value: Any) -> bool:
    return isinstance(value, str)


def _read(way: Callable[[Any, Options], Picked], key: ColumnValues, options: ColumnValues) -> list[Picked]:
    def picked(value: Any, offered: Options) -> Picked:
        if not isinstance(listed := decoded(value), list):
            return way(value, offered)
        if whole := way(value, offered):  # an option may itself look like a list
            return whole
        parts = [way(part, offered) for part in listed]
        if not parts or None in parts:
            return None
        return tuple(sorted({index for part in parts for index in part or ()}))

    pairs = zip(key.values, options.values, strict=True)
    return [None if value is None or offered is None else picked(value, offered) for value, offered in pairs]


def _only_reading(
    table: TaskTable, offer: Offer, key: ColumnValues, fitting: Mapping[str, list[Picked]], *, is_strict: bool
) -> str:
    fitting = dict(fitting)
    if "label" in fitting and offer.found.mostly(lambda options: options.labels):
        return "label"
    if "index" in fitting and not offer.counts_from_one:
        fitting.pop("number", None)
    if "index" in fitting and not key.mostly(_is_text):
        fitting.pop("text", None)
    (way, picks), *others = fitting.items()
    for other_way, other_picks in others if is_strict else ():
        for row, (ours, theirs) in enumerate(zip(picks, other_picks, strict=True)):
            if ours and theirs and ours != theirs:
                texts = offer.found.values[row].texts
                raise table.refusal(
                    f"the column {key.name} may hold {MEANINGS[way]} or {MEANINGS[other_way]}: "
                    f"{table.places[row]} has {key.values[row]!r:.40}, which means the option "
                    f"{texts[ours[0]]!r:.40} or {texts[theirs[0]]!r:.40}. "
                    f"Set env.columns.answer_{way}={key.name} or env.columns.answer_{other_way}={key.name}."
                )
    return way


def _as_letters(
    table: TaskTable, key: ColumnValues, options: ColumnValues, picks: Sequence[Picked]
) -> ColumnValues:
    """A row without options keeps its answer."""
    texts = _texts(table, options)
    values = [
        value if offered is None else picked and "".join(LETTERS[index] for index in picked)
        for value, offered, picked in zip(key.values, texts.values, picks, strict=True)
    ]
    return ColumnValues(values, key.sources)


def _by_label(value: Any, options: Options) -> Picked:
    if isinstance(value, Mapping | list):
        return None
    text = final_answer(value) if len(str(value)) > 3 else str(value).strip()
    if len(text) < 30 and (label := plain_name(text).strip("().")) in options.labels:
        return (options.labels.index(label),)
    text = re.sub(r"^(?:option|choice)[ _]*", "", text, flags=re.I)
    letters = LETTERS[: len(options.texts)]
    if both := _LETTER_AND_TEXT.fullmatch(text):
        index = letters.find(both[1].upper())
        if index >= 0 and index in (_by_text(both[2], options) or ()):
            return (index,)
    are_several = _SEVERAL_LETTERS.fullmatch(text)
    named = re.findall("[A-Z]", text) if are_several else [text.strip("(). ").upper()]
    if not all(len(letter) == 1 and letter in letters for letter in named):
        return None
    return tuple(sorted(set(map(letters.index, named))))


def _by_index(value: Any, options: Options, first: int = 0) -> Picked:
    if not (digits := re.fullmatch(r"\s*(\d{1,2})(?:\.0)?\s*", str(value))):
        return None
    index = int(digits[1]) - first
    return (index,) if 0 <= index < len(options.texts) else None


def _by_number(value: Any, options: Options) -> Picked:
    return _by_index(value, options, first=1)


def _by_text(value: Any, options: Options) -> Picked:
    text = str(value).strip()
    if text in options.texts:
        return (options.texts.index(text),)
    loose = [one.casefold().removesuffix(".") for one in options.texts]
    text = text.casefold().removesuffix(".")
    return (loose.index(text),) if text in loose else None


_WAYS: Mapping[str, Callable[[Any, Options], Picked]] = {
    "label": _by_label,
    "index": _by_index,
    "number": _by_number,
    "text": _by_text,
}
