from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

Split = Literal["train", "dev", "validation", "test"]


@dataclass(frozen=True)
class Task:
    """One problem. `data` is whatever its environment needs, as JSON-like values."""

    id: str
    data: Mapping[str, Any]
    split: Split = "train"
