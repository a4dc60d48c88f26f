"""Bounding boxes, and reading one from a task file."""

import contextlib
import math
import re
from typing import Any, NamedTuple


class Box(NamedTuple):
    """A rectangle by its edges, with the origin at the top left."""

    left: float
    top: float
    right: float
    bottom: float

    @property
    def area(self) -> float:
        return max(0, self.right - self.left) * max(0, self.bottom - self.top)

    def overlap(self, other: "Box") -> float:
        """Return the area that the two boxes share."""
        shared = Box(
            left=max(self.left, other.left),
            top=max(self.top, other.top),
            right=min(self.right, other.right),
            bottom=min(self.bottom, other.bottom),
        )
        return shared.area

    def iou(self, other: "Box") -> float:
        """Return the intersection over union."""
        shared = self.overlap(other)
        return shared / (self.area + other.area - shared)

    def scaled(self, across: float, down: float) -> "Box":
        return Box(self.left * across, self.top * down, self.right * across, self.bottom * down)

    def rounded(self, width: int, height: int) -> "Box":
        """Return the nearest box with whole coordinates that lies within these bounds, and is not empty."""
        left = min(max(0, round(self.left)), width - 1)
        top = min(max(0, round(self.top)), height - 1)
        right = min(round(self.right), width)
        bottom = min(round(self.bottom), height)
        return Box(left, top, max(left + 1, right), max(top + 1, bottom))


def read_box(cell: Any) -> list[float]:
    """Read a box in pixels from a list of four numbers, or from their text."""
    with contextlib.suppress(TypeError, ValueError):
        edges = re.findall(r"[^\s,\[\]()]+", cell) if isinstance(cell, str) else cell
        box = Box(*map(float, edges))
        # An area of at most 1 means that the edges are shares of the picture, or a width and a height.
        if 1 < box.area < math.inf and min(box) >= -1:
            return list(box)
    raise ValueError("Give left, top, right and bottom, in pixels, and not a width and a height.")
