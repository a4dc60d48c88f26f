from dataclasses import dataclass
from typing import Literal

Speaker = Literal["system", "user", "assistant", "tool"]


@dataclass(frozen=True)
class Text:
    text: str
    type: Literal["text"] = "text"


@dataclass(frozen=True)
class Message:
    speaker: Speaker
    content: tuple[Text, ...]

    @classmethod
    def of(cls, speaker: Speaker, text: str) -> "Message":
        return cls(speaker, (Text(text),))

    @property
    def text(self) -> str:
        return "".join(part.text for part in self.content)


class Addendum(Message):
    """A system message in an opening that is added to the instructions. Any other replaces them."""
