"""Moves the text of system messages that a chat template would drop or refuse."""

from collections.abc import Sequence

from sapwood.core.message import Message, images_in


def with_one_system_message(messages: Sequence[Message]) -> list[Message]:
    """Join the system messages at the start, and give any later one to the user."""
    moved: list[Message] = []
    follows_system = False
    for message in messages:
        is_system = message.speaker == "system"
        if is_system and moved and moved[-1].speaker != "system":
            message = Message("user", message.content)
        # Some templates refuse two messages of the user in a row.
        if moved and moved[-1].speaker == message.speaker and (is_system or follows_system):
            message = _joined(moved.pop(), message)
        moved.append(message)
        follows_system = is_system
    return moved


def without_system_message(messages: Sequence[Message]) -> list[Message]:
    """Put the system message at the start into the message after it."""
    system, first, *rest = messages
    return [_joined(system, first), *rest]


def _joined(first: Message, second: Message) -> Message:
    return Message.of(second.speaker, f"{first.text}\n\n{second.text}", images_in([first, second]))
