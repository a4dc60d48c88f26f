"""Pictures of coloured shapes. A task holds only their description."""

import random
from collections.abc import Iterator
from typing import Any

from sapwood.core.extras import optional
from sapwood.core.image import Image
from sapwood.core.task import Split, Task
from sapwood.tasks.grounding.boxes import Box

SIDE = 256  # pixels
MAX_CELLS = 8  # along a side. A shape nearly fills some of them
COLOURS = ("red", "green", "blue", "orange", "purple", "black")
KINDS = ("rectangle", "ellipse")
HELD_OUT = 200  # in each such split


def scene_tasks(shapes: int, grid: int, pictures: int) -> Iterator[Task]:
    """No picture comes twice."""
    rng, seen = random.Random(shapes), set()
    sizes: dict[Split, int] = {"test": HELD_OUT, "validation": HELD_OUT, "dev": HELD_OUT, "train": pictures}
    for split, size in sizes.items():
        for index in range(size):
            while frozenset(scene := _scene(shapes, min(grid, MAX_CELLS), rng)) in seen:
                pass
            seen.add(frozenset(scene))
            colour, kind, box = scene[0]
            drawn = [[colour, kind, list(box)] for colour, kind, box in scene]
            data = {"query": f"the {colour} {kind}", "box": list(box), "shapes": drawn}
            yield Task(f"{split}-{index}", data, split)


def draw(shapes: list[list[Any]]) -> Image:
    canvas = optional("PIL.Image", "vision").new("RGB", (SIDE, SIDE), "white")
    pen = optional("PIL.ImageDraw", "vision").Draw(canvas)
    for colour, kind, (left, top, right, bottom) in shapes:
        getattr(pen, kind)((left, top, right - 1, bottom - 1), fill=colour)
    return Image.of(canvas)


def _scene(shapes: int, cells: int, rng: random.Random) -> list[tuple[str, str, Box]]:
    boxes: list[Box] = []
    while len(boxes) < shapes:
        box = _cells(cells, rng)
        boxes = [] if any(map(box.overlap, boxes)) else [*boxes, box]
    placed = zip(rng.sample(COLOURS, shapes), boxes, strict=True)
    return [(colour, rng.choice(KINDS), _within(box, SIDE // cells, rng)) for colour, box in placed]


def _cells(cells: int, rng: random.Random) -> Box:
    width, height = (rng.randint(max(1, cells // 4), cells // 2) for _ in range(2))
    left, top = rng.randint(0, cells - width), rng.randint(0, cells - height)
    return Box(left, top, left + width, top + height)


def _within(box: Box, cell: int, rng: random.Random) -> Box:
    """In pixels, with a margin of its own at each edge."""
    edges = zip(box, (1, 1, -1, -1), strict=True)
    return Box(*(edge * cell + inward * rng.randint(0, cell // 8) for edge, inward in edges))
