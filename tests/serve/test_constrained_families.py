"""Forced calls and JSON in each family's own format, through its real chat template."""

import itertools
import json
from dataclasses import replace
from typing import Literal

import pydantic
import pytest

from benchmarks.models.templates import FAMILIES, tokenizer_for
from sapwood.chat.calls import FORMATS
from sapwood.chat.reasoning import is_thinking
from sapwood.chat.template import ChatTemplate
from sapwood.core.env import ToolCall
from sapwood.core.message import Message
from tests.support.serving import MaskedSampler, ask, messages_of, scripted_server

pytestmark = pytest.mark.integration


class Booking(pydantic.BaseModel, extra="forbid"):
    room: Literal["Oak", "Old Elm"]
    guest: str
    nights: int = pydantic.Field(1, ge=1, le=9)
    note: str | None = None
    paid: bool = False


class Visit(pydantic.BaseModel, extra="forbid"):
    floors: list[Literal[1, 2]] = pydantic.Field(max_length=2)


MODELS = {"book": Booking, "visit": Visit}
TOOLS = [
    {
        "type": "function",
        "function": {"name": name, "description": "A tool.", "parameters": model.model_json_schema()},
    }
    for name, model in MODELS.items()
]
SCHEMA = {"type": "json_schema", "json_schema": {"name": "visit", "schema": Visit.model_json_schema()}}
BOOK = {"type": "function", "function": {"name": "book"}}
CALLS = [
    ToolCall(
        "book", {"room": "Old Elm", "guest": "Ann O'Neil", "nights": 3, "note": 'a "b"\n<c>', "paid": True}
    ),
    ToolCall("book", {"room": "Oak", "guest": "7", "paid": False}),
    ToolCall("visit", {"floors": [2, 1]}),
]


def server_of(family, sampler, **overrides):
    options = {"harness__template_options": dict(family.options)} | overrides
    return scripted_server(sampler=sampler, tokenizer=tokenizer_for(family), context=9000, **options)


def with_reasoning(conventions, reasoning, answer):
    """The reply, spaced as the template spaces it."""
    style = conventions.reasoning
    spacing, has_tag, _ = conventions.before_answer.partition(style.open_tag)
    text = style.write(reasoning, answer).replace(style.closing, conventions.closing)
    return spacing + text if has_tag else text


def calls_of(message):
    return [ToolCall(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls]


@pytest.mark.parametrize("name", FAMILIES)
def test_the_grammar_allows_what_the_family_writes_and_ends_it_as_the_family_does(name):
    family = FAMILIES[name]
    template = ChatTemplate(tokenizer_for(family), options=family.options)
    conventions = template.conventions
    prefill = template.prefill_of(template.render([Message.of("user", "hello")]))
    reasonings = [] if is_thinking("", prefill) else [""]
    reasonings += ["Let me see."] if family.reasons else []
    sampler = MaskedSampler(tokenizer_for(family))
    with server_of(family, sampler) as server:
        for call, reasoning in itertools.product([*CALLS, None], reasonings):
            answer = conventions.calls.write(call) if call else '{"floors": [2]}'
            text = with_reasoning(conventions, reasoning, answer) if reasoning else answer
            sampler.follow(template.encode_reply(text, prefill))
            options = {"tool_choice": "required"} if call else {"response_format": SCHEMA}
            message = ask(server.client(), messages_of("hello"), tools=TOOLS, **options).choices[0].message

            assert list(server.turns()[-1].reply_ids) == sampler.reply
            assert getattr(message, "reasoning_content", "") == reasoning
            assert (calls_of(message) == [call]) if call else (message.content == answer)
            end = family.end_of_calls if call else family.end_of_answer
            assert template.decode(sampler.reply[-1:]) == end


@pytest.mark.parametrize("name", FORMATS)
def test_in_every_format_a_model_that_writes_at_random_makes_a_valid_call(name):
    family = replace(FAMILIES["olmo3"], tags=(), special=("<|im_start|>", *FORMATS[name].markers))
    with server_of(family, MaskedSampler(tokenizer_for(family)), harness__tool_format=name) as server:
        for _ in range(4):
            reply = ask(server.client(), messages_of("hello"), tools=TOOLS, tool_choice=BOOK).choices[0]
            (call,) = calls_of(reply.message)
            assert Booking.model_validate(call.arguments, strict=True)
