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
HELD_OUT = 200  # pictures in each held-out split


def scene_tasks(shapes: int, grid: int, pictures: int) -> Iterator[Task]:
    """Yield tasks that ask for the first shape of a picture. No picture comes twice."""
    rng = random.Random(shapes)
    cells = min(grid, MAX_CELLS)
    seen = set()
    sizes: dict[Split, int] = {"test": HELD_OUT, "validation": HELD_OUT, "dev": HELD_OUT, "train": pictures}
    for split, size in sizes.items():
        for index in range(size):
            scene = _scene(shapes, cells, rng)
            while frozenset(scene) in seen:
                scene = _scene(shapes, cells, rng)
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
        box = _box_of_cells(cells, rng)
        if any(map(box.overlap, boxes)):
            boxes = []  # start again, since the earlier boxes may leave no room
        else:
            boxes.append(box)
    placed = zip(rng.sample(COLOURS, shapes), boxes, strict=True)
    return [(colour, rng.choice(KINDS), _in_pixels(box, SIDE // cells, rng)) for colour, box in placed]


def _box_of_cells(cells: int, rng: random.Random) -> Box:
    shortest = max(1, cells // 4)
    width = rng.randint(shortest, cells // 2)
    height = rng.randint(shortest, cells // 2)
    left = rng.randint(0, cells - width)
    top = rng.randint(0, cells - height)
    return Box(left, top, left + width, top + height)


def _in_pixels(box: Box, cell_pixels: int, rng: random.Random) -> Box:
    """Scale a box of cells to pixels, and move each edge inwards by a random margin."""
    edges = zip(box, (1, 1, -1, -1), strict=True)
    return Box(*(edge * cell_pixels + inward * rng.randint(0, cell_pixels // 8) for edge, inward in edges))
