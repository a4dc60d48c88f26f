"""Records that hold several questions about one passage, as those of SQuAD and RACE do."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from sapwood.envs.files.rows import Record, bad_file

_ASKING = {"question", "prompt", "problem", "query", "qas"}
_HOLDERS = ("paragraphs", "qas", "qa_pairs", "questions")  # SQuAD's is the first, and then the second
# Lists with an entry for each question, and the name of one entry.
_PARALLEL = {"questions": "question", "options": "options", "choices": "choices", "answers": "answer"}


def unnested(source: str, records: Sequence[Record]) -> list[Record]:
    """A record for each question, with the fields of the records around it."""
    if all(record.values.keys().isdisjoint(_HOLDERS) for record in records):
        return list(records)
    for _ in range(2):
        records = [inner for record in records for inner in _inner(source, record)]
    return list(records)


def _inner(source: str, record: Record) -> Iterator[Record]:
    values = record.values
    holder = next((name for name in _HOLDERS if _are_questions(name, values.get(name))), None)
    if holder is None or _ASKING & (values.keys() - {holder}):
        yield record
        return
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
    return all(isinstance(entry, dict) and _ASKING & entry.keys() for entry in entries)


def _transposed(source: str, record: Record) -> list[Mapping[str, Any]]:
    lists = {one: record.values[many] for many, one in _PARALLEL.items() if many in record.values}
    if not all(isinstance(each, list) and len(each) == len(lists["question"]) for each in lists.values()):
        raise bad_file(source, f"{record.place} has not one entry for each question in its lists. Mend it.")
    return [dict(zip(lists, entries, strict=True)) for entries in zip(*lists.values(), strict=True)]
