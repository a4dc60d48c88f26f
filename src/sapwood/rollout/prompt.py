"""What a model is told about an environment, in the tool format that suits the two."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sapwood.chat.calls import FORMATS, CallFormat, usage
from sapwood.core.env import Env
from sapwood.core.message import Message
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
        own = [message.text for message in opening if message.speaker == "system"]
        parts = (own or [self.env.instructions]) if self.instructions is None else [self.instructions, *own]
        text = "\n\n".join(filter(None, parts))
        if self.schemas or spells_out_tools(text, self.env):
            return text
        lead = "To use a tool, reply with" if self.env.accepts_text else "Reply with"
        lines = [f"{usage(tool)}: {tool.description}".removesuffix(": ") for tool in self.env.tools]
        return "\n".join([text, f"{lead} one of these:", *lines]).lstrip()


def write_prompt(env: Env, examples: Sequence[Playthrough], settings: HarnessSettings, native: str) -> Prompt:
    """`native` is the format that the model was trained on."""
    name: str = settings.tool_format
    if name == "auto":
        instructions = env.instructions if settings.instructions is None else settings.instructions
        name = "line" if spells_out_tools(instructions, env) else native
    calls = FORMATS[name](env.tools, accepts_text=env.accepts_text) if env.tools else None
    return Prompt(env, settings.instructions, examples, calls)


def spells_out_tools(text: str, env: Env) -> bool:
    """Whether it shows each tool as the line format has it, such as `search NAME`."""
    return all(usage(tool) in text for tool in env.tools)
