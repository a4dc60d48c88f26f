"""A vision-language model's encoder. It is frozen, so an image is encoded once, for sampler and learner."""

import threading
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from sapwood.core.errors import RunError
from sapwood.core.image import Image, image_token, position_in_image
from sapwood.model.hardware import Hardware

CACHE_BYTES = 1 << 30
_TEXT_INPUTS = ("input_ids", "attention_mask")


class Vision:
    """Turns images into the vectors that stand in for their tokens' embeddings, with an LRU cache."""

    def __init__(self, model: Any, processor: Any, hardware: Hardware) -> None:
        self.processor = processor
        self._model = model
        self._hardware = hardware
        self._cache: OrderedDict[Image, Tensor] = OrderedDict()
        self._cached_bytes = 0
        self._lock = threading.Lock()  # the sampler and the learner may have a thread each

    def __deepcopy__(self, memo: Any) -> Self:
        """Stay shared, so that a critic, which is a copy of the network, uses the policy's encoder."""
        return self

    def vectors(self, tokens: Sequence[int], images: Iterable[Image]) -> Tensor:
        """Return the vector of each of these tokens of `images`: [tokens, width]."""
        # An image's tokens count down from its first, so the first token identifies the image.
        by_first_token = {image_token(image.digest, 0): image for image in images}
        positions = [position_in_image(token) for token in tokens]
        first_tokens = [token + position for token, position in zip(tokens, positions, strict=True)]
        needed = set(first_tokens)
        if not needed <= by_first_token.keys():
            raise RunError("A context has an image that none of its episode's observations has.", "harness")
        with self._lock:
            encoded = {first: self._encoded(by_first_token[first]) for first in needed}
        pairs = zip(first_tokens, positions, strict=True)
        return torch.stack([encoded[first][position] for first, position in pairs])

    def inputs(self, image: Image, text: str = "") -> dict[str, Tensor]:
        """Return the inputs that the model's own processor makes of an image and the text after it."""
        inputs = self.processor(
            text=[self.processor.image_token + text],
            images=[[image.pixels()]],
            add_special_tokens=False,
            return_tensors="pt",
        )
        return {name: value.to(self._hardware.device) for name, value in inputs.items()}

    def _encoded(self, image: Image) -> Tensor:
        if image not in self._cache:
            self._cache[image] = self._encode(image)
            self._cached_bytes += self._cache[image].nbytes
            while self._cached_bytes > CACHE_BYTES and len(self._cache) > 1:
                _, oldest = self._cache.popitem(last=False)
                self._cached_bytes -= oldest.nbytes
        self._cache.move_to_end(image)
        return self._cache[image]

    def _encode(self, image: Image) -> Tensor:
        # The learner could not use tensors of the sampler's inference mode.
        with torch.inference_mode(False), torch.no_grad(), self._hardware.autocast():
            pixels = {name: value for name, value in self.inputs(image).items() if name not in _TEXT_INPUTS}
            output = self._model.get_image_features(**pixels)
            tiles = getattr(output, "pooler_output", output)
            return torch.cat([tile.reshape(-1, tile.shape[-1]) for tile in tiles])


def freeze_encoder(model: Any) -> None:
    """Freeze all but the language model."""
    model.requires_grad_(False)
    for part in (model.get_decoder(), model.get_output_embeddings()):
        part.requires_grad_(True)
