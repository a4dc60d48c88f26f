import functools
import hashlib
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

Split = Literal["train", "dev", "validation", "test"]


class NamedFile(str):
    """A full path in a task's data. Tasks are compared by what the file holds, wherever it lies."""

    @functools.cached_property
    def digest(self) -> str:
        """Of its size and its two ends, as a data set may be large."""
        with Path(self).open("rb") as file:
            start, size = file.read(1 << 16), file.seek(0, 2)
            file.seek(max(0, size - (1 << 16)))
            return hashlib.sha256(b"%d %b%b" % (size, start, file.read())).hexdigest()


class FileRow(dict[str, Any]):
    """A task's data, with its row as the file has it, which is what reward functions are given."""

    stored: Mapping[str, Any]


@dataclass(frozen=True)
class Task:
    """One problem. `data` is whatever its environment needs, as JSON-like values."""

    id: str
    data: Mapping[str, Any]
    split: Split = "train"

    def name_in(self, env: str) -> str:
        """Its id, told apart from those of the other environments of a mix."""
        return f"{env}/{self.id}" if env else self.id


def comparable_data(task: Task) -> dict[str, Any]:
    return {name: one.digest if isinstance(one, NamedFile) else one for name, one in task.data.items()}


def sample_tasks(tasks: Sequence[Task], most: int | None) -> list[Task]:
    """The same sample every time, in the tasks' own order. Not the first ones: files are often sorted."""
    count = len(tasks) if most is None else min(most, len(tasks))
    return [tasks[index] for index in sorted(random.Random(0).sample(range(len(tasks)), count))]


@dataclass(frozen=True)
class Column:
    """A column of a task file. It is `task.data[name]`, under whichever of its names the file has it."""

    name: str
    aliases: Sequence[str] = ()
    required: bool = True
    identifies: bool = False  # tasks that are nearly the same in this column stay in one split
    is_file: bool = False  # it names a file, from the task file's folder, and is given as a full path
    parse: Callable[[Any], Any] | None = None  # of each value, as the file loads. A ValueError refuses it
    may_be_empty: bool = False  # the file must have it, if it is required, but not every task
