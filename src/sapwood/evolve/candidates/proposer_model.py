"""`evolve.model`: opening it and asking it."""

import contextlib
import functools
import random
from collections.abc import Iterator, Sequence

from sapwood.chat.endpoint import Filtered
from sapwood.chat.models import ChatModel
from sapwood.config.settings import Recipe
from sapwood.core.background import BackgroundLoop, gather
from sapwood.core.errors import InputError
from sapwood.core.message import Message
from sapwood.envs.options import open_model
from sapwood.evolve.candidates.proposals import AskModel
from sapwood.runtime.context import RunContext
from sapwood.runtime.models import local_helper

TEMPERATURE = 0.7  # of `evolve.model`


def ask(
    model: ChatModel | None, run: RunContext, rng: random.Random, conversations: Sequence[Sequence[Message]]
) -> list[str]:
    if not model:
        raise InputError("The proposer asks a language model. Set evolve.model.")
    tokens = run.recipe.evolve.reply_tokens
    replies = [_reply(model, one, tokens, rng.getrandbits(31)) for one in conversations]
    return run.wait(gather(replies))


async def _reply(model: ChatModel, conversation: Sequence[Message], tokens: int, seed: int) -> str:
    try:
        return await model.reply(conversation, tokens, TEMPERATURE, seed)
    except Filtered:  # one proposal is lost, and not the search
        return ""


@contextlib.contextmanager
def open_proposer_model(run: RunContext) -> Iterator[ChatModel | None]:
    """`evolve.model`. A local one is loaded when it is first asked."""
    model = open_model("model", named, local_helper) if (named := run.recipe.evolve.model) else None
    try:
        if model and named and named.url:
            run.wait(model.prepare())
        yield model
    finally:
        if model:
            run.wait(model.close())


@contextlib.contextmanager
def asking(recipe: Recipe, rng: random.Random) -> Iterator[AskModel]:
    """For where no environment is open."""
    run = RunContext(recipe, (), (), BackgroundLoop())
    try:
        with open_proposer_model(run) as model:
            yield functools.partial(ask, model, run, rng)
    finally:
        run.loop.close()
