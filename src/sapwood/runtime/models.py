"""Opens a model, local or behind a URL.

Importing torch takes seconds, and a model behind a URL needs none of it. So this file imports the files that
load torch only when a local model is asked for.
"""

import contextlib
from collections.abc import Iterator

from sapwood.chat.models import ChatModel
from sapwood.config.base import replace_keys
from sapwood.config.models import ModelSettings
from sapwood.config.settings import TINY, Recipe
from sapwood.envs.options import open_endpoint
from sapwood.runtime.agent import Agent, EndpointAgent
from sapwood.runtime.commits import Commits, at_its_commit
from sapwood.runtime.context import RunContext
from sapwood.runtime.roles import local_role_models


def open_agent(run: RunContext, model: ModelSettings) -> contextlib.AbstractContextManager[Agent]:
    """Open a model that plays the run's environments, and does not train."""
    if model.url:
        return _open_endpoint_agent(run, model)
    from sapwood.runtime.placement import open_local_agent

    return open_local_agent(run, model)


def local_helper(settings: ModelSettings, commits: Commits | None = None) -> ChatModel:
    """Make a frozen local model that an environment or a method consults. It loads on first use."""
    from sapwood.model.helper import LocalHelper

    return LocalHelper(settings if commits is None else at_its_commit(settings, commits))


def with_tiny_of(run: RunContext, recipe: Recipe) -> Recipe:
    """If `recipe` names `tiny`, give it the `tiny` of `run`.

    Otherwise each environment and each prompt would get a warm start of its own, and a comparison of
    two recipes would be one of two models.
    """
    if recipe.model.name != TINY or recipe.model.url:
        return recipe
    from sapwood.runtime.tiny_cache import tiny_model

    return replace_keys(recipe, {"model.name": str(tiny_model(run))})


@contextlib.contextmanager
def _open_endpoint_agent(run: RunContext, model: ModelSettings) -> Iterator[Agent]:
    endpoint = open_endpoint(model)
    try:
        run.wait(endpoint.prepare())
        role_policies = None
        if local_role_models(run.roles, model, run.recipe.model):
            from sapwood.runtime.placement import load_role_policies

            role_policies = load_role_policies(run, model)
        yield EndpointAgent(run, endpoint, role_policies)
    finally:
        run.wait(endpoint.close())
