"""Images in a template's text, and the tokens that they become.

A template writes one placeholder for every image. Each is then replaced by a mark that names its image, so
two texts are equal only if their images are.
"""

import functools
import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any

from sapwood.core.errors import InputError
from sapwood.core.extras import optional
from sapwood.core.image import MAX_TOKENS, Image, image_token

# Both are Unicode noncharacters, and are taken out of every message.
_MARK_EDGE = "\ufdd2"
_ESCAPED_PLACEHOLDER = "\ufdd3"
_MARK = re.compile(f"{_MARK_EDGE}([0-9a-f]+) ([0-9]+) ([0-9]+){_MARK_EDGE}")
_CACHED_LAYOUTS = 1024  # one for each size of image


def tokenizer_of(processor: Any) -> Any:
    """The tokenizer of a model's processor. For a model of text alone, the two are the same."""
    return processor.tokenizer if hasattr(processor, "image_processor") else processor


class ImageMarks:
    """Puts the marks of images into rendered text, and encodes them as a model's processor would."""

    def __init__(self, processor: Any) -> None:
        self._processor = processor
        self._placeholder: str = processor.image_token
        self._cached_layout = functools.lru_cache(_CACHED_LAYOUTS)(self._layout)

    def content(self, text: str, images: Sequence[Image]) -> list[dict[str, str]]:
        """A message's content, as the chat template takes it."""
        text = text.replace(_MARK_EDGE, "").replace(_ESCAPED_PLACEHOLDER, "")
        # A reply can spell the placeholder, and that must not pass for an image.
        text = text.replace(self._placeholder, _ESCAPED_PLACEHOLDER)
        image_parts = [{"type": "image"} for _ in images]
        return [*image_parts, {"type": "text", "text": text}]

    def mark(self, rendered: str, images: Sequence[Image]) -> str:
        """The rendered text, with each placeholder replaced by the mark of its image."""
        first, *after_images = rendered.split(self._placeholder)
        if len(after_images) != len(images):
            raise InputError(
                f"The model's chat template shows {len(after_images)} of {len(images)} images. "
                "Put them in the user's messages, and set harness.tool_format=line.",
                "harness",
            )
        pieces = [first]
        for image, text in zip(images, after_images, strict=True):
            pieces.append(f"{_MARK_EDGE}{image.digest} {image.width} {image.height}{_MARK_EDGE}")
            pieces.append(text)
        return "".join(pieces).replace(_ESCAPED_PLACEHOLDER, self._placeholder)

    def encode(self, marked: str, encode_text: Callable[[str], list[int]]) -> list[int]:
        """The token ids of a text with marks."""
        ids: list[int] = []
        start = 0
        for mark in _MARK.finditer(marked):
            digest, width, height = mark.groups()
            ids += encode_text(marked[start : mark.start()])
            ids += self.ids(digest, int(width), int(height))
            start = mark.end()
        return ids + encode_text(marked[start:])

    def ids(self, digest: str, width: int, height: int) -> list[int]:
        """The processor's tokens for an image, with ids that only this image has in place of its slots.

        So the token tree shares a prefix between two contexts only if their images are the same.
        """
        slot = self._processor.image_token_id
        positions = itertools.count()
        layout = self._cached_layout(width, height)
        return [image_token(digest, next(positions)) if token == slot else token for token in layout]

    def _layout(self, width: int, height: int) -> list[int]:
        blank = optional("PIL.Image", "vision").new("RGB", (width, height), "white")
        inputs = self._processor(text=[self._placeholder], images=[[blank]], add_special_tokens=False)
        ids = [int(token) for token in inputs["input_ids"][0]]
        if len(ids) > MAX_TOKENS:
            raise InputError(
                f"An image of {width} by {height} pixels takes {len(ids):,} tokens, and {MAX_TOKENS:,} is "
                "the most. Make it smaller, here or in model.processor.",
                "tasks",
            )
        return ids
