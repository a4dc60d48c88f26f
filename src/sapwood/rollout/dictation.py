"""A conversation from a file, as the turns that the model would have taken."""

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
    """In the harness's own prompt and format, unless the conversation is about other tools."""
    client, calls = harness.token_client, harness.prompt.call_format
    if foreign := _is_foreign(tools, harness.prompt.env.tools):
        calls = FORMATS[native_format(client.template.tokenizer)](tools)
        client = replace(client, template=client.template.with_tools(calls.schemas()))
    messages = [] if foreign or conversation[0].speaker == "system" else list(harness.first_messages(()))
    taught = set()
    for said in conversation:
        message = _as_message(said, calls)
        if said.speaker == "tool" and message.speaker == messages[-1].speaker == "user":
            joined = f"{messages.pop().text}\n{message.text}"  # as the harness has them
            message = Message.of("user", joined)
        if said.trained:
            taught.add(len(messages))
        messages.append(message)
    return client.tokenize_demonstration(messages, taught)


def misfit(example: ConversationExample, own_tools: Sequence[Tool]) -> str | None:
    """What is wrong with its first call that the model would be refused for making."""
    calls = HermesFormat(example.tools if _is_foreign(example.tools, own_tools) else own_tools)
    for call in (call for said in example.chosen if said.trained for call in said.calls):
        if isinstance(parsed := calls.parse(calls.write(call)), BadCall):
            return f"has a call that does not fit. {parsed.observation} Mend it, or declare its `tools`."
    return None


def _is_foreign(tools: Sequence[Tool], own: Sequence[Tool]) -> bool:
    known = {tool.name: set(tool.parameters) for tool in own}
    return any(known.get(tool.name) != set(tool.parameters) for tool in tools)


def _as_message(said: ExampleMessage, calls: CallFormat | None) -> Message:
    written = [calls.write(call) for call in said.calls] if calls else []
    if calls and calls.schemas():
        return Message.of(said.speaker, "\n".join(filter(None, [said.content, *written])))
    # In the line format a call stands alone, and its result comes from the user.
    return Message.of("user" if said.speaker == "tool" else said.speaker, "\n".join(written) or said.content)
