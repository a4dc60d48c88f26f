"""Flattens records that hold several questions about one passage, as those of SQuAD and RACE do."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from sapwood.envs.files.rows import Record, bad_file

_QUESTION_FIELDS = {"question", "prompt", "problem", "query", "qas"}
_HOLDERS = ("paragraphs", "qas", "qa_pairs", "questions")  # the fields that may hold a list of questions
_MAX_LEVELS = 2  # SQuAD has `qas` within `paragraphs`
# Lists with an entry for each question, and the name of one entry.
_PARALLEL = {"questions": "question", "options": "options", "choices": "choices", "answers": "answer"}


def unnested(source: str, records: Sequence[Record]) -> list[Record]:
    """A record for each question, with the fields of the records around it."""
    if all(record.values.keys().isdisjoint(_HOLDERS) for record in records):
        return list(records)
    for _ in range(_MAX_LEVELS):
        records = [inner for record in records for inner in _inner(source, record)]
    return list(records)


def _inner(source: str, record: Record) -> Iterator[Record]:
    values = record.values
    holders = [name for name in _HOLDERS if _are_questions(name, values.get(name))]
    # A record with a question of its own is a task already.
    if not holders or _QUESTION_FIELDS & (values.keys() - {holders[0]}):
        yield record
        return
    holder = holders[0]
    entries = values[holder]
    around = {name: value for name, value in values.items() if name != holder}
    if entries and isinstance(entries[0], str):
        around = {name: value for name, value in around.items() if name not in _PARALLEL}
        entries = _transposed(source, record)
    for number, entry in enumerate(entries, 1):
        yield Record(f"{record.place}, {holder} {number}", around | entry)


def _are_questions(name: str, entries: Any) -> bool:
    if not isinstance(entries, list) or (name == "paragraphs" and not entries):
        return False
    if name == "questions" and all(isinstance(entry, str) for entry in entries):
        return True
    return all(isinstance(entry, dict) and _QUESTION_FIELDS & entry.keys() for entry in entries)


def _transposed(source: str, record: Record) -> list[Mapping[str, Any]]:
    """An object for each question, from lists that have an entry for each."""
    lists = {name: record.values[plural] for plural, name in _PARALLEL.items() if plural in record.values}
    if not all(isinstance(items, list) and len(items) == len(lists["question"]) for items in lists.values()):
        raise bad_file(source, f"{record.place} has not one entry for each question in its lists. Fix it.")
    return [dict(zip(lists, entries, strict=True)) for entries in zip(*lists.values(), strict=True)]
