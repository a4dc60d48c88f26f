"""The readers of TRL's trainer_state.json and of its tables of completions."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from sapwood.logs.conversations import as_chat, completion_moves, read_chat
from sapwood.logs.dialects import RawRow
from sapwood.logs.lines import read_document
from sapwood.logs.records import Rollout
from sapwood.logs.values import (
    lookup,
    numbers_in,
    single_answer,
    task_name,
    to_count,
    to_dict,
    to_finite,
    to_list,
)

_ANSWERS = ("answer", "solution", "ground_truth")
_NO_REWARDS = ("step", "advantage", *_ANSWERS)
_ROWS_AT_ONCE = 256


def read_state(path: Path, notes: Counter[str]) -> Iterator[RawRow]:
    history = lookup(read_document(path, notes), "log_history")
    for row in map(to_dict, to_list(history)):
        step = to_count(row.get("step"))
        if step is not None:
            yield step, row


def is_completions(path: Path) -> bool:
    """Return whether a Parquet file is one of TRL's tables, and not a dataset."""
    if path.name.startswith("completions_"):  # a damaged one still has its name
        return True
    import pyarrow.parquet  # slow to import

    try:
        columns = pyarrow.parquet.read_schema(path).names
    except (OSError, ValueError, pyarrow.ArrowException):
        return False
    return "completion" in columns and "step" in columns


def read_completions(
    paths: Sequence[Path], notes: Counter[str], reward_names: Collection[str]
) -> Iterator[Rollout]:
    """Yield the tables' rollouts. Without `reward_names` from the metrics, any numeric column is a reward."""
    last_batch = None
    for path in paths:
        batch = _batch_hash(path)
        if batch != last_batch:  # a batch that is trained on twice is logged twice
            yield from _rollouts(path, notes, reward_names)
        last_batch = batch


def _batch_hash(path: Path) -> int:
    texts = (repr((row.get("prompt"), row["completion"])) for row in _rows(path, Counter()))
    # Each text is hashed by itself, so that the table is never in memory whole.
    return hash(tuple(map(hash, texts)))


def _rollouts(path: Path, notes: Counter[str], reward_names: Collection[str]) -> Iterator[Rollout]:
    group = 0
    last_prompt = None
    for number, row in enumerate(_rows(path, notes), 1):
        messages = as_chat(row.get("prompt"), "user")
        prompt, _ = read_chat(messages, in_prompt=len(messages))
        if prompt != last_prompt:  # the table has no groups, but their rows are neighbours
            group += 1
        last_prompt = prompt
        channels = _channels(row, reward_names)
        yield Rollout(
            place=f"{path.name}:row {number}",
            task=task_name(prompt),
            prompt=prompt,
            moves=completion_moves(row.get("completion")),
            step=to_count(row.get("step")),
            group=str(group),
            reward=sum(channels.values()) if channels else None,  # the table has no total, and no weights
            channels=channels,
            answer=_answer(row),
            advantage=to_finite(row.get("advantage")),
        )


def _channels(row: Mapping[str, Any], reward_names: Collection[str]) -> dict[str, float]:
    numbers = numbers_in(row)
    if reward_names:
        return {name: value for name, value in numbers.items() if name in reward_names}
    return {name: value for name, value in numbers.items() if name not in _NO_REWARDS}


def _answer(row: Mapping[str, Any]) -> str | None:
    for column in _ANSWERS:
        answer = single_answer(row.get(column))
        if answer:
            return answer
    return None


def _rows(path: Path, notes: Counter[str]) -> Iterator[dict[str, Any]]:
    import pyarrow.parquet  # slow to import

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            for batch in file.iter_batches(_ROWS_AT_ONCE):
                yield from (row for row in batch.to_pylist() if "completion" in row)
    except (OSError, ValueError, OverflowError, pyarrow.ArrowException):
        notes[f"{path.name} is cut short or damaged, and was left out"] += 1
