"""A conversation from a file, tokenized as the turns that the model would have taken."""

import functools
import itertools
import json
import logging
from collections.abc import Sequence
from dataclasses import replace

from sapwood.chat.calls import FORMATS, BadCall, CallFormat, HermesFormat, LineFormat
from sapwood.chat.native import Conventions, native_format
from sapwood.chat.reasoning import CLOSE, THINK
from sapwood.core.env import Tool
from sapwood.core.episode import Turn
from sapwood.core.message import Message
from sapwood.envs.files.conversations import ConversationExample, ExampleMessage
from sapwood.harness.harness import Harness

log = logging.getLogger(__name__)


def as_turns(
    conversation: Sequence[ExampleMessage],
    tools: Sequence[Tool],
    harness: Harness,
    opening: Sequence[Message] = (),
) -> tuple[Turn, ...]:
    """Tokenize it in the harness's own prompt and call format, unless it is about other tools.

    With the `opening` of the task that a teacher played, nothing is kept of the teacher's own prompt.
    """
    client = harness.token_client
    call_format = harness.prompt.call_format
    messages: list[Message] = []
    start = _first_after(opening, conversation)
    if start and not _has_other_tools(tools, harness.prompt.env.tools):
        messages += harness.first_messages(opening)
        conversation = conversation[start:] if tools else _with_calls_read(conversation[start:], harness)
    elif _has_other_tools(tools, harness.prompt.env.tools):
        call_format = FORMATS[native_format(client.template.tokenizer)](tools)
        client = replace(client, template=client.template.with_tools(call_format.schemas()))
    elif conversation[0].speaker != "system":
        messages += harness.first_messages(())

    if call_format and not call_format.is_parallel:
        conversation = _one_call_at_a_time(conversation)
    trained = set()
    for entry in conversation:
        message = _as_message(entry, call_format, client.template.conventions)
        # In the line format, the harness gives the results of parallel calls in one message.
        if entry.speaker == "tool" and message.speaker == messages[-1].speaker == "user":
            previous = messages.pop()
            message = Message.of("user", f"{previous.text}\n{message.text}")
        if entry.trained:
            trained.add(len(messages))
        messages.append(message)
    return client.tokenize_demonstration(messages, trained)


def _first_after(opening: Sequence[Message], conversation: Sequence[ExampleMessage]) -> int | None:
    """Return the index of the message that follows the opening, which any few-shot examples precede."""
    if not opening:
        return None
    context = itertools.takewhile(lambda entry: not entry.trained, conversation)
    matches = [
        index
        for index, entry in enumerate(context)
        if entry.speaker == opening[-1].speaker and opening[-1].text in entry.content
    ]
    if not matches:
        _warn_of_another_opening()
    return matches[-1] + 1 if matches else None


@functools.cache
def _warn_of_another_opening() -> None:
    log.warning("A demonstration does not open as its task does, so it keeps the teacher's own prompt.")


def _with_calls_read(conversation: Sequence[ExampleMessage], harness: Harness) -> list[ExampleMessage]:
    """A teacher in the line format wrote its calls as text, and got their results from the user."""
    line_format = LineFormat(harness.prompt.env.tools)
    entries: list[ExampleMessage] = []
    for entry in conversation:
        calls = (
            line_format.parse(entry.content)
            if entry.speaker == "assistant" and harness.prompt.schemas
            else ()
        )
        if calls and not isinstance(calls, BadCall):
            tool_calls = [
                {"function": {"name": call.name, "arguments": json.dumps(dict(call.arguments))}}
                for call in calls
            ]
            entry = ExampleMessage.model_validate(
                {"role": "assistant", "tool_calls": tool_calls, "trained": entry.trained}
            )
        elif entries and entries[-1].tool_calls:
            entry = entry.model_copy(update={"role": "tool"})
        entries.append(entry)
    return entries


def first_bad_call(example: ConversationExample, env_tools: Sequence[Tool]) -> BadCall | None:
    """Return the first call to imitate that the harness would refuse if the model made it."""
    tools = example.tools if _has_other_tools(example.tools, env_tools) else env_tools
    call_format = HermesFormat(tools)
    calls = [call for message in example.chosen if message.trained for call in message.calls]
    for call in calls:
        parsed = call_format.parse(call_format.write(call))
        if isinstance(parsed, BadCall):
            return parsed
    return None


def _has_other_tools(tools: Sequence[Tool], env_tools: Sequence[Tool]) -> bool:
    known = {tool.name: set(tool.parameters) for tool in env_tools}
    return any(known.get(tool.name) != set(tool.parameters) for tool in tools)


def _one_call_at_a_time(conversation: Sequence[ExampleMessage]) -> list[ExampleMessage]:
    """Give each of a reply's calls a turn of its own, if each has a result."""
    entries: list[ExampleMessage] = []
    waiting: list[ExampleMessage] = []
    for index, entry in enumerate(conversation):
        count = len(entry.tool_calls)
        following = [later.speaker for later in conversation[index + 1 : index + 1 + count]]
        if count > 1 and following == ["tool"] * count:
            first, *others = entry.tool_calls
            waiting = [entry.model_copy(update={"content": "", "tool_calls": (call,)}) for call in others]
            entries.append(entry.model_copy(update={"tool_calls": (first,)}))
            continue
        entries.append(entry)
        if waiting:
            entries.append(waiting.pop(0))
    return entries


def _as_message(entry: ExampleMessage, call_format: CallFormat | None, conventions: Conventions) -> Message:
    if entry.speaker == "assistant":
        return Message.of("assistant", _write_reply(entry, call_format, conventions))
    # In the line format, a result comes from the user.
    is_from_user = entry.speaker == "tool" and not (call_format and call_format.schemas())
    return Message.of("user" if is_from_user else entry.speaker, entry.content)


def _write_reply(entry: ExampleMessage, call_format: CallFormat | None, conventions: Conventions) -> str:
    """The reply in the model's own format. A file has reasoning between <think> tags, whatever the model."""
    has_own_way = conventions.writes_reasoning or conventions.reasoning is not THINK
    is_rewritten = has_own_way and CLOSE in entry.content
    reasoning, text = THINK.split(entry.content) if is_rewritten else ("", entry.content)
    if call_format:
        text = call_format.write_reply(text, entry.calls)
    return conventions.with_reasoning(reasoning, text) if is_rewritten else text
