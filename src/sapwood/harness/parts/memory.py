"""`harness.memory`: reading an input that is longer than the context, to answer from what was kept."""

import re
from collections.abc import Iterator, Sequence

from sapwood.config.harness import HarnessSettings
from sapwood.core.message import Message, images_in
from sapwood.harness.client import ModelClient
from sapwood.harness.parts.auxiliary_calls import AuxiliaryCalls
from sapwood.harness.parts.bank import Bank
from sapwood.harness.trace import Trace

REWRITE = "Rewrite the memory, so that it holds all that you have read which helps to answer the question."
_SEAMS = (r"(?<=\n)", r"(?<=[.!?] )", r"(?<= )")


async def remembered(opening: Sequence[Message], asides: AuxiliaryCalls, trace: Trace) -> list[Message]:
    """The opening, with what is kept of its input in the place of that."""
    settings = asides.settings
    client = asides.client
    text, question = _input_and_question(opening)
    if settings.memory == "window":
        return in_window(opening, settings, client)
    if settings.memory == "bank":
        bank = Bank(asides, trace)
        for line in text.splitlines():
            for fact in chunks(line, settings.chunk_tokens, client):
                await bank.consider(fact)
        return _with_input(opening, "\n".join(bank.entries[at] for at in bank.nearest(question)))
    memory = ""
    for chunk in chunks(text, settings.chunk_tokens, client):  # MemAgent
        request = f"Question: {question}\nMemory: {memory or 'Nothing yet.'}\nText:\n{chunk}"
        memory = await asides.say("memory", request, trace, settings.memory_tokens, instructions=REWRITE)
    return _with_input(opening, memory)


def in_window(opening: Sequence[Message], settings: HarnessSettings, client: ModelClient) -> list[Message]:
    """With the end of its input, in the room that a chunk and a memory would take."""
    room, kept = settings.chunk_tokens + settings.memory_tokens, []
    for piece in reversed(list(_pieces(_input_and_question(opening)[0], room, client))):
        if (room := room - client.count(piece)) < 0:
            break
        kept.append(piece)
    return _with_input(opening, "".join(reversed(kept)).strip())


def chunks(text: str, limit: int, client: ModelClient) -> list[str]:
    """Of about `limit` tokens at most. They end with a line if they can, else with a sentence or a word."""
    made, room = list[str](), 0
    for piece in _pieces(text, limit, client):
        if (size := client.count(piece)) > room or not made:
            made, room = [*made, ""], limit
        made[-1], room = made[-1] + piece, room - size
    return [chunk.strip() for chunk in made if chunk.strip()]


def _pieces(text: str, limit: int, client: ModelClient, depth: int = 0) -> Iterator[str]:
    half = len(text) // 2
    for piece in re.split(_SEAMS[depth], text) if depth < len(_SEAMS) else (text[:half], text[half:]):
        if len(piece) > 1 and client.count(piece) > limit:
            yield from _pieces(piece, limit, client, depth + 1)
        elif piece:
            yield piece


def _input_and_question(opening: Sequence[Message]) -> tuple[str, str]:
    """The question is its last message, or if it has only one, the last line of that."""
    *earlier, last = [message.text for message in opening if message.speaker != "system"] or [""]
    text, _, question = ("\n".join(earlier), "", last) if earlier else last.rstrip().rpartition("\n")
    return text, question


def _with_input(opening: Sequence[Message], text: str) -> list[Message]:
    asked = Message.of(
        "user",
        "\n".join(filter(None, [text, _input_and_question(opening)[1]])),
        images_in(m for m in opening if m.speaker != "system"),
    )
    return [*(message for message in opening if message.speaker == "system"), asked]
