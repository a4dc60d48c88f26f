"""`harness.memory`: reading an input that is longer than the context, to answer from what was kept."""

import re
from collections.abc import Iterator, Sequence

from sapwood.config.harness import HarnessSettings
from sapwood.core.message import Message, images_in
from sapwood.harness.client import ModelClient
from sapwood.harness.parts.auxiliary_calls import AuxiliaryCalls
from sapwood.harness.parts.bank import MemoryBank
from sapwood.harness.trace import Trace

REWRITE_INSTRUCTIONS = (
    "Rewrite the memory, so that it holds all that you have read which helps to answer the question."
)
_BOUNDARIES = (r"(?<=\n)", r"(?<=[.!?] )", r"(?<= )")  # after a line, a sentence and a word


async def compress_input(opening: Sequence[Message], calls: AuxiliaryCalls, trace: Trace) -> list[Message]:
    """The opening, with its long input replaced by what the memory keeps of it."""
    if calls.settings.memory == "window":
        return keep_window(opening, calls.settings, calls.client)
    text, question = _input_and_question(opening)
    if calls.settings.memory == "bank":
        kept = await _read_into_bank(text, question, calls, trace)
    else:
        kept = await _read_and_rewrite(text, question, calls, trace)
    return _with_input(opening, kept)


def keep_window(opening: Sequence[Message], settings: HarnessSettings, client: ModelClient) -> list[Message]:
    """The opening with only the end of its input, in the room that a chunk and a memory would take."""
    text, _ = _input_and_question(opening)
    room = settings.chunk_tokens + settings.memory_tokens
    pieces = list(_split(text, room, client))
    kept = []
    for piece in reversed(pieces):
        room -= client.count(piece)
        if room < 0:
            break
        kept.append(piece)
    return _with_input(opening, "".join(reversed(kept)).strip())


def split_into_chunks(text: str, max_tokens: int, client: ModelClient) -> list[str]:
    """Chunks of up to about `max_tokens`. They end with a line if they can, else a sentence or a word."""
    chunks: list[str] = []
    room = 0
    for piece in _split(text, max_tokens, client):
        size = client.count(piece)
        if size > room or not chunks:
            chunks.append("")
            room = max_tokens
        chunks[-1] += piece
        room -= size
    return [chunk.strip() for chunk in chunks if chunk.strip()]


async def _read_and_rewrite(text: str, question: str, calls: AuxiliaryCalls, trace: Trace) -> str:
    """MemAgent: after each chunk, the model writes its memory anew."""
    settings = calls.settings
    memory = ""
    for chunk in split_into_chunks(text, settings.chunk_tokens, calls.client):
        request = f"Question: {question}\nMemory: {memory or 'Nothing yet.'}\nText:\n{chunk}"
        memory = await calls.ask(
            "memory", request, trace, settings.memory_tokens, instructions=REWRITE_INSTRUCTIONS
        )
    return memory


async def _read_into_bank(text: str, question: str, calls: AuxiliaryCalls, trace: Trace) -> str:
    """Memory-R1: each line is a fact for the bank, and the question retrieves from it only at the end."""
    bank = MemoryBank(calls, trace)
    for line in text.splitlines():
        for fact in split_into_chunks(line, calls.settings.chunk_tokens, calls.client):
            await bank.consider(fact)
    return "\n".join(bank.retrieve(question))


def _split(text: str, max_tokens: int, client: ModelClient, depth: int = 0) -> Iterator[str]:
    """Pieces that add up to the text. One that is too long is split at ever finer boundaries, or halved."""
    if depth < len(_BOUNDARIES):
        pieces = re.split(_BOUNDARIES[depth], text)
    else:
        half = len(text) // 2
        pieces = [text[:half], text[half:]]
    for piece in pieces:
        if len(piece) > 1 and client.count(piece) > max_tokens:
            yield from _split(piece, max_tokens, client, depth + 1)
        elif piece:
            yield piece


def _input_and_question(opening: Sequence[Message]) -> tuple[str, str]:
    """The question is the opening's last message or, if it has only one, the last line of that."""
    texts = [message.text for message in opening if message.speaker != "system"]
    if len(texts) > 1:
        return "\n".join(texts[:-1]), texts[-1]
    text, _, question = "".join(texts).rstrip().rpartition("\n")
    return text, question


def _with_input(opening: Sequence[Message], text: str) -> list[Message]:
    """The opening with `text` for its input. Its system messages, question and images stay."""
    _, question = _input_and_question(opening)
    system_messages = [message for message in opening if message.speaker == "system"]
    images = images_in(message for message in opening if message.speaker != "system")
    return [*system_messages, Message.of("user", "\n".join(filter(None, [text, question])), images)]
