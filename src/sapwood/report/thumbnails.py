"""Thumbnails of as many of a run's images as a page has room for."""

import contextlib
import io
import random
from collections.abc import Sequence
from pathlib import Path

from sapwood.core.errors import InputError
from sapwood.core.image import Image, data_url
from sapwood.logs.records import Rollout

MAX_CHARACTERS = 12_000_000
MAX_PICTURES = 2000
SIDE = 320  # pixels


def thumbnails(groups: Sequence[Sequence[Rollout]], folder: Path) -> dict[str, str]:
    """Return data URLs by digest, for whole groups from all steps. An unreadable image is left out."""
    # A link could bring any picture on this machine into a page that gets shared.
    files = {path.stem: path for path in folder.glob("*") if not path.is_symlink()}
    urls: dict[str, str] = {}
    if not files:
        return urls
    size = 0
    # In a random order, so that the room does not all go to the first steps.
    for group in random.Random(0).sample(groups, len(groups)):
        digests = {digest for rollout in group for digest in rollout.images}
        digests |= {digest for rollout in group for move in rollout.moves for digest in move.images}
        for digest in sorted(digests.intersection(files).difference(urls)):
            with contextlib.suppress(InputError):
                urls[digest] = _thumbnail(Image.of(files[digest]))
                size += len(urls[digest])
            if size > MAX_CHARACTERS or len(urls) == MAX_PICTURES:
                return urls
    return urls


def _thumbnail(image: Image) -> str:
    pixels = image.pixels()
    pixels.thumbnail((SIDE, SIDE))
    buffer = io.BytesIO()
    pixels.save(buffer, "JPEG", quality=80)
    jpeg = buffer.getvalue()
    # A small image's own file is sharper, and may be shorter too.
    is_small = max(pixels.size) < SIDE
    return data_url(image.file if is_small and len(image.file) <= len(jpeg) else jpeg)
