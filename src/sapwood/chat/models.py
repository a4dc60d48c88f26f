"""A model that is consulted and not trained, such as a judge or a simulated user."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from sapwood.chat.reasoning import without_reasoning
from sapwood.core.message import Message

CHARACTERS_PER_TOKEN = 4  # an estimate, for a model whose tokenizer is not known


class NoAnswer(str):
    """A reply that is empty or a refusal, for a known `cause`. Other callers take it for plain text."""

    cause = ""

    @classmethod
    def because(cls, cause: str, text: str = "") -> "NoAnswer":
        reply = cls(text)
        reply.cause = cause
        return reply


def extract_answer(reply: str, cut_at: int | None, prefill: str = "") -> str:
    """The reply without its reasoning. `cut_at` is the cap in tokens, if the reply ran into it."""
    answer = without_reasoning(reply, prefill)
    if cut_at is not None and not answer.strip():
        return NoAnswer.because(f"it spent all its {cut_at} tokens on reasoning, before any answer")
    return answer


def describe_bad_reply(reply: str) -> str:
    """What an error should say about a reply that was of no use."""
    return reply.cause if isinstance(reply, NoAnswer) else f"{reply!r:.200}"


class ChatModel(ABC):
    """A model that answers messages with text.

    Annotate an environment's option with this class, and a recipe can fill it with any model.
    """

    async def ask(self, prompt: str, *, max_tokens: int = 256, temperature: float = 0, seed: int = 0) -> str:
        """The reply to one message from the user."""
        return await self.reply([Message.of("user", prompt)], max_tokens, temperature, seed)

    @abstractmethod
    async def reply(self, messages: Sequence[Message], max_tokens: int, temperature: float, seed: int) -> str:
        """The next message, without reasoning. Raises `RunError` if the model cannot be reached."""

    @abstractmethod
    async def prepare(self) -> None:
        """Load or reach the model, so that a fault shows before any long work."""

    @abstractmethod
    async def close(self) -> None:
        """Release the model's connections or memory."""
