"""Lays out several files alike, such as those of the training tasks and of the test tasks."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from sapwood.core.errors import InputError
from sapwood.envs.files.columns import MAX_FAULTY_SHARE, MEANINGS, ColumnValues, FileLayout, TaskTable

LaidOutColumns = Mapping[str, ColumnValues]  # what a layout gives, by the name that the environment reads


def lay_out_alike(tables: Sequence[TaskTable], layout: FileLayout) -> list[LaidOutColumns]:
    """Lay the files out as one where they use the same columns, since a layout is told from all its rows."""
    if len(tables) == 1:
        return [layout(tables[0])]
    shared = [name for name in tables[0].names if all(name in table.names for table in tables)]
    # A file may have columns of its own. They matter only if its layout reads one of them.
    separate = []
    if any(len(table.names) > len(shared) for table in tables):
        separate = list(map(layout, tables))
    read = {name for columns in separate for name in _columns_read(columns)}
    if read <= set(shared):
        joint = _as_one_file(tables, shared, layout)
        if joint:
            return joint
    separate = separate or list(map(layout, tables))
    _refuse_two_meanings(tables, separate)
    return separate


def _columns_read(columns: LaidOutColumns) -> set[str]:
    return {name.partition(".")[0] for column in columns.values() for name in column.sources}


def _as_one_file(
    tables: Sequence[TaskTable], names: Sequence[str], layout: FileLayout
) -> list[LaidOutColumns] | None:
    """Lay out all the rows together, or return None if no one layout fits them."""
    # That happens if one file has letters for answers, say, and another has texts.
    joined = replace(
        tables[0],
        places=[place for table in tables for place in table.places],
        rows=[row for table in tables for row in table.rows],
        names=dict.fromkeys(names),
    )
    try:
        columns = layout(joined)
    except InputError:
        return None
    parts: list[LaidOutColumns] = []
    start = 0
    for table in tables:
        end = start + len(table.rows)
        part = {name: replace(column, values=column.values[start:end]) for name, column in columns.items()}
        required = [column for name, column in part.items() if name in table.required]
        if any(column.values.count(None) > MAX_FAULTY_SHARE * len(table.rows) for column in required):
            return None
        parts.append(part)
        start = end
    return parts


def _refuse_two_meanings(tables: Sequence[TaskTable], separate: Sequence[LaidOutColumns]) -> None:
    """Refuse files whose integer answers name options in different ways, such as from 0 and from 1."""
    integer_answers = []
    for table, columns in zip(tables, separate, strict=True):
        answers = columns.get("answer")
        if answers and answers.meaning and _are_integers(table, answers):
            integer_answers.append((table, answers.name, answers.meaning))
    for table, name, meaning in integer_answers[1:]:
        first, first_name, first_meaning = integer_answers[0]
        if name == first_name and meaning != first_meaning:
            raise table.refusal(
                f"its column {name} reads as {MEANINGS[meaning]}, and that of {first.source} as "
                f"{MEANINGS[first_meaning]}. Set env.columns.answer_{meaning}={name} or "
                f"env.columns.answer_{first_meaning}={name} for both, or write their answers in one way."
            )


def _are_integers(table: TaskTable, answers: ColumnValues) -> bool:
    stored = table.column(answers.name)
    return bool(stored and stored.mostly(lambda value: str(value).strip().removesuffix(".0").isdigit()))
