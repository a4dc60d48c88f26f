"""What `models.py` needs of the files that load torch."""

import contextlib
from collections.abc import Iterator

from sapwood.config.models import ModelSettings
from sapwood.model.helper import LocalHelper
from sapwood.runtime.context import RunContext
from sapwood.runtime.local_agent import LocalAgent
from sapwood.runtime.placement import load_role_policies, placed_agent
from sapwood.runtime.tiny_cache import starting_policy, tiny_model

__all__ = ["LocalHelper", "load_role_policies", "open_local_agent", "tiny_model"]


@contextlib.contextmanager
def open_local_agent(run: RunContext, model: ModelSettings) -> Iterator[LocalAgent]:
    if model is run.recipe.model:
        with placed_agent(run) as agent:
            yield agent
    else:
        # Any samplers on Ray or on servers hold the recipe's model, so another model samples here.
        policy = starting_policy(run, model)
        yield LocalAgent(run, policy, role_policies=load_role_policies(run, model, policy))
