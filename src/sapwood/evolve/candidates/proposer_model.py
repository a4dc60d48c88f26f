"""Opening and asking `evolve.model`, the language model that a proposer may use."""

import contextlib
import functools
import random
from collections.abc import Iterator, Sequence

from sapwood.chat.endpoint_errors import Filtered
from sapwood.chat.models import ChatModel
from sapwood.config.settings import Recipe
from sapwood.core.background import BackgroundLoop, gather
from sapwood.core.errors import InputError
from sapwood.core.message import Message
from sapwood.envs.options import open_model
from sapwood.evolve.candidates.proposals import AskModel
from sapwood.runtime.context import RunContext
from sapwood.runtime.models import local_helper

TEMPERATURE = 0.7


@contextlib.contextmanager
def open_proposer_model(run: RunContext) -> Iterator[ChatModel | None]:
    """Yield `evolve.model`, or None if it is not set. A local model is loaded when it is first asked."""
    settings = run.recipe.evolve.model
    if not settings:
        yield None
        return
    model = open_model("model", settings, local_helper)
    try:
        if settings.url:
            run.wait(model.prepare())
        yield model
    finally:
        run.wait(model.close())


def ask_model(
    model: ChatModel | None, run: RunContext, rng: random.Random, conversations: Sequence[Sequence[Message]]
) -> list[str]:
    """Return the model's reply to each conversation. They are sent together, with seeds from `rng`."""
    if not model:
        raise InputError("The proposer asks a language model. Set evolve.model.")
    max_tokens = run.recipe.evolve.reply_tokens
    requests = [_reply(model, messages, max_tokens, rng.getrandbits(31)) for messages in conversations]
    return run.wait(gather(requests))


@contextlib.contextmanager
def open_standalone_model(recipe: Recipe, rng: random.Random) -> Iterator[AskModel]:
    """Yield a function that asks `evolve.model`, for a caller that has no environment open."""
    run = RunContext(recipe, (), (), BackgroundLoop())
    try:
        with open_proposer_model(run) as model:
            yield functools.partial(ask_model, model, run, rng)
    finally:
        run.loop.close()


async def _reply(model: ChatModel, messages: Sequence[Message], max_tokens: int, seed: int) -> str:
    try:
        return await model.reply(messages, max_tokens, TEMPERATURE, seed)
    except Filtered:  # a content filter should cost one proposal, and not the search
        return ""
