"""Layers that only tell the model something: a worked example, a note, or hints about the tools."""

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
class Shown(EnvWrapper):
    example: Sequence[Message]

    async def reset(self, seed: int) -> tuple[Message, ...]:
        return (*self.example, *await self.inner.reset(seed))


@dataclass
class Noted(EnvWrapper):
    text: str

    async def reset(self, seed: int) -> tuple[Message, ...]:
        return with_note(await self.inner.reset(seed), self.text)


@dataclass
class InstructionWrapper(EnvWrapper):
    text: str

    async def reset(self, seed: int) -> tuple[Message, ...]:
        return _with_addendum(await self.inner.reset(seed), self.text)


@dataclass
class Hinting(EnvWrapper):
    settings: HintsLayer
    tools: Sequence[Tool]

    async def reset(self, seed: int) -> tuple[Message, ...]:
        hints = [hint for tool in self.tools for hint in _about_parameters(tool) if self.settings.parameters]
        return _with_addendum(await self.inner.reset(seed), " ".join(hints))

    async def step(self, action: Action) -> Step:
        *others, last = (step := await self.inner.step(action)).observation
        return replace(step, observation=(*others, self._repaired(last, step.status)))

    def refuse(self, call: BadCall) -> str:
        return self._repaired(self.inner.refuse(call), call.kind)

    def _repaired(self, text: str, error: str) -> str:
        return f"{text} {REPAIRS[error]}" if self.settings.repairs and error in REPAIRS else text


def with_note(opening: Sequence[Message], note: str) -> tuple[Message, ...]:
    """Before the task, and not in the system text, so that the tokens up to there stay shared."""
    at = next((at for at, message in enumerate(opening) if message.speaker == "user"), None)
    if at is None or not note:
        return tuple(opening)
    return (*opening[:at], opening[at].with_text(f"{note}\n\n{opening[at].text}"), *opening[at + 1 :])


def _with_addendum(opening: Sequence[Message], text: str) -> tuple[Message, ...]:
    return (*opening, *[Addendum.of("system", text)] * bool(text))


def _about_parameters(tool: Tool) -> Iterator[str]:
    if required := [name for name in tool.parameters if name not in tool.optional]:
        yield f"{tool.name} requires {' and '.join(required)}."
    for name in tool.parameters:
        schema = tool.schema_of(name)
        if values := [value for option in schema.get("anyOf", [schema]) for value in option.get("enum", ())]:
            yield f"The {name} of {tool.name} is one of {', '.join(map(as_text, values))}."
