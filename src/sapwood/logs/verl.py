"""The readers of verl's file logger and of its dumps of rollouts."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from sapwood.logs.dialects import RawRow
from sapwood.logs.lines import read_records
from sapwood.logs.records import Move, Rollout
from sapwood.logs.values import numbers_in, single_answer, task_name, to_count, to_dict, to_finite, to_text

_VALIDATION = re.compile(r"(?<![a-z])(e?val|valid|validation|test)(?![a-z])", re.I)
_NO_REWARDS = {"step", "score", "reward", "gts", "uid", "request_id", "pred"}


def read_logger(path: Path, notes: Counter[str]) -> Iterator[RawRow]:
    for _, row in read_records(path, notes):
        step = to_count(row.get("step"))
        if step is not None:
            yield step, to_dict(row.get("data"))


def read_dumps(paths: Sequence[Path], notes: Counter[str]) -> Iterator[Rollout]:
    # Dumps of validation look the same, and only the name of their folder tells. Alone, they are the run.
    validation = {path for path in paths if _VALIDATION.search(path.parent.name)}
    has_training = len(validation) < len(paths)
    for path in paths:
        yield from _read_dump(path, notes, held_out=has_training and path in validation)


def _read_dump(path: Path, notes: Counter[str], *, held_out: bool) -> Iterator[Rollout]:
    for _, records in itertools.groupby(read_records(path, notes), key=lambda record: _rollout_id(*record)):
        places, rows = zip(*records, strict=True)
        last = rows[-1]
        prompt = to_text(rows[0].get("input"))
        ground_truth = last.get("gts")
        yield Rollout(
            place=places[0],
            task=task_name(prompt),
            prompt=prompt,
            moves=[Move(to_text(row.get("output"))) for row in rows],
            step=to_count(last.get("step", path.stem)),
            group=to_text(last.get("uid")).rsplit("_", 2)[0],
            reward=to_finite(last.get("score")),
            channels={name: value for name, value in numbers_in(last).items() if name not in _NO_REWARDS},
            answer=single_answer(to_dict(ground_truth).get("target", ground_truth)),
            held_out=held_out,
        )


def _rollout_id(place: str, row: Mapping[str, Any]) -> str:
    # A `uid` is PROMPT_ROLLOUT_OUTPUT, and a rollout may have several outputs.
    uid = to_text(row.get("uid"))
    return uid.rpartition("_")[0] if uid.count("_") >= 2 else place
