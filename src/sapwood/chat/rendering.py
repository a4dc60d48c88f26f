"""Renders a long conversation turn by turn, at a cost that does not grow with its length.

A template may rewrite earlier turns, as Qwen3's does by dropping their reasoning, so new messages cannot be
rendered alone. Instead the template gets the opening, one stand-in exchange and the last few real ones,
both without and with the new messages. If the text up to the stand-in's end stays the same, so do the turns
that it stands for.
"""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass

from sapwood.chat.template import ChatTemplate
from sapwood.core.env import ToolCall
from sapwood.core.errors import InputError
from sapwood.core.message import Message, Speaker

SHORT = 16  # messages after the opening, up to which a conversation is rendered whole
_FIRST_WINDOW = 4  # messages
_TRIAL_EXCHANGES = 64

_MARK = "\ufdd1earlier\ufdd1"

_passed_trial: weakref.WeakKeyDictionary[ChatTemplate, bool] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Rendering:
    """The text of a conversation that only grows. It is immutable, so forks can share it."""

    template: ChatTemplate
    text: str = ""
    length: int = 0  # in messages
    checked_length: int = 0  # when it was last rendered whole
    can_shorten: bool = True

    def of(self, messages: Sequence[Message]) -> "Rendering":
        """Return the rendering of `messages`, which begin with those of this one."""
        quick = None
        if self.can_shorten and _is_long(self.template, messages[: self.length]):
            quick = _extended(self.template, self.text, messages, self.length)
        if quick is not None and len(messages) < 2 * self.checked_length:
            return Rendering(self.template, quick, len(messages), self.checked_length)
        # Whenever its length has doubled, the short way is checked against the whole.
        whole = self.template.render(messages)
        can_shorten = self.can_shorten and quick in (None, whole)
        return Rendering(self.template, whole, len(messages), len(messages), can_shorten)


def shortened(template: ChatTemplate, messages: Sequence[Message]) -> Sequence[Message]:
    """Return as few messages as make the template write the same after them."""
    window = (
        _window(template, messages, len(messages) - _FIRST_WINDOW) if _is_long(template, messages) else None
    )
    return window or messages


def _is_long(template: ChatTemplate, messages: Sequence[Message]) -> bool:
    """Say whether there is enough to leave out, with a template that allows it."""
    if len(messages) - _opening_length(messages) <= SHORT:
        return False
    if template not in _passed_trial:
        _passed_trial[template] = all(_passes_trial(template, speaker) for speaker in ("user", "tool"))
    return _passed_trial[template]


def _extended(template: ChatTemplate, text: str, messages: Sequence[Message], known: int) -> str | None:
    """Return the text of all messages, given that of the `known` first, or None if it takes them all."""
    size = _FIRST_WINDOW
    new_count = len(messages) - known
    while True:
        window = _window(template, messages, known - size)
        if window is None:
            return None
        try:
            head, found, tail = template.render(window[: len(window) - new_count]).partition(_MARK)
            new_head, still_found, new_tail = template.render(window).partition(_MARK)
        except InputError:  # if it refuses the real conversation too, rendering that will say so
            return None
        if found and still_found and head == new_head and text.endswith(tail):
            return text.removesuffix(tail) + new_tail
        size *= 2  # the rewriting reaches further back


def _window(template: ChatTemplate, messages: Sequence[Message], start: int) -> list[Message] | None:
    """Put a stand-in for the last exchange that ends before `start`, and for all since the opening."""
    opening = _opening_length(messages)
    replies = (index for index in range(start, opening, -1) if messages[index].speaker == "assistant")
    following = next(replies, None)
    replaced = next(replies, None)
    if following is None or replaced is None or following == replaced + 1:
        return None
    *observed, last = messages[replaced + 1 : following]
    stand_in = _made_up_reply(template, "earlier", messages[replaced + 1].speaker)
    return [*messages[:opening], stand_in, *observed, last.with_text(_MARK), *messages[following:]]


def _made_up_reply(template: ChatTemplate, text: str, next_speaker: Speaker) -> Message:
    """It has reasoning, so that it shows when the template drops that of earlier replies."""
    conventions = template.conventions
    has_call = next_speaker == "tool" and conventions.needs_fields
    answer = conventions.calls.write(ToolCall("say", {"text": text})) if has_call else text
    return Message.of("assistant", conventions.reasoning.write(text, answer))


def _opening_length(messages: Sequence[Message]) -> int:
    replies = (index for index, message in enumerate(messages) if message.speaker == "assistant")
    return next(replies, len(messages))


def _passes_trial(template: ChatTemplate, speaker: Speaker) -> bool:
    """Try the short way on a made-up conversation, which shows up a template that counts turns."""
    messages = [Message.of("user", "Hello")]
    for turn in range(_TRIAL_EXCHANGES):
        messages.append(_made_up_reply(template, f"reply {turn}", speaker))
        messages.append(Message.of(speaker, f"result {turn}"))
    known = len(messages) - 2
    try:
        text = template.render(messages[:known])
        whole = template.render(messages)
        return _extended(template, text, messages, known) == whole
    except InputError:  # it has no such role, so no conversation will
        return speaker == "tool"
