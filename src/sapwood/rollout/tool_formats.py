"""Tells the user in which format a model calls tools."""

import logging
from collections.abc import Mapping

from sapwood.chat.native import native_format
from sapwood.harness.endpoint_client import EndpointClient
from sapwood.harness.harness import Harness
from sapwood.harness.prompt import prompt_spells_out_tools
from sapwood.harness.team import TeamHarness
from sapwood.harness.token_client import TokenClient

log = logging.getLogger(__name__)


def log_tool_formats(harnesses: Mapping[str, Harness]) -> None:
    """Say in which format the model calls the tools of each environment that has any."""
    formats = {}
    for label, harness in harnesses.items():
        roles = harness.roles if isinstance(harness, TeamHarness) else {"": harness}
        for role, own in roles.items():
            if own.prompt.tool_format:
                formats[" ".join(filter(None, [label, role]))] = _describe_format(own)
    different = set(formats.values())
    if len(different) == 1:
        log.info("Tool format: %s.", *different)
    elif different:
        log.info("Tool formats: %s.", "; ".join(f"{text} ({name})" for name, text in formats.items()))


def log_served_tool_format(client: TokenClient) -> None:
    """Say in which format the model calls the tools that an outside agent brings."""
    name: str = client.settings.tool_format
    log.info("Tool format: %s.", native_format(client.template.tokenizer) if name == "auto" else name)


def _describe_format(harness: Harness) -> str:
    prompt = harness.prompt
    if prompt.schemas:
        return "the server's own" if isinstance(harness.client, EndpointClient) else str(prompt.tool_format)
    if harness.settings.tool_format != "auto":
        return "line"
    if prompt_spells_out_tools(prompt.env, harness.settings):
        return "line, as the instructions spell out the tools"
    return "line, as the model has no other that Sapwood knows"
