"""A model as a helper: a judge, or a simulated user."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from sapwood.core.message import Message


class ChatModel(ABC):
    """Annotate an environment's option with this class, and a recipe can fill it with any model."""

    async def ask(self, prompt: str, *, max_tokens: int = 256, temperature: float = 0, seed: int = 0) -> str:
        return await self.reply([Message.of("user", prompt)], max_tokens, temperature, seed)

    @abstractmethod
    async def reply(self, messages: Sequence[Message], max_tokens: int, temperature: float, seed: int) -> str:
        """The next message, without reasoning. Raises `RunError` if the model cannot be reached."""

    @abstractmethod
    async def prepare(self) -> None:
        """Load or reach the model, so that a fault shows before any long work."""

    @abstractmethod
    async def close(self) -> None: ...
