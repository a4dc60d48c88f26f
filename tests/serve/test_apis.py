"""The Responses and Messages APIs, through their makers' clients, which check each response by its type."""

import asyncio
import contextlib
import json

import openai
import pytest

from tests.support.chat import tokenizer_for
from tests.support.paths import ROOT
from tests.support.serving import ask, messages_of, post, rows_of, scripted_server

SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}}
ECHO = {"name": "echo", "description": "Says it again."}
CHAT_TOOLS = [{"type": "function", "function": ECHO | {"parameters": SCHEMA}}]
RESPONSES_TOOLS = [ECHO | {"type": "function", "parameters": SCHEMA, "strict": False}]
MESSAGES_TOOLS = [ECHO | {"input_schema": SCHEMA}]
CALLS = (
    '<think>hm</think>Both.<tool_call>\n{"name":"echo",  "arguments":{"text":"a"}}\n</tool_call>'
    '<tool_call>{"name":"echo","arguments":{"text":"b"}}</tool_call>'
)
HELLO = messages_of("hello")

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module")
def clients():
    import anthropic  # which takes seconds

    options = {"base_url": "http://127.0.0.1", "api_key": "none", "_strict_response_validation": True}
    with (
        openai.OpenAI(max_retries=0, **options) as first,
        anthropic.Anthropic(max_retries=0, **options) as second,
    ):
        yield first, second


@pytest.fixture
def serving(clients):
    @contextlib.contextmanager
    def start(*replies, **options):
        with scripted_server(*replies, **options) as server:
            url = f"{server.url}/tasks/t/episodes"
            server.openai = clients[0].with_options(base_url=f"{url}/responses/v1")
            server.anthropic = clients[1].with_options(base_url=f"{url}/messages")
            yield server

    return start


def respond(server, stream=False, **request):
    if not stream:
        return server.openai.responses.create(model="any", **request)
    events = list(server.openai.responses.create(model="any", stream=True, **request))
    response = events[-1].response
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [event.item for event in events if event.type.endswith("item.done")] == response.output
    assert "".join(e.delta for e in events if e.type.endswith("output_text.delta")) == response.output_text
    return response


def message(server, stream=False, **request):
    request = {"model": "any", "max_tokens": 999} | request
    if not stream:
        return server.anthropic.messages.create(**request)
    with server.anthropic.messages.stream(**request) as events:
        return events.get_final_message()


@pytest.mark.parametrize("stream", [False, True])
def test_each_api_records_the_same_tokens_of_reasoning_parallel_calls_and_results_out_of_order(
    serving, stream
):
    with serving(*[CALLS, "done"] * 3) as server:
        chat = [{"role": "system", "content": "Be brief."}, *HELLO]
        first = ask(server.client("chat"), chat, tools=CHAT_TOOLS).choices[0].message
        results = [
            {"role": "tool", "tool_call_id": call.id, "content": text}
            for call, text in zip(first.tool_calls, ["A!", "B!"], strict=True)
        ]
        ask(server.client("chat"), [*chat, first, *results[::-1]], tools=CHAT_TOOLS)

        options = {"instructions": "Be brief.", "tools": RESPONSES_TOOLS}
        response = respond(server, stream, input="hello", **options)
        reasoning, _, *calls = response.output
        results = [
            {"type": "function_call_output", "call_id": call.call_id, "output": text}
            for call, text in zip(calls, ["A!", "B!"], strict=True)
        ]
        last = respond(server, stream, input=[*HELLO, *response.output, *results[::-1]], **options)
        assert (reasoning.content[0].text, response.output_text, last.output_text) == ("hm", "Both.", "done")
        assert [json.loads(call.arguments) for call in calls] == [{"text": "a"}, {"text": "b"}]
        assert response.usage.output_tokens_details.reasoning_tokens == len("<think>hm</think>")

        options = {"system": "Be brief.", "tools": MESSAGES_TOOLS, "thinking": {"type": "adaptive"}}
        reply = message(server, stream, messages=HELLO, **options)
        thinking, text, *calls = reply.content
        results = [
            {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": text}]}
            for call, text in zip(calls, ["A!", "B!"], strict=True)
        ]
        last = message(server, stream, messages=messages_of("hello", reply.content, results[::-1]), **options)
        assert (thinking.thinking, text.text, last.content[0].text) == ("hm", "Both.", "done")
        assert [call.input for call in calls] == [{"text": "a"}, {"text": "b"}]
        assert (reply.stop_reason, last.stop_reason) == ("tool_use", "end_turn")

        (row,), *others = (rows_of(server.turns(name)) for name in ("chat", "responses", "messages"))
        counted = server.anthropic.messages.count_tokens(model="any", messages=HELLO, **options)
    assert others == [[row], [row]]
    assert len(row.sampled) == len(CALLS) + len("done") + 2  # a token for each character, and two ends
    seen = tokenizer_for("qwen2_5").decode(row.ids)
    assert seen.index(CALLS) < seen.index("A!") < seen.index("B!")
    assert response.usage.input_tokens == reply.usage.input_tokens == counted.input_tokens == row.sampled[0]
    assert response.usage.output_tokens == reply.usage.output_tokens == len(CALLS) + 1


def test_text_streams_in_pieces_after_its_reasoning(serving):
    text = "a naïve 🌳 grows, and grows on"
    with serving(f"<think>let me see</think>\n{text}") as server:
        with server.openai.responses.stream(model="any", input="hello") as events:
            pieces = [event.snapshot for event in events if event.type == "response.output_text.delta"]
            assert [item.type for item in events.get_final_response().output] == ["reasoning", "message"]
        assert len(pieces) > 2 and pieces[-1] == text
        with server.anthropic.messages.stream(model="any", max_tokens=99, messages=HELLO) as events:
            pieces = list(events.text_stream)
            # It did not ask for thinking, so the first block is the text.
            assert [block.type for block in events.get_final_message().content] == ["text"]
        assert len(pieces) > 2 and "".join(pieces) == text


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_says_what_cut_it_short(serving, stream):
    with serving("one two three") as server:
        response = respond(server, stream, input="hello", max_output_tokens=3)
        cut = message(server, stream, messages=HELLO, max_tokens=3)
        stopped = message(server, stream, messages=HELLO, stop_sequences=["three", " two"])
        empty = message(server, stream, messages=HELLO, stop_sequences=["one"])
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert response.output_text == cut.content[0].text == stopped.content[0].text == "one"
    assert (cut.stop_reason, stopped.stop_reason, stopped.stop_sequence) == (
        "max_tokens",
        "stop_sequence",
        " two",
    )
    assert empty.content[0].text == ""


def test_a_failure_in_the_middle_of_a_stream_is_raised_by_the_client_and_not_recorded(serving):
    import anthropic

    with serving("a reply of several chunks") as server:
        sample = server.sampler.sample

        async def fail_after_a_chunk(request):
            if request.context == server.sampler.reached:
                raise OSError
            return await sample(request)

        server.sampler.sample = fail_after_a_chunk
        with pytest.raises(openai.APIError, match="The server failed"):
            respond(server, True, input="hello")
        with pytest.raises(anthropic.APIError, match="The server failed"):
            message(server, True, messages=HELLO)
        assert server.turns("responses") == server.turns("messages") == []


def test_what_is_not_served_is_refused_by_name(serving):
    import anthropic

    image = [{"type": "input_image", "image_url": "data:,"}]
    with serving("done") as server:
        for request, cause in [
            ({"previous_response_id": "resp_1"}, "previous_response_id: this server stores nothing"),
            ({"conversation": "conv_1"}, "stores nothing"),
            ({"background": True}, "background"),
            ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "item_reference"),
            ({"input": messages_of(image)}, "no images"),
            ({"input": []}, "one from the user"),
            ({"tools": [{"type": "web_search"}]}, "give web_search as one"),
            ({"tool_choice": "required"}, "not among the tools"),
            ({"text": {"format": {"type": "json_schema", "name": "x"}}}, "needs a schema"),
        ]:
            with pytest.raises(openai.BadRequestError, match=cause):
                respond(server, **{"input": "hello"} | request)
        for request, cause in [
            ({"messages": messages_of("hello", "Well,")}, "cannot be begun"),
            ({"messages": messages_of([{"type": "image", "source": {}}])}, "'image'"),
            ({"messages": messages_of("? " * 3000)}, "context length"),
            ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "give bash_20250124 as one"),
            (
                {"tools": MESSAGES_TOOLS, "tool_choice": {"type": "tool", "name": "other"}},
                "not among the tools",
            ),
            ({"tool_choice": {"type": "tool"}}, "needs a name"),
        ]:
            with pytest.raises(anthropic.BadRequestError, match=cause) as refusal:
                message(server, **{"messages": HELLO} | request)
            assert refusal.value.body["type"] == "error"
            assert refusal.value.body["error"]["type"] == "invalid_request_error"
        assert "adds /v1 itself" in post(server.url, "/v1/v1/messages", {})[1]["error"]["message"]


def test_anthropics_client_gives_the_key_in_either_of_its_headers(serving):
    import anthropic

    with serving("done", key="open sesame") as server:
        with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
            message(server, messages=HELLO)
        for credentials in ({"api_key": "open sesame"}, {"auth_token": "open sesame"}):
            client = server.anthropic.with_options(**credentials)
            assert client.messages.create(model="any", max_tokens=9, messages=HELLO).content[0].text == "done"


@pytest.mark.parametrize("script", ["agents_sdk", "anthropic_agent"])
def test_an_example_agents_tools_run_and_their_results_reach_the_model(script, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples" / "own_agent")
    example = __import__(script)
    puzzle = example.Puzzle("p")
    with scripted_server(f"search {puzzle.people[1]}", f"answer {puzzle.answer}") as server:
        assert asyncio.run(example.solve(f"{server.url}/tasks/t/episodes/e", puzzle, 1.0))
        (row,) = rows_of(server.turns())
    assert puzzle.search(puzzle.people[1]) in tokenizer_for("qwen2_5").decode(row.ids)


@pytest.mark.parametrize("uses_responses", [True, False])
def test_the_agents_sdk_streams_a_run_with_a_tool(uses_responses):
    import agents

    agents.set_tracing_disabled(True)

    @agents.function_tool
    def echo(text: str) -> str:
        return f"{text}!"

    async def run(url):
        async with openai.AsyncOpenAI(base_url=url, api_key="none") as client:
            provider = agents.OpenAIProvider(openai_client=client, use_responses=uses_responses)
            agent = agents.Agent("Parrot", tools=[echo])
            result = agents.Runner.run_streamed(
                agent, "hello", run_config=agents.RunConfig(model_provider=provider)
            )
            async for _ in result.stream_events():
                pass
        return result.final_output

    with scripted_server(CALLS, "done") as server:
        assert asyncio.run(run(server.client().base_url)) == "done"
        (row,) = rows_of(server.turns())
    assert all(part in tokenizer_for("qwen2_5").decode(row.ids) for part in (CALLS, "a!", "b!"))


CALL = '<tool_call>\n{"name": "echo", "arguments": {"text": "a"}}\n</tool_call>'
CHAT_CALL = {"id": "c", "type": "function", "function": {"name": "echo", "arguments": '{"text": "a"}'}}
CHAT_RESULT = {"role": "tool", "tool_call_id": "c", "content": "a!"}


def last_context(server, template="qwen2_5"):
    return tokenizer_for(template).decode(list(server.sampler.reached))


def test_reasoning_that_an_agent_sends_back_is_shown_outside_episodes_too():
    chat = [{"role": "assistant", "reasoning_content": "Ponder.", "tool_calls": [CHAT_CALL]}, CHAT_RESULT]
    items = [
        {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Ponder."}]},
        {"type": "function_call", "call_id": "c", **CHAT_CALL["function"]},
        {"type": "function_call_output", "call_id": "c", "output": "a!"},
    ]
    blocks = messages_of(
        "hello",
        [
            {"type": "thinking", "thinking": "Ponder."},
            {"type": "tool_use", "id": "c", "name": "echo", "input": {"text": "a"}},
        ],
        [{"type": "tool_result", "tool_use_id": "c", "content": "a!"}],
    )
    bodies = {
        "/v1/chat/completions": {"messages": [*HELLO, *chat], "tools": CHAT_TOOLS},
        "/v1/responses": {"input": [*HELLO, *items], "tools": RESPONSES_TOOLS},
        "/v1/messages": {"messages": blocks, "tools": MESSAGES_TOOLS},
    }
    with scripted_server(*["done"] * len(bodies), template="qwen3") as server:
        for path, body in bodies.items():
            assert post(server.url, path, body)[0] == 200
            assert f"<think>\nPonder.\n</think>\n\n{CALL}" in last_context(server, "qwen3")


@pytest.mark.parametrize("options", [{}, {"tools": CHAT_TOOLS, "tool_choice": "none"}])
def test_past_calls_stay_in_the_models_format_in_a_request_without_tools(options):
    history = [*HELLO, {"role": "assistant", "tool_calls": [CHAT_CALL]}, CHAT_RESULT]
    with scripted_server("done") as server:
        ask(server.client(), history, **options)
        assert CALL in last_context(server) and "<tool_response>" in last_context(server)


def test_blocks_of_text_stay_apart():
    blocks = [{"type": "text", "text": "12"}, {"type": "text", "text": "34"}]
    with scripted_server("done", "done") as server:
        assert post(server.url, "/v1/messages", {"system": blocks, "messages": messages_of(blocks)})[0] == 200
        assert last_context(server).count("12\n34") == 2
        ask(server.client(), messages_of(blocks))
        assert last_context(server).count("12\n34") == 1


@pytest.mark.parametrize(
    "parameters", [{"additionalProperties": True}, {"$ref": "#/$defs/Text", "$defs": {"Text": SCHEMA}}]
)
def test_a_call_that_fits_an_open_or_a_referred_schema_is_a_call(parameters):
    tools = [{"type": "function", "function": ECHO | {"parameters": parameters}}]
    with scripted_server(CALL) as server:
        (call,) = ask(server.client(), HELLO, tools=tools).choices[0].message.tool_calls
    assert json.loads(call.function.arguments) == {"text": "a"}
