"""Images in the messages that an endpoint is sent."""

from sapwood import Message, ToolCall
from sapwood.chat.calls import HermesFormat
from sapwood.chat.openai_format import openai_messages
from sapwood.core.env import Tool
from tests.support.vision import noise


def test_an_endpoint_gets_a_tools_image_after_all_results():
    calls = HermesFormat([Tool("look")])
    messages = [
        Message.of("user", "hello", [noise(1)]),
        Message.of("assistant", calls.write(ToolCall("look")) * 2),
        Message.of("tool", "one", [noise(2)]),
        Message.of("tool", "two"),
    ]
    sent = openai_messages(messages, calls)
    assert [message["role"] for message in sent] == ["user", "assistant", "tool", "tool", "user"]
    assert [part["type"] for part in sent[0]["content"] + sent[-1]["content"]] == [
        "image_url",
        "text",
        "image_url",
    ]
    assert sent[-1]["content"][0]["image_url"]["url"].startswith("data:image/png;base64,iVBOR")
