"""Checks the keys of `[env]` against the annotations of the environment's constructor."""

import inspect
from collections.abc import Callable, Mapping
from types import GenericAlias
from typing import Any, get_args, get_type_hints

from pydantic import ConfigDict, TypeAdapter, ValidationError

from sapwood.chat.endpoint import Endpoint
from sapwood.chat.models import ChatModel
from sapwood.config.models import ModelSettings
from sapwood.config.settings import EnvSettings
from sapwood.core.errors import InputError, suggest
from sapwood.core.user_code import named_parameters, takes_any_keyword

LoadLocal = Callable[[ModelSettings], ChatModel]


def checked_options(
    env_class: type, options: Mapping[str, Any], load_local: LoadLocal | None
) -> dict[str, Any]:
    """The constructor's arguments: each option converted to its type, and each model opened."""
    parameters = named_parameters(env_class)
    try:
        hints = get_type_hints(inspect.getattr_static(env_class, "__init__"), include_extras=True)
    except NameError:  # annotations that exist only for a type checker
        hints = {}
    checked = {}
    for name, value in options.items():
        if name not in parameters and not takes_any_keyword(env_class):
            known = (f"env.{key}" for key in [*EnvSettings.model_fields, *parameters])
            raise InputError(f"Unknown key env.{name}. {suggest(f'env.{name}', known)}")
        hint = hints.get(name, Any)
        if value is not None and ChatModel in (hint, *get_args(hint)):
            checked[name] = open_model(name, _validated(name, ModelSettings, value), load_local)
        else:
            checked[name] = _validated(name, hint, value)
    for name, parameter in parameters.items():
        if name not in options and parameter.default is parameter.empty:
            raise InputError(f"env.{name} is missing. Add it to the recipe, or pass --set env.{name}=...")
    return checked


def open_endpoint(model: ModelSettings) -> Endpoint:
    """The client of a model that has a URL."""
    assert model.url
    keys = {"key_env", "concurrency", "timeout", "retries", "prices"}
    keys |= {"rate_limit_wait", "reasoning_tokens", "extra_body"}
    return Endpoint(model.name, model.url, **model.model_dump(include=keys))


def open_model(name: str, model: ModelSettings, load_local: LoadLocal | None) -> ChatModel:
    """Open the model of the option `name`, at its endpoint or else on this machine."""
    if model.url:
        return open_endpoint(model)
    if load_local is None:
        raise InputError(f"env.{name} is a local model. Give it a url, or leave out cluster.env_workers.")
    return load_local(model)


def _validated(name: str, hint: Any, value: Any) -> Any:
    # In a tuple, as pydantic takes no config beside a bare dataclass or model.
    wrapped: Any = GenericAlias(tuple, hint)
    adapter = TypeAdapter(wrapped, config=ConfigDict(arbitrary_types_allowed=True))
    try:
        return adapter.validate_python([value])[0]
    except ValidationError as error:
        problem = error.errors()[0]
    # The location starts with the place in our tuple. A key of the user's table may follow.
    inner = [str(part) for part in problem["loc"][1:2]] if isinstance(value, dict) else []
    key = ".".join(["env", name, *inner])
    if problem["type"] == "extra_forbidden":
        fields = [field for cls in (hint, *get_args(hint)) for field in getattr(cls, "model_fields", ())]
        raise InputError(f"Unknown key {key}. {suggest(inner[0], fields)}")
    if problem["type"] == "value_error":  # without the value, which may be a key put in the wrong place
        raise InputError(f"{key}: {problem['ctx']['error']}.")
    if problem["type"] == "sequence_str":
        raise InputError(f'{key} is a list. Write it as in ["first", "second"].')
    if problem["type"] == "missing":
        raise InputError(f"{key} is missing. Add it to the recipe, or pass --set {key}=...")
    raise InputError(f"{key} cannot be {problem['input']!r:.80}. {problem['msg']}.")
