"""Chat messages, which are the text view of an observation."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from sapwood.core.image import Image

Speaker = Literal["system", "user", "assistant", "tool"]


@dataclass(frozen=True)
class Text:
    """A piece of text in a message's content."""

    text: str
    type: Literal["text"] = "text"


@dataclass(frozen=True)
class Message:
    """A chat message: its speaker, with text and any images."""

    speaker: Speaker
    content: tuple[Text | Image, ...]

    @classmethod
    def of(cls, speaker: Speaker, text: str, images: Iterable[Image] = ()) -> "Message":
        """Make a message in which the images come before the text."""
        return cls(speaker, (*images, Text(text)))

    def with_text(self, text: str) -> "Message":
        """Return a message with the same speaker and images, and another text."""
        return self.of(self.speaker, text, self.images)

    @property
    def text(self) -> str:
        return "".join(part.text for part in self.content if isinstance(part, Text))

    @property
    def images(self) -> tuple[Image, ...]:
        return tuple(part for part in self.content if isinstance(part, Image))


def images_in(messages: Iterable[Message]) -> tuple[Image, ...]:
    return tuple(image for message in messages for image in message.images)


class Addendum(Message):
    """A system message in an opening that is added to the instructions. Any other replaces them."""
