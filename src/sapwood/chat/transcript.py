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
class _EncodedText:
    """A sampled reply, or what the template wrote between two replies."""

    text: str
    ids: tuple[int, ...]
    sampled: bool = False


class Transcript:
    """The tokens of a conversation. Call `observe` and `reply` in turn."""

    def __init__(
        self,
        template: ChatTemplate,
        earlier_reasoning: EarlierReasoning = "template",
        past: Sequence[Message] = (),
    ) -> None:
        self._template = template
        self._earlier_reasoning = earlier_reasoning
        self._messages = list(past)
        self._pieces: list[_EncodedText] = []
        self._stop_text = ""  # of the token that ended the last reply
        self.ids: tuple[int, ...] = ()

    @property
    def images(self) -> tuple[Image, ...]:
        return images_in(self._messages)

    @property
    def prefill(self) -> str:
        """The last line of the context, where a template may have opened the reasoning."""
        return self._pieces[-1].text.rstrip().rpartition("\n")[2]

    def observe(self, messages: Sequence[Message]) -> int:
        """Add messages and open the next reply. Returns how many of the earlier `ids` are unchanged."""
        if self._earlier_reasoning == "keep" and self._pieces:
            # The template might drop the reasoning, so it writes only what follows the last reply.
            after_reply = self._template.text_after_reply(self._messages[:-1], messages)
            # The template writes the end of the turn, which the model has sampled already.
            new_text = after_reply.removeprefix(self._stop_text)
        else:
            # The whole conversation is rendered anew, as a template may rewrite earlier turns.
            rendered = self._template.render([*self._messages, *messages])
            new_text = self._keep_matching_pieces(rendered)
        self._messages += messages
        self._pieces.append(_EncodedText(new_text, tuple(self._template.encode(new_text))))
        earlier_ids = self.ids
        self.ids = tuple(token for piece in self._pieces for token in piece.ids)
        return shared_length(earlier_ids, self.ids)

    def reply(self, ids: Sequence[int], *, stopped: bool) -> str:
        """Add the model's reply, and return its text without the stop token."""
        decoded = self._template.decode(ids[:-1] if stopped else ids)
        text = decoded.removeprefix(self._template.reply_prefix)
        remembered = without_reasoning(text, self.prefill) if self._earlier_reasoning == "drop" else text
        self._stop_text = self._template.decode(ids[-1:]) if stopped else ""
        # The piece's text includes the stop token, so that it matches what the template will render.
        self._pieces.append(_EncodedText(decoded + self._stop_text, tuple(ids), sampled=True))
        self.ids += tuple(ids)
        self._messages.append(Message.of("assistant", remembered))
        return text

    def copy(self) -> "Transcript":
        """A transcript that goes on from here without changing this one."""
        duplicate = copy.copy(self)
        duplicate._messages = list(self._messages)
        duplicate._pieces = list(self._pieces)
        return duplicate

    def branch(self, template: ChatTemplate) -> "Transcript":
        """A transcript with no messages yet, which reuses these tokens as far as its text is the same."""
        branch = Transcript(template)
        branch._pieces = list(self._pieces)
        return branch

    def _keep_matching_pieces(self, rendered: str) -> str:
        """Drop the pieces that `rendered` no longer starts with, and return its text after the rest."""
        count = 0
        offset = 0
        for piece in self._pieces:
            if not rendered.startswith(piece.text, offset):
                # The text before a rewritten reply may merge with what now follows it: encode it again.
                if piece.sampled:
                    count -= 1
                    offset -= len(self._pieces[count].text)
                break
            count += 1
            offset += len(piece.text)
        del self._pieces[count:]
        return rendered[offset:]
