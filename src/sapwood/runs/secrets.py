"""Secrets never reach a run folder."""

import re
from collections.abc import Mapping

from sapwood.core.errors import InputError
from sapwood.recipes.settings import EnvSettings, Recipe

HIDDEN = "<hidden>"
_SECRET = re.compile(
    r"(^|_)(api_?key|access_key|private_key|secret|secret_key|password|token|credentials?)$", re.I
)


def without_secrets(recipe: Recipe) -> Recipe:
    """The recipe as it may be stored."""
    ood = recipe.eval.ood and env_without_secrets(recipe.eval.ood)
    changes = {"env": env_without_secrets(recipe.env), "eval": recipe.eval.model_copy(update={"ood": ood})}
    return recipe.model_copy(update=changes)


def env_without_secrets(env: EnvSettings) -> EnvSettings:
    """With the options hidden that are named like secrets."""
    mix = {label: env_without_secrets(member) for label, member in env.mix.items()}
    return env.model_copy(
        update={name: _hide(name, value) for name, value in env.options.items()} | {"mix": mix}
    )


def refuse_hidden(env: EnvSettings) -> None:
    """A stored recipe can be run again, but not with the mark in place of a secret."""
    for name, value in env.options.items():
        if repr(HIDDEN) in repr(value):
            raise InputError(f"env.{name} was hidden when this recipe was stored. Pass --set env.{name}=...")


def refuse_secrets(options: Mapping[str, object]) -> None:
    """Those of a variant are stored as they are."""
    if names := [name for name, value in options.items() if _hide(name, value) != value]:
        raise InputError(f"{names[0]} looks like a secret, which a variant cannot change. Set it in [env].")


def _hide(name: str, value: object) -> object:
    if isinstance(value, dict):
        return {key: _hide(key, inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_hide(name, inner) for inner in value]
    return HIDDEN if _SECRET.search(name.replace("-", "_")) else value
