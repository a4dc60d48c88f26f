"""Reading images, and returning them from a tool."""

import io

import numpy as np
import PIL.Image
import pytest

from sapwood import Action, Image, InputError, ToolCall, tool
from sapwood.tasks.grounding import Grounding
from tests.support.vision import noise


def saved(picture, kind, **options):
    buffer = io.BytesIO()
    picture.save(buffer, kind, **options)
    return buffer.getvalue()


def test_pictures_as_people_save_them_read_as_they_are_shown():
    picture = noise(1, 6, 4).pixels()
    exif = PIL.Image.Exif()
    exif[0x0112] = 6  # as a phone on its side writes it
    turned = picture.transpose(PIL.Image.Transpose.ROTATE_90)
    files = [saved(picture, kind) for kind in ("PNG", "BMP", "TIFF")] + [saved(turned, "PNG", exif=exif)]
    assert {Image.of(file) for file in files} == {noise(1, 6, 4)}
    assert Image.of(np.zeros((2, 2, 4), np.uint8)).pixels().getpixel((0, 0)) == (255, 255, 255)
    assert Image.of(np.full((2, 2), 128 * 257, np.uint16)).pixels().getpixel((0, 0)) == (128, 128, 128)


@pytest.mark.parametrize(
    "source",
    [b"", b"<svg/>", noise(1).file[:200], "no such file.png", None, np.full((4, 4), 0.9)],
    ids=range(6),
)
def test_what_is_no_picture_is_refused(source):
    with pytest.raises(InputError, match="cannot be read"):
        Image.of(source)


def test_a_tool_may_return_images_beside_its_text():
    @tool
    def look(self):
        """Look."""
        return self.shown

    env = type("Looking", (Grounding,), {"look": look})()
    env.shown = [noise(1), "a cat"]
    action = Action("", (ToolCall("look"),))
    step = env.step(action)
    assert (list(step.observation), step.images) == (["a cat"], [noise(1)])
    env.shown = noise(1).pixels()
    with pytest.raises(InputError, match=r"Image\.of"):
        env.step(action)
