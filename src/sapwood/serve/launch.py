"""The entry to `sapwood serve`: it checks the recipe, binds the port and starts training."""

import os
import socket
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from sapwood.algorithms.method import methods_of
from sapwood.chat.endpoint import read_api_key
from sapwood.config.loader import RecipeSource, load_recipe, recipe_name
from sapwood.config.placement import ServeSettings
from sapwood.config.settings import Recipe
from sapwood.core.addresses import is_loopback, listening_socket
from sapwood.core.errors import InputError
from sapwood.proxy import require_server
from sapwood.runs.records import Summary
from sapwood.runtime.checks import refuse_teams
from sapwood.train.launch import train_loaded
from sapwood.train.progress import OnStep

# An outside agent does not wait for updates, and was written with no limit of turns in mind.
DEFAULTS = {
    "env.name": "none",
    "algorithm.staleness": 4,
    "harness.max_turns": 64,
    "harness.max_turn_tokens": 1024,
}


def serve(
    recipe: RecipeSource,
    *,
    overrides: Mapping[str, Any] | None = None,
    out: str | Path | None = None,
    resume: bool = False,
    on_step: OnStep | None = None,
    on_ready: Callable[[str], None] | None = None,
) -> Summary:
    """Train an outside agent through OpenAI's or Anthropic's API, until the recipe's steps are done.

    It answers chat requests, and trains on the episodes that get a reward. `on_ready` gets the server's URL,
    and must not block. It raises as `sapwood.train.train` does.
    """
    settings = load_recipe(recipe, overrides, defaults=DEFAULTS)
    require_server()
    _check_recipe(settings)
    key = _server_key(settings.serve)

    from sapwood.serve.rollouts import ServedRollouts  # needs the extra

    with _bind(settings.serve) as bound:
        rollouts = ServedRollouts(bound, key, on_ready)
        return train_loaded(settings, recipe_name(recipe), out, resume, on_step, rollouts)


def _check_recipe(recipe: Recipe) -> None:
    """Refuse whatever needs Sapwood, and not the agent, to play the episodes."""
    for method in methods_of(recipe):
        if method.settings.auxiliary:
            raise InputError(
                f"{method.label}'s auxiliary objective needs an environment, and here the agent plays. "
                "Set algorithm.auxiliary=null.",
                "algorithm",
            )
        if not method.pieces["plan"].needs.servable:
            raise InputError(
                f"{method.label}'s plan chooses what is played, and here the agent plays. "
                "Set algorithm.plan=groups.",
                "algorithm",
            )
    refuse_teams(recipe.env, "`sapwood serve`")
    if recipe.layers:
        raise InputError(
            "Layers wrap the recipe's environment, and here the agent has its own. Leave them out."
        )
    key = recipe.harness.built_in_only
    if key:
        raise InputError(
            f"harness.{key} is for the built-in harness, and not an outside agent. Leave it out."
        )


def _server_key(settings: ServeSettings) -> str | None:
    if settings.key_env is None and not is_loopback(settings.host):
        raise InputError(
            f"Others could reach serve.host={settings.host}, and train the model. "
            "Put a key in an environment variable, and name that in serve.key_env."
        )
    return read_api_key(settings.key_env, "this server")


def _bind(settings: ServeSettings) -> socket.socket:
    try:
        return listening_socket(settings.host, settings.port)
    except (OSError, TypeError, ValueError) as error:
        number = getattr(error, "errno", None) or 0
        cause = os.strerror(number) if number > 0 else error  # an error of name resolution has a negative one
        raise InputError(
            f"Cannot listen on {settings.host}, port {settings.port}: {cause}. Set serve.host or serve.port."
        ) from None
