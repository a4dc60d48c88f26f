"""Files of OpenAI's messages or ShareGPT's: conversations to imitate, or pairs of which one is preferred."""

import itertools
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from sapwood.chat.calls import as_value
from sapwood.chat.openai_message import ChatMessage, ChatToolCall, FunctionCall
from sapwood.core.digest import digest
from sapwood.core.env import Tool
from sapwood.core.message import Speaker
from sapwood.core.versioned import refuse_later_format
from sapwood.envs.files.documents import read_json
from sapwood.envs.files.rows import Record, bad_file, plain_name
from sapwood.envs.layouts.chats import as_message

FORMAT = 1  # of the lines that `sapwood eval` saves
_SPEAKERS: Mapping[str, Speaker] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
}
# What comes first, then the better and the worse continuation: as TRL names them, and as OpenAI does.
_PAIRS = (("prompt", "chosen", "rejected"), ("input", "preferred_output", "non_preferred_output"))


class ExampleMessage(ChatMessage):
    """A message of a demonstration, which is `trained` if the model should learn to write it."""

    trained: bool = False

    def as_context(self) -> "ExampleMessage":
        """The same message, for the model only to read."""
        return self.model_copy(update={"trained": False})


@dataclass(frozen=True)
class ConversationExample:
    place: str
    chosen: tuple[ExampleMessage, ...]
    rejected: tuple[ExampleMessage, ...] = ()
    tools: tuple[Tool, ...] = ()
    env: str = ""  # these two, if it is an episode that `sapwood eval` saved
    held_out: bool = False


class _Unreadable(Exception):
    """Its message follows the place in the file."""


def read_examples(source: str, version: int = 2) -> list[ConversationExample]:
    """`version` is the recipe's `tasks_version`."""
    if not (path := Path(source).expanduser()).is_file():
        raise bad_file(source, "there is no such file. Check algorithm.demonstrations.")
    examples = []
    for record in read_json(path):
        try:
            examples.append(_example(source, record, version))
        except _Unreadable as problem:
            raise bad_file(source, f"{record.place} {problem}") from None
    if not examples:
        raise bad_file(source, 'it holds no conversations. Write a line for each, as {"messages": [...]}.')
    return examples


def examples_digest(examples: Sequence[ConversationExample]) -> str:
    """A hash of the demonstrations. A run stores it, and refuses to resume if it differs."""

    def hashed_text(message: ExampleMessage) -> str:
        # Any change to this text would keep stored runs from resuming.
        return (
            f"Said(speaker={message.speaker!r}, text={message.content!r}, "
            f"calls={message.calls!r}, taught={message.trained!r})"
        )

    rows = []
    for example in examples:
        chosen = [hashed_text(message) for message in example.chosen]
        rejected = [hashed_text(message) for message in example.rejected]
        rows.append((chosen, rejected, example.tools))
    return digest(rows)


def _example(source: str, record: Record, tasks_version: int) -> ConversationExample:
    values = {plain_name(key): value for key, value in record.values.items() if value is not None}
    if isinstance(values.get("format"), int):
        refuse_later_format(f"{source}: {record.place}", values["format"], FORMAT, "tasks")
    if tasks_version > 1:
        values = _in_openais_layout(values)
    keys = next((keys for keys in _PAIRS if values.keys() >= set(keys[1:])), None)
    if keys is None and "messages" not in values:
        if not values.keys() >= {"prompt", "completion"}:
            raise _Unreadable(
                "has no messages. Give `messages`, `conversations`, or `prompt` with `chosen` and `rejected`."
            )
        keys = ("prompt", "completion", "")
    start = values.get(keys[0], values.get("messages", [])) if keys else []
    if isinstance(start, dict) and "messages" in start:
        values, start = {**start, **values}, start["messages"]
    context = [message.as_context() for message in _messages(start, "user")]
    versions = [_whole(context, values[key]) for key in (keys[1:] if keys else ["messages"]) if key]
    if tasks_version > 1 and isinstance(system := values.get("system", values.get("system_prompt")), str):
        versions = [_with_system(said, system) for said in versions]
    return ConversationExample(
        record.place,
        versions[0],
        versions[1] if versions[1:] else (),
        _tools(values.get("tools", [])),
        str(values.get("env", "")),
        "format" in values and values.get("split", "train") != "train",
    )


def _in_openais_layout(values: dict[str, Any]) -> dict[str, Any]:
    """From ShareGPT's, Alpaca's, or the transcripts of Anthropic's preference data."""
    values = dict(values)
    for name in ("chosen", "rejected"):
        if isinstance(text := values.get(name), str) and text.lstrip().startswith("Human:"):
            values[name] = _from_transcript(text, is_whole="prompt" not in values)
    if values.keys() & {"messages", "prompt", "preferred_output"}:
        return values
    is_pair = values.keys() >= {"chosen", "rejected"}
    if chat := next((values[name] for name in ("conversations", "conversation") if name in values), None):
        return values | {"messages": _from_sharegpt(chat)}
    asked = [values[name] for name in ("instruction", "question", "query", "input") if values.get(name)]
    if not asked or not all(isinstance(text, str) for text in asked):
        return values
    reply = next(
        (values[name] for name in ("output", "response", "answer", "completion") if name in values), None
    )
    if reply is None and not is_pair:
        return values
    earlier = values["history"] if isinstance(values.get("history"), list) else []
    history = [pair for pair in earlier if isinstance(pair, list) and len(pair) == 2]
    turns = [*itertools.chain(*history), "\n\n".join(asked)]
    prompt = [
        {"role": role, "content": text} for role, text in zip(itertools.cycle(["user", "assistant"]), turns)
    ]
    return values | {"prompt": prompt, "completion": reply}


def _from_sharegpt(chat: Any) -> Any:
    if not (isinstance(chat, list) and all(isinstance(entry, dict) for entry in chat)):
        return chat
    messages: list[dict[str, Any]] = []
    for entry in chat:
        message = as_message(entry)
        if entry.get("from", entry.get("role")) == "function_call":
            message |= {"content": "", "tool_calls": _decoded(message.get("content"))}
        # ShareGPT cut long conversations anywhere, and a reply to nothing teaches nothing.
        if message["role"] != "assistant" or any(earlier["role"] == "user" for earlier in messages):
            messages.append(message)
    return messages


def _from_transcript(text: str, *, is_whole: bool) -> Any:
    """Only its last reply was judged."""
    _, *parts = re.split(r"(?:^|\n\n)(Human|Assistant): ?", text.strip())
    if not is_whole or parts[-2:-1] != ["Assistant"]:
        return text
    turns = zip(parts[::2], parts[1::2], strict=True)
    *earlier, last = [{"role": speaker, "content": said.strip(), "weight": 0} for speaker, said in turns]
    return [*earlier, last | {"weight": 1}]


def _with_system(said: tuple[ExampleMessage, ...], system: str) -> tuple[ExampleMessage, ...]:
    return (
        said
        if said[0].speaker == "system" or not system.strip()
        else (ExampleMessage(role="system", content=system), *said)
    )


def _whole(context: Sequence[ExampleMessage], rest: Any) -> tuple[ExampleMessage, ...]:
    messages = _messages(rest, "assistant")
    if [message.as_context() for message in messages[: len(context)]] == context:
        messages = messages[len(context) :]  # some data sets repeat the prompt
    whole = (*context, *messages)
    if not any(message.trained for message in whole):
        raise _Unreadable("has no assistant message to learn from. Add one, or remove that line.")
    if next(said.speaker for said in whole if said.speaker != "system") != "user":
        raise _Unreadable("does not begin with a user message. Add one.")
    return whole


def _messages(given: Any, speaker: Speaker) -> list[ExampleMessage]:
    listed = [{"role": speaker, "content": given}] if isinstance(given, str) else given
    listed = [listed] if isinstance(listed, dict) else listed
    if not isinstance(listed, list) or not all(isinstance(message, dict) for message in listed):
        raise _Unreadable(
            f"has {given!r:.60} for messages. Give a list of objects with a role and a content."
        )
    return [_message(as_message(message)) for message in listed]


def _message(message: Mapping[str, Any]) -> ExampleMessage:
    if (speaker := _SPEAKERS.get(str(message.get("role")).strip().lower())) is None:
        raise _Unreadable(f"has the role {message.get('role')!r:.40}. Use system, user, assistant or tool.")
    if (weight := message.get("weight")) not in (None, 0, 1, "0", "1"):
        raise _Unreadable(f"has the weight {weight!r:.40}. Give 1 to learn from a message, or else 0.")
    made = message.get("tool_calls") or [call for call in [message.get("function_call")] if call]
    calls = tuple(map(_call, made if isinstance(made, list) else [made]))
    if message.get("content") is None and not calls:
        raise _Unreadable("has a message with no content. Give it one, or remove it.")
    content = message.get("content") or ""
    trained = speaker == "assistant" and weight not in (0, "0")
    fields = {"role": speaker, "content": _parts(content), "tool_calls": calls, "trained": trained}
    try:
        return ExampleMessage.model_validate(fields)
    except ValidationError:  # the other fields have been checked
        raise _Unreadable(f"has the content {content!r:.60}. Give text only.") from None


def _parts(content: Any) -> list[Any]:
    """The content as OpenAI's list of parts. Files also give a lone part, and bare text as a part."""
    parts = content if isinstance(content, list) else [content]
    return [{"text": part} if isinstance(part, str) else part for part in parts]


def _call(given: Any) -> ChatToolCall:
    function = _function(given)
    arguments = _decoded(function.get("arguments") or {})
    if not isinstance(arguments, dict):
        raise _Unreadable(f"calls {function['name']} with {arguments!r:.60}. Give a JSON object.")
    return ChatToolCall(function=FunctionCall(name=function["name"], arguments=json.dumps(arguments)))


def _tools(given: Any) -> tuple[Tool, ...]:
    tools = []
    for function in map(_function, listed if isinstance(listed := _decoded(given), list) else [listed]):
        schema = function.get("parameters") or {}
        properties = schema.get("properties") or {} if isinstance(schema, dict) else None
        if not isinstance(properties, dict) or not isinstance(required := schema.get("required") or [], list):
            raise _Unreadable(f"has a tool {function['name']} whose parameters are no JSON schema. Mend it.")
        optional = [name for name in properties if name not in required]
        tools.append(Tool(function["name"], str(function.get("description") or ""), properties, optional))
    return tuple(tools)


def _function(given: Any) -> Mapping[str, Any]:
    function = given.get("function", given) if isinstance(given, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise _Unreadable(f"has a tool or a call without a name: {given!r:.60}. Give it one.")
    return function


def _decoded(value: Any) -> Any:
    return as_value(value) if isinstance(value, str) else value
