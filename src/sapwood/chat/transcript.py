"""A conversation as the exact tokens that the model sees.

Sampled ids are never encoded again while the template leaves their text alone. When it rewrites the
history, the transcript keeps what still matches and encodes the rest, which starts a branch of the tree.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from sapwood.chat.reasoning import without_reasoning
from sapwood.chat.template import ChatTemplate
from sapwood.core.image import Image
from sapwood.core.message import Message, images_in
from sapwood.core.tree import shared_length

EarlierReasoning = Literal["template", "keep", "drop"]


@dataclass(frozen=True)
class _Piece:
    text: str
    ids: tuple[int, ...]
    sampled: bool = False


class Transcript:
    def __init__(
        self,
        template: ChatTemplate,
        earlier_reasoning: EarlierReasoning = "template",
        past: Sequence[Message] = (),
    ) -> None:
        self._template = template
        self._earlier_reasoning = earlier_reasoning
        self._messages = list(past)
        self._pieces: list[_Piece] = []
        self._stop_text = ""
        self.ids: tuple[int, ...] = ()

    def observe(self, messages: Sequence[Message]) -> int:
        """Add messages and open the next reply. Returns how many of the earlier `ids` still stand."""
        if self._earlier_reasoning == "keep" and self._pieces:
            bridge = self._template.text_after_reply(self._messages[:-1], messages)
            new_text = bridge.removeprefix(self._stop_text)
        else:
            new_text = self._keep_matching_pieces(self._template.render([*self._messages, *messages]))
        self._messages += messages
        self._pieces.append(_Piece(new_text, tuple(self._template.encode(new_text))))
        before, self.ids = self.ids, tuple(token for piece in self._pieces for token in piece.ids)
        return shared_length(before, self.ids)

    def copy(self) -> "Transcript":
        twin = copy.copy(self)
        twin._messages, twin._pieces = list(self._messages), list(self._pieces)
        return twin

    def branch(self, template: ChatTemplate) -> "Transcript":
        """One to tell a whole history anew. It has these very tokens, as far as that reads the same."""
        twin = Transcript(template)
        twin._pieces = list(self._pieces)
        return twin

    @property
    def images(self) -> tuple[Image, ...]:
        return images_in(self._messages)

    @property
    def prefill(self) -> str:
        """The last line of the context, where a template may have opened the reasoning."""
        return self._pieces[-1].text.rstrip().rpartition("\n")[2]

    def reply(self, ids: Sequence[int], *, stopped: bool) -> str:
        """Add the model's reply, and return its text without the stop token."""
        written = self._template.decode(ids[:-1] if stopped else ids)
        text = written.removeprefix(self._template.reply_lead)
        self._stop_text = self._template.decode(ids[-1:]) if stopped else ""
        remembered = without_reasoning(text, self.prefill) if self._earlier_reasoning == "drop" else text
        self._pieces.append(_Piece(written + self._stop_text, tuple(ids), sampled=True))
        self.ids += tuple(ids)
        self._messages.append(Message.of("assistant", remembered))
        return text

    def _keep_matching_pieces(self, rendered: str) -> str:
        """Drop the pieces that `rendered` no longer starts with, and return its text after the rest."""
        count = offset = 0
        for piece in self._pieces:
            if not rendered.startswith(piece.text, offset):
                # The text before a rewritten reply may merge with what now follows it: encode it again.
                if piece.sampled:
                    count, offset = count - 1, offset - len(self._pieces[count - 1].text)
                break
            count, offset = count + 1, offset + len(piece.text)
        del self._pieces[count:]
        return rendered[offset:]
