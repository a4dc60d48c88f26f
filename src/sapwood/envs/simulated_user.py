from collections.abc import Sequence

from sapwood.chat.models import ChatModel, NoAnswer
from sapwood.core.digest import derive_seed
from sapwood.core.errors import RunError
from sapwood.core.message import Message


async def user_reply(model: ChatModel, role: str, said: Sequence[str], seed: int) -> str:
    """`said` is by the agent and the user in turn. To the model, it is the agent who is the user."""
    messages = [Message.of("system", role)]
    messages += [Message.of("assistant" if i % 2 else "user", text) for i, text in enumerate(said)]
    reply = await model.reply(messages, 96, 0.7, derive_seed(seed, len(said)))
    if isinstance(reply, NoAnswer):
        raise RunError(f"the simulated user said nothing: {reply.cause}", "state")
    if not reply.strip():
        raise RunError("the simulated user said nothing", "state")
    return reply.strip()
