"""Builds the prompt and the harness in which a model plays an environment."""

from collections.abc import Iterable
from typing import Any

from sapwood.chat.endpoint import Endpoint
from sapwood.chat.images import tokenizer_of
from sapwood.chat.native import native_format
from sapwood.config.base import replace_keys
from sapwood.config.harness import HarnessSettings
from sapwood.core.errors import InputError
from sapwood.core.sampling import Sampler
from sapwood.envs.scripted import ScriptedEpisode
from sapwood.harness.endpoint_client import EndpointClient
from sapwood.harness.harness import Harness
from sapwood.harness.prompt import Prompt, build_prompt
from sapwood.harness.token_client import TokenClient
from sapwood.proxy.harness import FunctionHarness
from sapwood.rollout.loaded_env import LoadedEnv


def prompt_for(env: LoadedEnv, settings: HarnessSettings, native: str) -> Prompt:
    """Build the environment's prompt. `native` is the tool format that the model was trained on."""
    if env.team and env.role:
        return build_prompt(env.team.as_role(env.role), _examples_of_role(env), settings, native)
    return build_prompt(env.tasks.env, env.examples, settings, native)


def local_harness(
    env: LoadedEnv,
    settings: HarnessSettings,
    processor: Any,
    sampler: Sampler,
    context_limit: int,
    stop_ids: Iterable[int] = (),
) -> Harness:
    """Build the harness of a model that is called with token ids."""
    prompt = prompt_for(env, settings, "hermes")
    if prompt.schemas and settings.tool_format == "auto":  # only then is an unknown format worth a warning
        prompt = prompt_for(env, settings, native_format(tokenizer_of(processor)))
    client = TokenClient.of(settings, processor, sampler, context_limit, stop_ids, prompt.schemas)
    own = client.template.conventions
    if prompt.schemas and not own.shows_tools and prompt.tool_format != own.tool_format:
        raise InputError(
            f"The model's chat template does not show tools. Set harness.tool_format={own.tool_format}.",
            "harness",
        )
    if env.function and settings.function:
        return FunctionHarness(settings, prompt, client, env.function)
    return Harness(settings, prompt, client)


async def endpoint_harness(env: LoadedEnv, settings: HarnessSettings, endpoint: Endpoint) -> Harness:
    """Build the harness of a model that is called over HTTP."""
    # A server formats tool calls itself, so to us all formats but `line` are the same.
    prompt = prompt_for(env, replace_keys(settings, {"tool_format": "hermes"}), "hermes")
    if not prompt_for(env, settings, "hermes").schemas:
        prompt = prompt_for(env, settings, "line")
    else:
        cause = await endpoint.why_no_tools(prompt.schemas)
        if cause and settings.tool_format != "auto":
            raise InputError(
                f"The server does not show tools to its model: {cause}. Set harness.tool_format=line."
            )
        if cause:
            endpoint.announce_line_format(cause)
            prompt = prompt_for(env, settings, "line")
    return Harness(settings, prompt, EndpointClient(settings, endpoint, prompt.call_format))


def _examples_of_role(env: LoadedEnv) -> list[ScriptedEpisode]:
    """Return each few-shot example as the role's first player saw it."""
    examples = []
    for example in env.examples:
        asks = [exchange.ask for exchange in example.exchanges if exchange.ask]
        players = [ask.player for ask in asks if ask.role == env.role]
        if players:
            examples.append(example.of_player(players[0]))
    return examples
