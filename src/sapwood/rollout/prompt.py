"""What a model is told about an environment, in the tool format that suits the two."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sapwood.chat.calls import FORMATS, CallFormat, usage
from sapwood.core.env import Env, Tool
from sapwood.core.message import Addendum, Message
from sapwood.envs.scripted import Playthrough
from sapwood.recipes.settings import HarnessSettings


@dataclass(frozen=True)
class Prompt:
    env: Env
    instructions: str | None  # the recipe's, in place of the environment's
    examples: Sequence[Playthrough]
    calls: CallFormat | None  # None if the environment takes plain text

    @functools.cached_property
    def schemas(self) -> list[dict[str, Any]]:
        """Empty if the tools are explained in the system text instead."""
        return self.calls.schemas() if self.calls else []

    def system_text(self, opening: Sequence[Message] = ()) -> str:
        """A task's own system message replaces the environment's instructions, and follows the recipe's."""
        own = [m.text for m in opening if m.speaker == "system" and not isinstance(m, Addendum)]
        parts = (own or [self.env.instructions]) if self.instructions is None else [self.instructions, *own]
        text = "\n\n".join(filter(None, parts))
        text = text if self.schemas else with_tools_explained(text, self.env.tools, self.env.accepts_text)
        return "\n\n".join(filter(None, [text, *(m.text for m in opening if isinstance(m, Addendum))]))


def write_prompt(env: Env, examples: Sequence[Playthrough], settings: HarnessSettings, native: str) -> Prompt:
    """`native` is the format that the model was trained on."""
    name: str = settings.tool_format
    if name == "auto":
        instructions = env.instructions if settings.instructions is None else settings.instructions
        name = "line" if spells_out_tools(instructions, env.tools) else native
    calls = FORMATS[name](env.tools, accepts_text=env.accepts_text) if env.tools else None
    return Prompt(env, settings.instructions, examples, calls)


def with_tools_explained(text: str, tools: Sequence[Tool], accepts_text: bool) -> str:
    """In the line format."""
    if spells_out_tools(text, tools):
        return text
    lead = "To use a tool, reply with" if accepts_text else "Reply with"
    lines = [f"{usage(tool)}: {tool.description}".removesuffix(": ") for tool in tools]
    return "\n".join([text, f"{lead} one of these:", *lines]).lstrip()


def spells_out_tools(text: str, tools: Sequence[Tool]) -> bool:
    """Whether it shows each tool as the line format has it, such as `search NAME`."""
    return all(usage(tool) in text for tool in tools)
