"""What a model is told about an environment, in the tool format that suits the two."""

import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from sapwood.chat.calls import FORMATS, CallFormat, HermesFormat, LineFormat, as_reply, usage
from sapwood.config.harness import HarnessSettings
from sapwood.core.env import Env, Move, Tool
from sapwood.core.message import Addendum, Message
from sapwood.envs.scripted import Exchange, ScriptedEpisode


@dataclass(frozen=True)
class Prompt:
    """The instructions, the few-shot examples and the tools of an environment, with the format of calls."""

    env: Env
    instructions: str | None  # the recipe's, in place of the environment's
    examples: Sequence[ScriptedEpisode]
    call_format: CallFormat | None  # None if the environment takes plain text
    tools: Sequence[Tool]  # as the recipe describes them

    @functools.cached_property
    def schemas(self) -> list[dict[str, Any]]:
        """The tools for the chat template. There are none if the system text explains the tools instead."""
        return self.call_format.schemas() if self.call_format else []

    @property
    def tool_format(self) -> str | None:
        """The name of the format in use, with `auto` resolved. It is None if there are no tools."""
        for name, format_class in FORMATS.items():
            if type(self.call_format) is format_class:
                return name
        return None

    def showing(self, names: Collection[str]) -> "Prompt":
        """The prompt with only these tools shown. Calls of the others are still read."""
        shown = [tool for tool in self.tools if tool.name in names]
        if self.call_format is None:
            return replace(self, tools=shown)
        hidden = [tool for tool in self.tools if tool.name not in names]
        call_format = type(self.call_format)(shown, accepts_text=self.env.accepts_text, hidden=hidden)
        return replace(self, call_format=call_format, tools=shown)

    def system_text(self, opening: Sequence[Message] = ()) -> str:
        """The system message of an episode.

        A task's own system message replaces the environment's instructions, and follows the recipe's.
        """
        system_messages = [message for message in opening if message.speaker == "system"]
        of_task = [message.text for message in system_messages if not isinstance(message, Addendum)]
        if self.instructions is None:
            text = _paragraphs(of_task or [self.env.instructions])
        else:
            text = _paragraphs([self.instructions, *of_task])
        if not self.schemas:
            if list(self.tools) == list(self.env.tools):
                text = with_tools_explained(text, self.tools, self.env.accepts_text)
            else:  # the instructions cannot know of tools that were described anew or hidden
                text = _with_tools_listed(text, self.tools, self.env.accepts_text)
        addenda = [message.text for message in opening if isinstance(message, Addendum)]
        return _paragraphs([text, *addenda])

    def as_line(self, move: Move) -> str:
        """A move in the line format, whatever format the model uses."""
        return as_reply(move, self._line_format)

    @functools.cached_property
    def _line_format(self) -> LineFormat:
        return LineFormat(self.tools)


def build_prompt(
    env: Env, examples: Sequence[ScriptedEpisode], settings: HarnessSettings, native: str
) -> Prompt:
    """The prompt for a model that was trained on the tool format `native`."""
    format_name: str = settings.tool_format
    if format_name == "auto":
        format_name = "line" if prompt_spells_out_tools(env, settings) else native
    tools = [_with_descriptions(tool, settings.tools) for tool in env.tools]
    call_format = FORMATS[format_name](tools, accepts_text=env.accepts_text) if tools else None
    shown_examples = list(examples) if settings.examples else []
    shown_examples += [_example_from_texts(texts, env) for texts in settings.worked]
    return Prompt(env, settings.instructions, shown_examples, call_format, tools)


def prompt_spells_out_tools(env: Env, settings: HarnessSettings) -> bool:
    """Whether the instructions in force ask for the line format."""
    instructions = env.instructions if settings.instructions is None else settings.instructions
    return spells_out_tools(instructions, env.tools)


def with_tools_explained(text: str, tools: Sequence[Tool], accepts_text: bool) -> str:
    """The instructions with a list of the tools in the line format, unless they show each already."""
    return text if spells_out_tools(text, tools) else _with_tools_listed(text, tools, accepts_text)


def spells_out_tools(text: str, tools: Sequence[Tool]) -> bool:
    """Whether the text shows each tool as the line format has it, such as `search NAME`."""
    return all(usage(tool) in text for tool in tools)


def _with_tools_listed(text: str, tools: Sequence[Tool], accepts_text: bool) -> str:
    lead = "To use a tool, reply with" if accepts_text else "Reply with"
    lines = [f"{usage(tool)}: {tool.description}".removesuffix(": ") for tool in tools]
    return "\n".join([text, f"{lead} one of these:", *lines]).lstrip()


def _paragraphs(texts: Sequence[str]) -> str:
    return "\n\n".join(filter(None, texts))


def _with_descriptions(tool: Tool, descriptions: Mapping[str, str]) -> Tool:
    """The tool as `harness.tools` describes it, whose keys are `tool` and `tool.parameter`."""
    parameters = dict(tool.parameters)
    for name in tool.parameters:
        key = f"{tool.name}.{name}"
        if key in descriptions:
            parameters[name] = tool.schema_of(name) | {"description": descriptions[key]}
    description = descriptions.get(tool.name, tool.description)
    return replace(tool, description=description, parameters=parameters)


def _example_from_texts(texts: Sequence[str], env: Env) -> ScriptedEpisode:
    """An entry of `harness.worked`, in which observations and replies take turns."""
    opening = Message.of("user", texts[0])
    replies = texts[1::2]
    results = [*texts[2::2], ""]
    exchanges = [
        Exchange(_parse_move(reply, env.tools), (result,), "ok")
        for reply, result in zip(replies, results, strict=True)
    ]
    return ScriptedEpisode([opening], exchanges, done=True)


def _parse_move(reply: str, tools: Sequence[Tool]) -> Move:
    """Read a call in the Hermes or the line format, so that it can be shown in the model's own."""
    if tools:
        for format_class in (HermesFormat, LineFormat):
            calls = format_class(tools).parse(reply)
            if isinstance(calls, tuple) and len(calls) == 1:
                return calls[0]
    return reply
