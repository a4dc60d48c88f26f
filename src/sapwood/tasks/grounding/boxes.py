import contextlib
import math
import re
from typing import Any, NamedTuple


class Box(NamedTuple):
    left: float
    top: float
    right: float
    bottom: float

    @property
    def area(self) -> float:
        return max(0, self.right - self.left) * max(0, self.bottom - self.top)

    def overlap(self, other: "Box") -> float:
        return Box(*map(max, self[:2], other[:2]), *map(min, self[2:], other[2:])).area

    def iou(self, other: "Box") -> float:
        shared = self.overlap(other)
        return shared / (self.area + other.area - shared)

    def scaled(self, across: float, down: float) -> "Box":
        return Box(self.left * across, self.top * down, self.right * across, self.bottom * down)

    def whole(self, width: int, height: int) -> "Box":
        """The nearest with whole coordinates that lies within these bounds, and is not empty."""
        left, top = min(max(0, round(self.left)), width - 1), min(max(0, round(self.top)), height - 1)
        right, bottom = min(round(self.right), width), min(round(self.bottom), height)
        return Box(left, top, max(left + 1, right), max(top + 1, bottom))


def read_box(given: Any) -> list[float]:
    with contextlib.suppress(TypeError, ValueError):
        box = Box(*map(float, re.findall(r"[^\s,\[\]()]+", given) if isinstance(given, str) else given))
        if 1 < box.area < math.inf and min(box) >= -1:
            return list(box)
    raise ValueError("Give left, top, right and bottom, in pixels, and not a width and a height.")
