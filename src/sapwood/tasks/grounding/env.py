"""Find a thing in a picture. Success is the overlap of the model's box with the true one."""

from collections.abc import Iterator
from typing import Annotated

from pydantic import Field

from sapwood.core.env import ToolCall
from sapwood.core.episode import ANSWERED, Score
from sapwood.core.errors import InputError
from sapwood.core.extras import require
from sapwood.core.image import Image
from sapwood.core.task import Column, Task
from sapwood.envs.tools import ToolEnv, tool
from sapwood.tasks.grounding.boxes import Box, read_box
from sapwood.tasks.grounding.scenes import draw, scene_tasks

IMAGE = Column("image", ("image_path", "file_name"), identifies=True, is_file=True)
QUERY = Column("query", ("phrase", "sentence", "expression", "question", "prompt"))
BOX = Column("box", ("bbox",), parse=read_box)


class Grounding(ToolEnv):
    """The model gives boxes on a `grid` over the picture, and may crop the picture before it answers."""

    columns = (IMAGE, QUERY, BOX)

    def __init__(
        self,
        grid: Annotated[int, Field(ge=2, le=10_000)] = 100,
        shapes: Annotated[int, Field(ge=1, le=4)] = 2,
        pictures: Annotated[int, Field(ge=1, le=100_000)] = 2000,
    ) -> None:
        require("PIL", "vision")
        self.grid = grid
        self.shapes = shapes
        self.pictures = pictures
        self.instructions = f"Coordinates run from 0 to {grid}."
        self.answered: Box | None = None

    def tasks(self) -> Iterator[Task]:
        return scene_tasks(self.shapes, self.grid, self.pictures)

    def reset(self, task: Task, seed: int) -> list[str | Image]:
        self.picture = _picture(task)
        self.true_box = self._true_box(task, self.picture)
        return [self.picture, f"Where is {task.data['query']}?"]

    @tool
    def crop(self, left: int, top: int, right: int, bottom: int) -> Image:
        """See a part of the picture. Coordinates stay those of the whole."""
        box = self._checked(Box(left, top, right, bottom))
        width = self.picture.width
        height = self.picture.height
        in_pixels = box.scaled(width / self.grid, height / self.grid).rounded(width, height)
        return Image.of(self.picture.pixels().crop(in_pixels))

    @tool(ends=True)
    def answer(self, left: int, top: int, right: int, bottom: int) -> None:
        """Give the box around the thing."""
        self.answered = self._checked(Box(left, top, right, bottom))

    def verify(self, task: Task) -> Score:
        overlap = self.answered.iou(self.true_box) if self.answered else 0.0
        return Score(overlap, assertions={ANSWERED: self.answered is not None})

    def reference(self, task: Task) -> list[ToolCall]:
        return [ToolCall("answer", self._true_box(task, _picture(task))._asdict())]

    def _checked(self, box: Box) -> Box:
        if not (box.area and min(box) >= 0 and max(box) <= self.grid):
            raise ValueError(f"Give left < right and top < bottom, each from 0 to {self.grid}.")
        return box

    def _true_box(self, task: Task, picture: Image) -> Box:
        """Return the task's box rounded to the grid, so that a perfect answer exists."""
        box = Box(*task.data["box"])
        width = picture.width
        height = picture.height
        if box.right > width + 1 or box.bottom > height + 1:
            raise InputError(f"The box of task {task.id} leaves its picture of {width} by {height}.", "tasks")
        return box.scaled(self.grid / width, self.grid / height).rounded(self.grid, self.grid)


def _picture(task: Task) -> Image:
    return Image.of(task.data["image"]) if "image" in task.data else draw(task.data["shapes"])
