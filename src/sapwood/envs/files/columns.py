"""A task file seen by its columns, which is how a layout is recognised."""

import json
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sapwood.core.errors import InputError, suggest
from sapwood.core.task import Column
from sapwood.envs.files.literals import python_literal
from sapwood.envs.files.rows import bad_file, plain_name

ABSENT = object()
NO_COLUMN = "none"  # in `env.columns`, for a part that the tasks do not have
MAX_FAULTY_SHARE = 0.01  # of a file's rows, which may be left out
MAX_LITERAL = 1_000_000  # characters of a list or an object that is written as text
# How an answer may name an option. Each key is also a suffix in `env.columns`, as in `answer_index`.
MEANINGS = {
    "label": "an option's letter",
    "index": "an index from 0",
    "number": "a number from 1",
    "text": "an option's text",
}


@dataclass(frozen=True)
class ColumnValues:
    """A value for each row, or None where it has none, and the file's columns that they come from."""

    values: Sequence[Any]
    sources: tuple[str, ...]
    meaning: str | None = None  # of an answer that names an option: a key of MEANINGS

    @property
    def name(self) -> str:
        """The name of the file's column that the values mainly come from."""
        return self.sources[0]

    @property
    def filled(self) -> list[Any]:
        return [value for value in self.values if value is not None]

    def mapped(self, convert: Callable[[Any], Any]) -> "ColumnValues":
        """The same column with each value converted. A row without one stays so."""
        values = [None if value is None else convert(value) for value in self.values]
        return ColumnValues(values, self.sources)

    def mostly(self, predicate: Callable[[Any], object]) -> bool:
        """Whether `predicate` holds for more than half of the values that are there."""
        filled = self.filled
        return is_majority(sum(bool(predicate(value)) for value in filled), len(filled))


@dataclass(frozen=True)
class TaskTable:
    """The rows of a task file, with what the recipe and the environment say about its columns."""

    source: str
    places: Sequence[str]
    rows: Sequence[dict[str, Any]]
    names: Collection[str]  # of its columns
    mapping: Mapping[str, str]  # `env.columns`
    required: Collection[str]  # the names of the columns that the environment needs

    def column(self, name: str) -> ColumnValues | None:
        """The column of that name, or None if it is absent or empty throughout."""
        if name not in self.names and name.replace("_", "") in self.names:
            name = name.replace("_", "")  # `correct_answer` also finds `correctAnswer`
        if name not in self.names and name.partition(".")[0] not in self.names:
            return None
        values = [value_at(row, name) for row in self.rows]
        values = [None if is_empty(value) else value for value in values]
        return ColumnValues(values, (name,)) if any(value is not None for value in values) else None

    def each(self, names: Iterable[str]) -> list[ColumnValues]:
        """Those of the named columns that the file has."""
        return list(filter(None, map(self.column, names)))

    def first(self, names: Iterable[str]) -> ColumnValues | None:
        """The first of the named columns that the file has."""
        for name in names:
            column = self.column(name)
            if column:
                return column
        return None

    def is_off(self, key: str) -> bool:
        """Whether `env.columns` says that the tasks have no such part."""
        return self.mapping.get(key) == NO_COLUMN and NO_COLUMN not in self.names

    def chosen(self, key: str) -> ColumnValues | None:
        """The column that `env.columns` names for `key`, if it names one."""
        if key not in self.mapping or self.is_off(key):
            return None
        name = plain_name(self.mapping[key])
        if all(value_at(row, name) is ABSENT for row in self.rows):
            raise self.lacking(name, key)
        return self.column(name) or ColumnValues([None] * len(self.rows), (name,))

    def find(self, key: str, names: Iterable[str]) -> ColumnValues | None:
        """The chosen column, or else the first of `names`."""
        return self.chosen(key) if key in self.mapping else self.first(names)

    def refusal(self, problem: str) -> InputError:
        return bad_file(self.source, problem)

    def lacking(self, name: str, key: str) -> InputError:
        """The error for a column that is not there."""
        return self.refusal(
            f"it has no column {name}. {suggest(name, self.names)} "
            f"Name the right one with env.columns.{key}=..."
        )

    def undecided(self, key: str, first: ColumnValues, second: ColumnValues, row: int) -> InputError:
        """The error for two columns of which either may be meant, and which differ in that row."""
        return self.refusal(
            f"the {key} may be the column {first.name} or the column {second.name}, and they differ: "
            f"{self.places[row]} has {first.values[row]!r:.40} and {second.values[row]!r:.40}. "
            f"Set env.columns.{key}={first.name} or env.columns.{key}={second.name}."
        )


FileLayout = Callable[[TaskTable], Mapping[str, ColumnValues]]


@dataclass(frozen=True)
class LayoutColumn(Column):
    """A column that is found by a layout, which reads the whole file and may give other columns too.

    A column that no layout gives is looked up by its name and aliases.
    """

    layout: FileLayout = lambda table: {}
    header_names: Collection[str] = ()  # more names that tell a table's header from a title


def evenly_sampled(items: list[Any], limit: int) -> list[Any]:
    """Up to `limit` items from all over a list, for a test that is too slow for every row."""
    return items[:: len(items) // limit + 1]


def is_majority(count: int, total: int) -> bool:
    return 2 * count > total


def value_at(row: Mapping[str, Any], name: str) -> Any:
    """The row's value, or `ABSENT`. A dotted name reaches into an object, as reward_model.ground_truth."""
    if name in row or "." not in name:
        return row.get(name, ABSENT)
    outer, _, inner = name.partition(".")
    nested = row.get(outer)
    if not isinstance(nested, dict):
        return ABSENT
    return value_at({plain_name(key): value for key, value in nested.items()}, inner)


def first_value(fields: Mapping[str, Any], names: Iterable[str]) -> Any:
    """The value under the first of `names` that is there, or None."""
    for name in names:
        if name in fields:
            return fields[name]
    return None


def is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is ABSENT or value is None or (isinstance(value, float) and math.isnan(value))


def decoded(value: Any) -> Any:
    """Parse a list or an object that was written as text, as in a table's cell. Anything else stays."""
    if not isinstance(value, str) or len(value) > MAX_LITERAL:
        return value
    text = value.strip()
    if text[:1] + text[-1:] not in ("[]", "{}"):
        return value
    for parse in (json.loads, python_literal):
        try:
            parsed = parse(text)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        return parsed if isinstance(parsed, list | dict) else value
    return value
