"""The reader of TensorBoard's event files."""

import struct
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sapwood.core.extras import require
from sapwood.logs.dialects import RawRow
from sapwood.logs.lines import MAX_LINE
from sapwood.logs.values import to_count

_HEADER = struct.Struct("<QI")  # a record's length and its checksum
_CHECKSUM_BYTES = 4  # after the record


def read_events(path: Path, notes: Counter[str]) -> Iterator[RawRow]:
    """Yield the scalars of each event."""
    # TensorBoard's own loader imports TensorFlow if it can, and checks sums in Python: both are slow.
    require("tensorboard", "tensorboard")
    from google.protobuf.message import DecodeError
    from tensorboard.compat.proto.event_pb2 import Event

    with path.open("rb") as file:
        try:
            while header := file.read(_HEADER.size):
                length, _ = _HEADER.unpack(header)
                length = min(length, MAX_LINE)  # a damaged one may be huge
                (record,) = struct.unpack(f"{length}s{_CHECKSUM_BYTES}x", file.read(length + _CHECKSUM_BYTES))
                event = Event.FromString(record)
                scalars = _scalars(event)
                step = to_count(event.step)
                if scalars and step is not None:
                    yield step, scalars
        except (struct.error, DecodeError):
            notes[f"{path.name} is cut short or damaged, and was read up to there"] += 1


def _scalars(event: Any) -> dict[str, float]:
    """Return an event's scalars by tag. Some writers store them as tensors."""
    scalars = {}
    for value in event.summary.value:
        elements = value.tensor.float_val or value.tensor.double_val
        if value.HasField("simple_value"):
            scalars[value.tag] = value.simple_value
        elif elements:
            scalars[value.tag] = elements[0]
    return scalars
