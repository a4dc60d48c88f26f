"""Tasks, the problems that episodes are played on, and the columns of the files that hold them."""

import functools
import hashlib
import os
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

Split = Literal["train", "dev", "validation", "test"]

_HASHED_BYTES = 1 << 16  # at each end of a file


@dataclass(frozen=True)
class Task:
    """One problem of an environment, which is one row of the dataset.

    Only its environment reads `data`. The model sees what `Env.reset` makes of it, so it may hold the
    answer and hidden tests.
    """

    id: str
    data: Mapping[str, Any]  # JSON-like values, as it is stored with each episode
    split: Split = "train"

    def name_in(self, env: str) -> str:
        """Return its id, made unique among the environments of a mix by the label `env`."""
        return f"{env}/{self.id}" if env else self.id


@dataclass(frozen=True)
class Column:
    """A column that an environment needs of a task file.

    Its value is `task.data[name]`, under whichever of its names the file has it.
    """

    name: str
    aliases: Sequence[str] = ()
    required: bool = True
    identifies: bool = False  # tasks that are nearly the same in this column stay in one split
    is_file: bool = False  # it names a file, from the task file's folder, and is given as a full path
    parse: Callable[[Any], Any] | None = None  # converts each value as it loads. A ValueError refuses it
    may_be_empty: bool = False  # the file must have it, if it is required, but not every task


class NamedFile(str):
    """A full path in a task's data. Tasks are compared by what the file holds, wherever it lies."""

    @functools.cached_property
    def digest(self) -> str:
        """A hash of the file's size and its two ends only, as a dataset may be large."""
        with Path(self).open("rb") as file:
            start = file.read(_HASHED_BYTES)
            size = file.seek(0, os.SEEK_END)
            file.seek(max(0, size - _HASHED_BYTES))
            end = file.read()
        return hashlib.sha256(b"%d %b%b" % (size, start, end)).hexdigest()


class FileRow(dict[str, Any]):
    """A task's data that also keeps the row as the file has it, which is what reward functions get."""

    stored: Mapping[str, Any]


def comparable_data(task: Task) -> dict[str, Any]:
    """Return the task's data with each file's digest in the place of its path."""
    return {
        name: value.digest if isinstance(value, NamedFile) else value for name, value in task.data.items()
    }


def sample_tasks(tasks: Sequence[Task], most: int | None) -> list[Task]:
    """Return at most `most` of the tasks, in their own order and the same on every call."""
    count = len(tasks) if most is None else min(most, len(tasks))
    # Not simply the first ones, as files are often sorted.
    indices = random.Random(0).sample(range(len(tasks)), count)
    return [tasks[index] for index in sorted(indices)]
