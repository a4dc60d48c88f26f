"""Tool-call formats."""

import random
from typing import get_args

import pytest

from sapwood import Tool, ToolCall
from sapwood.chat.calls import FORMATS, BadCall, HermesFormat, LineFormat
from sapwood.chat.native import native_format
from sapwood.config.harness import ToolFormat
from tests.support.chat import Scripted, play, tokenizer_for

NATIVE = [name for name in FORMATS if name != "line"]
ECHO = Tool("echo", "Say it back.", {"text": "What to say."})
MOVE = Tool("move", "", {"name": "Who.", "steps": {"type": "integer"}, "note": "Why."}, optional=["note"])


@pytest.mark.parametrize(
    ("text", "kind", "hint"),
    [
        ("hello", "no_call", "<tool_call>"),
        ('<tool_call>{"name": "echo"', "bad_json", "</tool_call>"),
        ("<tool_call>{name}</tool_call>", "bad_json", "not valid JSON"),
        (f"<tool_call>{'[' * 100_000}</tool_call>", "bad_json", "not valid JSON"),
        ('<tool_call>{"arguments": {}}</tool_call>', "missing_name", "no name"),
        ("<tool_call>[1]</tool_call>", "missing_name", "no name"),
        ('<tool_call>{"name": "rm"}</tool_call>', "unknown_tool", "Use echo"),
        ('<tool_call>{"name": "echo", "arguments": [1]}</tool_call>', "non_object_arguments", "JSON object"),
        ('<tool_call>{"name": "echo", "arguments": {"txt": 1}}</tool_call>', "bad_arguments", "takes text"),
    ],
    ids=lambda value: value[:40],
)
def test_each_bad_call_has_its_kind_and_a_useful_observation(text, kind, hint):
    bad = HermesFormat([ECHO]).parse(text)
    assert bad.kind == kind and hint in bad.observation


def test_the_line_format():
    calls = LineFormat([ECHO, Tool("done")])
    assert calls.parse(" echo two  words \nmore") == (ToolCall("echo", {"text": "two  words"}),)
    kinds = [calls.parse(text).kind for text in ("", "shout it", "echo", "done now")]
    assert kinds == ["no_call", "unknown_tool", "bad_arguments", "bad_arguments"]


@pytest.mark.parametrize("name", FORMATS)
def test_what_a_format_writes_it_reads_back(name):
    calls = FORMATS[name]([ECHO, MOVE])
    rng = random.Random(0)
    for _ in range(100):
        words = [
            " ".join(rng.choices(["007", "é", "a,b", "{x}", "true", "<b>"], k=rng.randint(1, 3)))
            for _ in "ab"
        ]
        call = ToolCall(
            "move", {"name": words[0], "steps": rng.randint(-9, 9)} | rng.choice([{}, {"note": words[1]}])
        )
        assert calls.parse(calls.write(call)) == (call,)


@pytest.mark.parametrize("name", FORMATS)
def test_no_text_makes_a_format_raise(name):
    calls = FORMATS[name]([ECHO, MOVE])
    rng = random.Random(0)
    whole = calls.write(ToolCall("move", {"name": "Ann Lee", "steps": 2}))
    for _ in range(500):
        start, end = sorted(rng.choices(range(len(whole) + 1), k=2))
        parsed = calls.parse(whole[:start] + rng.choice(["", '"', "{", "null", "\n"]) + whole[end:])
        assert parsed.observation if not isinstance(parsed, tuple) else parsed[0].name == "move"


@pytest.mark.parametrize(
    ("template", "name"),
    [
        ("qwen2_5", "hermes"),
        ("qwen3", "hermes"),
        ("qwen3_coder", "xml"),
        ("llama3_1", "llama"),
        ("llama3", "line"),
        ("gemma3", "line"),
    ],
)
def test_a_models_own_format_is_found_and_played(template, name):
    assert native_format(tokenizer_for(template)) == name
    calls = FORMATS[name]([ECHO, Tool("done")])
    replies = [calls.write(ToolCall("echo", {"text": "there"})), calls.write(ToolCall("done"))]
    (episode,) = play(
        "Tools", replies, template=template, harness__tool_format="auto", harness__max_turn_tokens=99
    )
    (result,) = episode.turns[1].observation
    assert (result.speaker, result.text, episode.reward) == ("user" if name == "line" else "tool", "there", 1)


def test_a_llama_conversation_is_what_the_deployed_model_sees():
    calls = FORMATS["llama"]([ECHO, Tool("done")])
    sampler = Scripted([calls.write(ToolCall("echo", {"text": "there"}))], "llama3_1")
    play("Tools", sampler, template="llama3_1", harness__tool_format="auto", harness__max_turn_tokens=99)
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "hello"},
        {"role": "assistant", "tool_calls": [{"function": {"name": "echo", "arguments": {"text": "there"}}}]},
        {"role": "tool", "content": "there"},
    ]
    assert list(sampler.requests[1].context) == tokenizer_for("llama3_1").apply_chat_template(
        messages, tools=calls.schemas(), add_generation_prompt=True, return_dict=False
    )


def test_a_number_becomes_text_where_text_is_wanted_and_a_null_is_left_out():
    written = HermesFormat([]).write(ToolCall("move", {"name": 7, "steps": 7, "note": None}))
    assert HermesFormat([MOVE]).parse(written) == (ToolCall("move", {"name": "7", "steps": 7}),)


@pytest.mark.parametrize("name", NATIVE)
def test_parallel_calls(name):
    calls = FORMATS[name]([ECHO])
    both = tuple(ToolCall("echo", {"text": text}) for text in "ab")
    assert calls.parse("\n".join(map(calls.write, both))) == both
    reply = calls.write_reply("Let me see.", both)
    assert calls.parse(reply) == both
    assert calls.text_before_calls(reply) == ("" if name in ("llama", "mistral_list") else "Let me see.")


def test_every_format_can_be_chosen():
    assert get_args(ToolFormat) == ("auto", *FORMATS)


@pytest.mark.parametrize("name", NATIVE)
def test_any_value_is_read_back(name):
    schemas = {"from": "Text.", "max-price": {"type": "number"}, "rest": {"type": "object"}}
    calls = FORMATS[name]([Tool("find-rooms", "", schemas)])
    rest = {"a b": [True, None, -1.5, {}], "c": "None, {d: 1}"}
    for text in ["", "7", 'it\'s "so"', "a\\d\nb), c=[", "é {x:1}", "'''"]:
        call = ToolCall("find-rooms", {"from": text, "max-price": -2, "rest": rest})
        assert calls.parse(calls.write(call)) == (call,)


@pytest.mark.parametrize("name", NATIVE)
def test_a_call_that_fits_no_tool_is_read_but_refused(name):
    calls = FORMATS[name]([ECHO])
    for call, kind in [
        (ToolCall("shout", {"text": "a"}), "unknown_tool"),
        (ToolCall("echo"), "bad_arguments"),
    ]:
        assert calls.parse(calls.write(call)).kind == kind
        assert calls.read(calls.write(call)) == (call,)
    assert calls.parse("hello").kind == "no_call"
    assert isinstance(calls.parse(calls.write(ToolCall("echo", {"text": "a"}))[:-2]), BadCall)


@pytest.mark.parametrize("name", NATIVE)
def test_arguments_may_be_nested_32_levels_deep(name):
    calls = FORMATS[name]([Tool("keep", "", {"value": {"type": "array"}})])
    written = calls.write(ToolCall("keep", {"value": 12345}))
    assert isinstance(calls.parse(written.replace("12345", "[" * 31 + "]" * 31)), tuple)
    assert calls.parse(written.replace("12345", "[" * 32 + "]" * 32)).kind == "bad_json"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("harmony", '<|channel|>commentary to=functions.echo <|constrain|>json<|message|>{"text":"a\\nb"}'),
        ("harmony", '<|channel|>analysis to=functions.echo<|message|>{"text":"a\\nb"}'),
        ("mistral", '[TOOL_CALLS]echo[CALL_ID]a1b2c3d4e[ARGS]{"text": "a\\nb"}'),
        (
            "mistral_list",
            '[TOOL_CALLS] [{"name": "echo", "arguments": {"text": "a\\nb"}, "id": "a1b2c3d4e"}]',
        ),
        ("gemma4", '<|tool_call>call:echo{ text: <|"|>a\nb<|"|> }<tool_call|>'),
        ("lfm2", '<|tool_call_start|>[echo(text="a\nb",)]<|tool_call_end|>Let me check.'),
        ("olmo3", "<function_calls>\necho(text = '''a\nb''')\n</function_calls>"),
    ],
)
def test_other_spellings_of_a_call(name, text):
    assert FORMATS[name]([ECHO]).parse(text) == (ToolCall("echo", {"text": "a\nb"}),)


@pytest.mark.parametrize(
    "call", ["echo(text=len('a'))", "echo('a')", "echo(text=b'a')", "echo(text='a') + 1"]
)
def test_a_pythonic_call_takes_only_named_literals(call):
    assert FORMATS["olmo3"]([ECHO]).parse(f"<function_calls>{call}</function_calls>").kind == "bad_json"


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, None),
        ({"type": ["string", "null"]}, "94110"),
        ({"type": ["integer", "null"]}, 94110),
        ({"oneOf": [{"type": "string"}, True]}, "94110"),
        ({"enum": ["1", "2"]}, "1"),
        ({"const": "1"}, "1"),
        ({"type": "string"}, "null"),
    ],
)
def test_an_argument_keeps_the_type_of_its_schema(name, schema, value):
    calls = FORMATS[name]([Tool("find", "", {"code": schema})])
    call = ToolCall("find", {"code": value})
    assert calls.parse(calls.write(call)) == (call,)
