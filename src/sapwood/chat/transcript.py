"""A conversation as the exact tokens that the model sees.

Sampled ids are never encoded again while the template leaves their text alone. When it rewrites the
history, the transcript keeps what still matches and encodes the rest, which starts a branch of the tree.
"""

import bisect
import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from sapwood.chat.reasoning import without_reasoning
from sapwood.chat.rendering import Rendering, shortened
from sapwood.chat.template import ChatTemplate
from sapwood.core.image import Image
from sapwood.core.message import Message, images_in
from sapwood.core.sampling import TokenIds, token_ids
from sapwood.core.tree import shared_length

EarlierReasoning = Literal["template", "keep", "drop"]


@dataclass(frozen=True)
class _Piece:
    """A sampled reply, or what the template wrote between two replies, by where it ends in the transcript."""

    text_end: int
    ids_end: int
    sampled: bool = False


_START = _Piece(0, 0)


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
        self._rendering = Rendering(template)
        self._pieces = [_START]
        self._text = ""
        self._stop_text = ""  # of the token that ended the last reply
        self.ids: TokenIds = token_ids()  # replaced at each change, so that others may keep it
        self.images: tuple[Image, ...] = images_in(past)
        self.prefill = ""  # the end of the context, where a template may have opened the reasoning

    def observe(self, messages: Sequence[Message]) -> int:
        """Add messages and open the next reply. Returns how many of the earlier `ids` are unchanged."""
        earlier_ids = self.ids
        if self._earlier_reasoning == "keep" and self._text:
            # The template might drop the reasoning, so it writes only what follows the last reply.
            before_reply = shortened(self._template, self._messages[:-1])
            reply = self._messages[-1].text
            new_text = self._template.text_after_reply(before_reply, messages, reply, self._stop_text)
        else:
            self._rendering = self._rendering.of([*self._messages, *messages])
            self._keep_what_matches(self._rendering.text)
            new_text = self._rendering.text[len(self._text) :]
        self._messages += messages
        self.images += images_in(messages)
        self.prefill = self._template.prefill_of(new_text)
        self._append(new_text, self._template.encode(new_text))
        return shared_length(earlier_ids, self.ids)

    def reply(self, ids: Sequence[int], *, stopped: bool) -> str:
        """Add the model's reply, and return its text without the stop token."""
        decoded = self._template.decode(ids[:-1] if stopped else ids)
        text = decoded.removeprefix(self._template.reply_prefix)
        remembered = without_reasoning(text, self.prefill) if self._earlier_reasoning == "drop" else text
        self._stop_text = self._template.decode(ids[-1:]) if stopped else ""
        # The piece's text includes the stop token, so that it matches what the template will render.
        self._append(decoded + self._stop_text, ids, sampled=True)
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
        branch._text = self._text
        branch.ids = self.ids
        return branch

    def _append(self, text: str, ids: Sequence[int], *, sampled: bool = False) -> None:
        self._text += text
        self.ids = self.ids + token_ids(ids)
        self._pieces.append(_Piece(len(self._text), len(self.ids), sampled))

    def _keep_what_matches(self, rendered: str) -> None:
        """Drop the pieces that `rendered` no longer starts with."""
        matching = shared_length(self._text, rendered)
        count = bisect.bisect_right(self._pieces, matching, key=lambda piece: piece.text_end)
        if count == len(self._pieces):
            return
        # The text before a rewritten reply may merge with what now follows it, so it is encoded again.
        if self._pieces[count].sampled:
            count -= 1
        # But only from its last special token on, or a template that rewrites every reply would have the
        # whole conversation encoded again at every turn.
        head = self._up_to_last_special(self._pieces[count - 1], self._pieces[count])
        del self._pieces[count:]
        if head and head.text_end < matching:
            self._pieces.append(head)
        self._text = self._text[: self._pieces[-1].text_end]
        self.ids = self.ids[: self._pieces[-1].ids_end]

    def _up_to_last_special(self, before: _Piece, piece: _Piece) -> _Piece | None:
        """Return the part of a piece that lies before its last special token, if the rest encodes alone."""
        for ids_end in range(piece.ids_end - 1, before.ids_end, -1):
            if self.ids[ids_end] in self._template.special_ids:
                rest_ids = self.ids[ids_end : piece.ids_end].tolist()
                if min(rest_ids) < 0:  # an image's, which have no text
                    break
                rest = self._template.decode(rest_ids)
                ends_so = self._text.endswith(rest, before.text_end, piece.text_end)
                if ends_so and self._template.encode(rest) == rest_ids:
                    return _Piece(piece.text_end - len(rest), ids_end)
                break
        return None
