"""A model that plays the user in a conversation with the agent."""

from collections.abc import Sequence

from sapwood.chat.models import ChatModel, NoAnswer
from sapwood.core.digest import derive_seed
from sapwood.core.errors import RunError
from sapwood.core.message import Message

MAX_TOKENS = 96
TEMPERATURE = 0.7


async def user_reply(model: ChatModel, role: str, turns: Sequence[str], seed: int) -> str:
    """The user's next message. `turns` are by the agent and the user in turn, and `role` is the prompt."""
    messages = [Message.of("system", role)]
    # To this model the speakers are reversed: it is the agent who is the user.
    messages += [Message.of("assistant" if index % 2 else "user", text) for index, text in enumerate(turns)]
    reply = await model.reply(messages, MAX_TOKENS, TEMPERATURE, derive_seed(seed, len(turns)))
    if isinstance(reply, NoAnswer):
        raise RunError(f"the simulated user said nothing: {reply.cause}", "state")
    if not reply.strip():
        raise RunError("the simulated user said nothing", "state")
    return reply.strip()
