"""What a model is told about an environment, in the tool format that suits the two."""

import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from sapwood.chat.calls import FORMATS, CallFormat, HermesFormat, LineFormat, usage
from sapwood.config.harness import HarnessSettings
from sapwood.core.env import Env, Move, Tool
from sapwood.core.message import Addendum, Message
from sapwood.envs.scripted import Exchange, ScriptedEpisode


@dataclass(frozen=True)
class Prompt:
    env: Env
    instructions: str | None  # the recipe's, in place of the environment's
    examples: Sequence[ScriptedEpisode]
    call_format: CallFormat | None  # None if the environment takes plain text
    tools: Sequence[Tool]  # as the recipe describes them

    @functools.cached_property
    def schemas(self) -> list[dict[str, Any]]:
        """Empty if the tools are explained in the system text instead."""
        return self.call_format.schemas() if self.call_format else []

    @property
    def tool_format(self) -> str | None:
        """The name of the format in use, with `auto` resolved. None if there are no tools."""
        return next((name for name, kind in FORMATS.items() if type(self.call_format) is kind), None)

    def showing(self, names: Collection[str]) -> "Prompt":
        shown, hidden = (
            [tool for tool in self.tools if (tool.name in names) == side] for side in (True, False)
        )
        calls = self.call_format and type(self.call_format)(
            shown, accepts_text=self.env.accepts_text, hidden=hidden
        )
        return replace(self, call_format=calls, tools=shown)

    def system_text(self, opening: Sequence[Message] = ()) -> str:
        """A task's own system message replaces the environment's instructions, and follows the recipe's."""
        own = [m.text for m in opening if m.speaker == "system" and not isinstance(m, Addendum)]
        parts = (own or [self.env.instructions]) if self.instructions is None else [self.instructions, *own]
        text = "\n\n".join(filter(None, parts))
        if not self.schemas:
            is_reworded = list(self.tools) != list(self.env.tools)
            text = (_with_tools_listed if is_reworded else with_tools_explained)(
                text, self.tools, self.env.accepts_text
            )
        return "\n\n".join(filter(None, [text, *(m.text for m in opening if isinstance(m, Addendum))]))


def build_prompt(
    env: Env, examples: Sequence[ScriptedEpisode], settings: HarnessSettings, native: str
) -> Prompt:
    """`native` is the format that the model was trained on."""
    name: str = settings.tool_format
    if name == "auto":
        instructions = env.instructions if settings.instructions is None else settings.instructions
        name = "line" if spells_out_tools(instructions, env.tools) else native
    tools = [_described(tool, settings.tools) for tool in env.tools]
    calls = FORMATS[name](tools, accepts_text=env.accepts_text) if tools else None
    shown = [*(examples if settings.examples else ()), *(_as_played(one, env) for one in settings.worked)]
    return Prompt(env, settings.instructions, shown, calls, tools)


def with_tools_explained(text: str, tools: Sequence[Tool], accepts_text: bool) -> str:
    """In the line format."""
    return text if spells_out_tools(text, tools) else _with_tools_listed(text, tools, accepts_text)


def spells_out_tools(text: str, tools: Sequence[Tool]) -> bool:
    """Whether it shows each tool as the line format has it, such as `search NAME`."""
    return all(usage(tool) in text for tool in tools)


def _with_tools_listed(text: str, tools: Sequence[Tool], accepts_text: bool) -> str:
    lead = "To use a tool, reply with" if accepts_text else "Reply with"
    lines = [f"{usage(tool)}: {tool.description}".removesuffix(": ") for tool in tools]
    return "\n".join([text, f"{lead} one of these:", *lines]).lstrip()


def _described(tool: Tool, descriptions: Mapping[str, str]) -> Tool:
    """`descriptions` are by `tool`, or by `tool.parameter`."""
    reworded = {
        name: tool.schema_of(name) | {"description": descriptions[key]}
        for name in tool.parameters
        if (key := f"{tool.name}.{name}") in descriptions
    }
    description = descriptions.get(tool.name, tool.description)
    return replace(tool, description=description, parameters={**tool.parameters, **reworded})


def _as_played(texts: Sequence[str], env: Env) -> ScriptedEpisode:
    """One of `harness.worked`. A call in the line format or Hermes's is shown in the model's own."""

    def move(reply: str) -> Move:
        if env.tools:
            for kind in (HermesFormat, LineFormat):
                if isinstance(calls := kind(env.tools).parse(reply), tuple) and len(calls) == 1:
                    return calls[0]
        return reply

    pairs = zip(texts[1::2], [*texts[2::2], ""], strict=True)
    exchanges = [Exchange(move(reply), (result,), "ok") for reply, result in pairs]
    return ScriptedEpisode([Message.of("user", texts[0])], exchanges, done=True)
