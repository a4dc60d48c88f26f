"""Laying out several files alike, such as those of the training tasks and of the test tasks."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from sapwood.core.errors import InputError
from sapwood.envs.files.columns import MAX_FAULTY_SHARE, MEANINGS, ColumnValues, FileLayout, TaskTable

Given = Mapping[str, ColumnValues]


def laid_out_alike(tables: Sequence[TaskTable], layout: FileLayout) -> list[Given]:
    """As one file where they are read from the same columns, since a layout is told from all its rows."""
    if len(tables) == 1:
        return [layout(tables[0])]
    shared = [name for name in tables[0].names if all(name in table.names for table in tables)]
    apart = None
    if any(len(table.names) > len(shared) for table in tables):
        apart = list(map(layout, tables))
    read = {name for given in apart or () for name in _columns_read(given)}
    if read <= set(shared) and (together := _as_one_file(tables, shared, layout)):
        return together
    apart = apart or list(map(layout, tables))
    _refuse_two_meanings(tables, apart)
    return apart


def _columns_read(given: Given) -> set[str]:
    return {name.partition(".")[0] for found in given.values() for name in found.sources}


def _as_one_file(tables: Sequence[TaskTable], names: Sequence[str], layout: FileLayout) -> list[Given] | None:
    """None if no one reading fits them all, as when one has letters for answers and another has texts."""
    whole = replace(
        tables[0],
        places=[place for table in tables for place in table.places],
        rows=[row for table in tables for row in table.rows],
        names=dict.fromkeys(names),
    )
    try:
        given = layout(whole)
    except InputError:
        return None
    parts: list[Given] = []
    end = 0
    for table in tables:
        start, end = end, end + len(table.rows)
        part = {name: replace(found, values=found.values[start:end]) for name, found in given.items()}
        needed = [found for name, found in part.items() if name in table.required]
        if any(found.values.count(None) > MAX_FAULTY_SHARE * len(table.rows) for found in needed):
            return None
        parts.append(part)
    return parts


def _refuse_two_meanings(tables: Sequence[TaskTable], apart: Sequence[Given]) -> None:
    """A letter cannot be taken for anything else, but an integer can."""
    integers = [
        (table, answers.name, answers.meaning)
        for table, given in zip(tables, apart, strict=True)
        if (answers := given.get("answer")) and answers.meaning and _are_integers(table, answers)
    ]
    for table, name, meaning in integers[1:]:
        first, first_name, first_meaning = integers[0]
        if name == first_name and meaning != first_meaning:
            raise table.refusal(
                f"its column {name} reads as {MEANINGS[meaning]}, and that of {first.source} as "
                f"{MEANINGS[first_meaning]}. Set env.columns.answer_{meaning}={name} or "
                f"env.columns.answer_{first_meaning}={name} for both, or write their answers in one way."
            )


def _are_integers(table: TaskTable, answers: ColumnValues) -> bool:
    stored = table.column(answers.name)
    return bool(stored and stored.mostly(lambda value: str(value).strip().removesuffix(".0").isdigit()))
