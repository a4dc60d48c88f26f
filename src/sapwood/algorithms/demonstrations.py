"""A conversation from a file, tokenized as the turns that the model would have taken."""

from collections.abc import Sequence
from dataclasses import replace

from sapwood.chat.calls import FORMATS, BadCall, CallFormat, HermesFormat
from sapwood.chat.native import native_format
from sapwood.core.env import Tool
from sapwood.core.episode import Turn
from sapwood.core.message import Message
from sapwood.envs.files.conversations import ConversationExample, ExampleMessage
from sapwood.harness.harness import Harness


def as_turns(
    conversation: Sequence[ExampleMessage], tools: Sequence[Tool], harness: Harness
) -> tuple[Turn, ...]:
    """Tokenize it in the harness's own prompt and call format, unless it is about other tools."""
    client = harness.token_client
    call_format = harness.prompt.call_format
    messages: list[Message] = []
    if _has_other_tools(tools, harness.prompt.env.tools):
        call_format = FORMATS[native_format(client.template.tokenizer)](tools)
        client = replace(client, template=client.template.with_tools(call_format.schemas()))
    elif conversation[0].speaker != "system":
        messages += harness.first_messages(())

    trained = set()
    for entry in conversation:
        message = _as_message(entry, call_format)
        # In the line format, the harness gives the results of parallel calls in one message.
        if entry.speaker == "tool" and message.speaker == messages[-1].speaker == "user":
            previous = messages.pop()
            message = Message.of("user", f"{previous.text}\n{message.text}")
        if entry.trained:
            trained.add(len(messages))
        messages.append(message)
    return client.tokenize_demonstration(messages, trained)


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


def _as_message(entry: ExampleMessage, call_format: CallFormat | None) -> Message:
    calls = [call_format.write(call) for call in entry.calls] if call_format else []
    if call_format and call_format.schemas():
        return Message.of(entry.speaker, "\n".join(filter(None, [entry.content, *calls])))
    # In the line format a call stands alone, and its result comes from the user.
    speaker = "user" if entry.speaker == "tool" else entry.speaker
    return Message.of(speaker, "\n".join(calls) or entry.content)
