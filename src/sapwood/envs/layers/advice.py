"""Layers that only tell the model something: a few-shot example, a note, or hints about the tools."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from sapwood.chat.calls import BadCall, as_text
from sapwood.config.layers import HintsLayer
from sapwood.core.env import Action, Step, Tool
from sapwood.core.episode import Malformation
from sapwood.core.message import Addendum, Message
from sapwood.envs.layers.base import EnvWrapper

REPAIRS: Mapping[Malformation | str, str] = {
    "no_call": "Write the call itself, and no text about it.",
    "bad_json": "Close every quote and bracket.",
    "missing_name": "Name the tool.",
    "non_object_arguments": "Give each argument under its name.",
    "unknown_tool": "Begin with the exact name of a tool.",
    "bad_arguments": "Give every required argument, and no other.",
    "invalid": "Take each argument from the task or from an earlier result.",
    "tool_error": "Check the arguments, or try again.",
}


@dataclass
class ExampleWrapper(EnvWrapper):
    """Shows a solved episode before the task."""

    example: Sequence[Message]

    async def reset(self, seed: int) -> tuple[Message, ...]:
        return (*self.example, *await self.inner.reset(seed))


@dataclass
class NoteWrapper(EnvWrapper):
    """Puts a note before the task."""

    text: str

    async def reset(self, seed: int) -> tuple[Message, ...]:
        return with_note(await self.inner.reset(seed), self.text)


@dataclass
class InstructionWrapper(EnvWrapper):
    """Adds a text to the system message."""

    text: str

    async def reset(self, seed: int) -> tuple[Message, ...]:
        return _with_addendum(await self.inner.reset(seed), self.text)


@dataclass
class HintsWrapper(EnvWrapper):
    """Says what each tool requires, and after a bad call, how to repair it."""

    settings: HintsLayer
    tools: Sequence[Tool]

    async def reset(self, seed: int) -> tuple[Message, ...]:
        hints = []
        if self.settings.parameters:
            hints = [hint for tool in self.tools for hint in _parameter_hints(tool)]
        return _with_addendum(await self.inner.reset(seed), " ".join(hints))

    async def step(self, action: Action) -> Step:
        step = await self.inner.step(action)
        *others, last = step.observation
        return replace(step, observation=(*others, self._with_repair(last, step.status)))

    def refuse(self, call: BadCall) -> str:
        return self._with_repair(self.inner.refuse(call), call.kind)

    def _with_repair(self, text: str, error: str) -> str:
        return f"{text} {REPAIRS[error]}" if self.settings.repairs and error in REPAIRS else text


def with_note(opening: Sequence[Message], note: str) -> tuple[Message, ...]:
    """Put a note before the task. It is not in the system text, so the tokens up to there stay shared."""
    messages = list(opening)
    for index, message in enumerate(messages):
        if note and message.speaker == "user":
            messages[index] = message.with_text(f"{note}\n\n{message.text}")
            break
    return tuple(messages)


def _with_addendum(opening: Sequence[Message], text: str) -> tuple[Message, ...]:
    if not text:
        return tuple(opening)
    return (*opening, Addendum.of("system", text))


def _parameter_hints(tool: Tool) -> Iterator[str]:
    required = [name for name in tool.parameters if name not in tool.optional]
    if required:
        yield f"{tool.name} requires {' and '.join(required)}."
    for name in tool.parameters:
        schema = tool.schema_of(name)
        values = [value for option in schema.get("anyOf", [schema]) for value in option.get("enum", ())]
        if values:
            yield f"The {name} of {tool.name} is one of {', '.join(map(as_text, values))}."
