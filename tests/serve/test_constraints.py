"""`tool_choice` and JSON schemas, which hold even a model that writes at random to what was asked for."""

import asyncio
import copy
import functools
import json
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest

from tests.support.chat import tokenizer_for
from tests.support.inference import inference_server
from tests.support.runs import all_episodes, largest_gap, metrics_of
from tests.support.serving import (
    MaskedSampler,
    ask,
    messages_of,
    post,
    reward,
    rows_of,
    scripted_server,
    serve_to,
)

HELLO = messages_of("hello")
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]


class Place(pydantic.BaseModel, extra="forbid"):
    city: Literal["Paris", "New York"]
    floor: int = pydantic.Field(ge=0, le=99)


class Route(pydantic.BaseModel, extra="forbid"):
    stops: list[Place] = pydantic.Field(min_length=1, max_length=2)


class Trip(Route):
    note: str = pydantic.Field(max_length=6)


PARAMETERS = {"go": Place.model_json_schema(), "roam": Route.model_json_schema(), "wait": {}}
TOOLS = [{"type": "function", "function": {"name": n, "parameters": p}} for n, p in PARAMETERS.items()]


def named(name):
    return {"type": "function", "function": {"name": name}}


def json_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}


def chain_of_references(length):
    links = {str(number): {"$ref": f"#/$defs/{number + 1}"} for number in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {"const": 7}}}


@functools.cache
def tagged(template):
    """A tokenizer in which the tags are tokens, as they are in Qwen3's own."""
    tokenizer = copy.deepcopy(tokenizer_for(template))
    tokenizer.add_tokens(TAGS)
    return tokenizer


def random_server(template, text="", has_tags=True, takes_masks=True, **overrides):
    tokenizer = tagged(template) if has_tags else tokenizer_for(template)
    sampler = MaskedSampler(tokenizer, text, takes_masks)
    return scripted_server(sampler=sampler, tokenizer=tokenizer, context=4000, **overrides)


@pytest.mark.integration
@pytest.mark.parametrize(
    ("template", "has_tags"), [("qwen2_5", True), ("qwen2_5", False), ("llama3_1", False), ("gemma3", False)]
)
def test_a_required_or_named_call_is_made_with_valid_arguments(template, has_tags):
    with random_server(template, has_tags=has_tags) as server:
        called = set()
        for choice in ["required"] * 20 + [named(name) for name in PARAMETERS]:
            reply = ask(server.client(), HELLO, tools=TOOLS, tool_choice=choice, parallel_tool_calls=False)
            (call,) = reply.choices[0].message.tool_calls
            jsonschema.validate(json.loads(call.function.arguments), PARAMETERS[call.function.name])
            if choice == "required":
                called.add(call.function.name)
            else:
                assert named(call.function.name) == choice
        turns = server.turns()
    assert called == set(PARAMETERS)
    assert turns[-1].sampled_tokens == 0  # `wait` was named, and has no arguments
    for turn in turns:
        sampled = [index for index, logprob in enumerate(turn.sampler_logprobs) if logprob is not None]
        assert list(turn.kept_ids) == sampled


def test_a_required_call_may_be_several_and_comes_back_as_its_own_tokens():
    call = '<tool_call>\n{"name": "wait", "arguments": {}}\n</tool_call>'
    with random_server("qwen2_5", "\n".join([call] * 3) + "<|im_end|>") as server:
        reply = ask(server.client(), HELLO, tools=TOOLS[2:], tool_choice="required").choices[0].message
        ask(server.client(), [*HELLO, reply, {"role": "tool", "content": "ok"}], tools=TOOLS[2:])
        assert [call.function.name for call in reply.tool_calls] == ["wait"] * 3
        assert len(rows_of(server.turns())) == 1


@pytest.mark.integration
@pytest.mark.parametrize("template", ["qwen2_5", "llama3_1", "gemma3"])
def test_with_a_schema_and_tools_a_reply_is_a_call_or_fits_the_schema(template):
    options = {"tools": TOOLS[:1], "response_format": json_format(Trip.model_json_schema())}
    with random_server(template) as server:
        replies = [ask(server.client(), HELLO, **options).choices[0].message for _ in range(12)]
        assert {turn.status for turn in server.turns()} == {"ok"}
    trips = [Trip.model_validate_json(reply.content) for reply in replies if not reply.tool_calls]
    assert 0 < len(trips) < len(replies)


@pytest.mark.parametrize(
    ("template", "has_tags", "written"),
    [
        ("qwen3", True, "<think>let me see now</think>and on it runs"),  # the model opens it
        ("qwen3_thinking_2507", True, "let me see now</think>and on it runs"),  # the template does
        ("qwen3_thinking_2507", False, 'let me see now</think>" runs on'),
        ("qwen3_thinking_2507", True, "let me see now"),  # and then it tries to end its turn
    ],
)
def test_reasoning_is_free_and_the_answer_after_it_is_not(template, has_tags, written):
    with random_server(template, written, has_tags=has_tags) as server:
        reply = server.client().chat.completions.parse(model="any", messages=HELLO, response_format=Place)
    assert reply.choices[0].message.reasoning_content == "let me see now"
    assert isinstance(reply.choices[0].message.parsed, Place)


@pytest.mark.integration
def test_every_api_asks_for_calls_and_json_in_its_own_way():
    import anthropic

    with random_server("gemma3") as server:
        responses = server.client().responses
        assert responses.parse(model="any", input="hello", text_format=Trip).output_parsed.stops
        with responses.stream(model="any", input="hello", text_format=Place) as events:
            assert events.get_final_response().output_parsed.city
        tools = [{"type": "function", **tool["function"]} for tool in TOOLS]
        choice = {"type": "function", "name": "go"}
        assert (
            responses.create(model="any", input="hi", tools=tools, tool_choice=choice).output[0].name == "go"
        )
        reply = ask(server.client(), HELLO, response_format={"type": "json_object"}, max_tokens=1)
        assert reply.choices[0].message.content.startswith("{")

        with anthropic.Anthropic(base_url=server.url, api_key="none") as client:
            create = functools.partial(client.messages.create, model="any", max_tokens=999, messages=HELLO)
            output = {"format": {"type": "json_schema", "schema": Trip.model_json_schema()}}
            assert Trip.model_validate_json(create(output_config=output).content[0].text).stops
            tools = [{"name": name, "input_schema": schema} for name, schema in PARAMETERS.items()]
            assert create(tools=tools, tool_choice={"type": "any"}).stop_reason == "tool_use"
            assert create(tools=tools, tool_choice={"type": "tool", "name": "go"}).content[0].name == "go"


def test_a_reply_may_begin_as_a_call_does_in_llamas_format():
    schema = {
        "type": "object",
        "properties": {"name": {"const": "Ann"}},
        "required": ["name"],
        "additionalProperties": False,
    }
    with random_server("llama3_1") as server:
        options = {"tools": TOOLS[2:], "response_format": json_format(schema)}
        replies = [ask(server.client(), HELLO, **options).choices[0].message for _ in range(8)]
    assert {reply.content for reply in replies} == {None, '{"name": "Ann"}'}


def test_a_schema_that_cannot_be_enforced_is_refused_with_the_cause():
    deep = functools.reduce(lambda schema, _: {"type": "array", "items": schema}, range(150), {})
    with random_server("qwen2_5") as server:
        for schema, cause in [
            ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
            ({"type": "text"}, "Invalid type"),
            ({"enum": []}, "Unsatisfiable"),
            ({"$ref": "#"}, "cannot be enforced"),
            ({"$ref": "other.json"}, "other.json"),
            ({"const": "x" * 500_000}, "over 500,000 characters"),
            (chain_of_references(200), "over 600 levels"),
            ({"properties": dict.fromkeys(map(str, range(4000)), True)}, "over 4,000 keys"),
            (deep, "recursion limit"),
        ]:
            body = {"messages": HELLO, "response_format": json_format(schema), "stream": True}
            status, answer = post(server.url, "/v1/chat/completions", body)
            assert (status, answer["error"]["code"]) == (400, "invalid_json_schema")
            assert cause in answer["error"]["message"] and "rule_" not in answer["error"]["message"]


def test_the_longest_chains_within_the_limits_are_compiled():
    def tools_with(count):
        parameters = {"properties": {f"p{number}": {} for number in range(count)}}
        return [{"type": "function", "function": {"name": "go", "parameters": parameters}}]

    with random_server("gemma3") as server:
        reply = ask(server.client(), HELLO, response_format=json_format(chain_of_references(198)))
        assert reply.choices[0].message.content == "7"
        options = {"tool_choice": "required", "max_tokens": 1}
        assert (
            ask(server.client(), HELLO, tools=tools_with(256), **options).choices[0].finish_reason == "length"
        )
        with pytest.raises(openai.BadRequestError, match="over 256 parameters"):
            ask(server.client(), HELLO, tools=tools_with(257), **options)


def test_a_sampler_without_masks_ends_a_call_that_is_begun_for_it_and_refuses_the_rest():
    call = '<tool_call>\n{"name": "go", "arguments": {"city": "Rome", "floor": 3}}\n</tool_call>'
    with random_server("qwen2_5", call, takes_masks=False) as server:
        (call,) = (
            ask(server.client(), HELLO, tools=TOOLS, tool_choice=named("go")).choices[0].message.tool_calls
        )
        assert json.loads(call.function.arguments) == {"city": "Rome", "floor": 3}
        with pytest.raises(openai.BadRequestError, match=r"A JSON schema needs.*sampler\.server"):
            ask(server.client(), HELLO, response_format={"type": "json_object"})
        (turn,) = server.turns()
        assert not turn.kept_ids
    refused = pytest.raises(openai.BadRequestError, match="A choice among these tools")
    with random_server("gemma3", takes_masks=False) as server, refused:
        ask(server.client(), HELLO, tools=TOOLS, tool_choice="required")


@pytest.mark.integration
@pytest.mark.parametrize("more", [{"rollout.temperature": 0.7}, {"rollout.top_p": 0.8}], ids=str)
def test_the_learner_agrees_with_the_sampler_under_a_grammar(toy_model, tmp_path, more):
    async def play(client, number):
        history = [*HELLO]
        for options in ({}, {"tool_choice": "required", "parallel_tool_calls": False}):
            reply = (
                await ask(client, history, tools=TOOLS, max_tokens=200 if options else 3, **options)
            ).choices
            history += [reply[0].message, *messages_of("again")]
        assert reply[0].message.tool_calls
        await client.chat.completions.parse(model="any", messages=history, tools=[], response_format=Trip)
        await reward(client, reward=number % 2)

    async def agents(url):
        async with openai.AsyncOpenAI(base_url=url, api_key="none", max_retries=0) as server:
            for step in range(2):
                urls = [f"{url}/tasks/{step}/episodes/{number}/v1" for number in range(4)]
                await asyncio.gather(*(play(server.with_options(base_url=u), n) for n, u in enumerate(urls)))

    algorithm = {"tasks_per_step": 1, "group_size": 4, "staleness": 0}
    settings = {"model.name": str(toy_model), "steps": 2, "algorithm": algorithm}
    settings["harness"] = {"max_turn_tokens": 200, "max_turns": 3, "tool_format": "auto"}
    serve_to(agents, "quickstart", tmp_path / "run", **settings, **more)
    assert largest_gap(tmp_path / "run") < 1e-4
    assert len(all_episodes(tmp_path / "run")) == 8
    assert all(line["grad_norm"] > 0 for line in metrics_of(tmp_path / "run"))


@pytest.mark.integration
def test_an_agent_of_the_agents_sdk_gets_its_required_call_and_its_typed_output():
    import agents

    agents.set_tracing_disabled(True)
    visited = []

    @agents.function_tool
    def go(place: Place) -> str:
        visited.append(place)
        return "Arrived."

    async def run(url):
        settings = agents.ModelSettings(tool_choice="go")
        agent = agents.Agent("Guide", tools=[go], output_type=Trip, model_settings=settings)
        async with openai.AsyncOpenAI(base_url=url, api_key="none") as client:
            config = agents.RunConfig(model_provider=agents.OpenAIProvider(openai_client=client))
            return await agents.Runner.run(agent, "hello", run_config=config)

    with random_server("qwen2_5") as server:
        assert isinstance(asyncio.run(run(server.client().base_url)).final_output, Trip)
    assert visited


@pytest.mark.integration
def test_an_inference_server_trains_on_a_begun_call_and_refuses_a_schema(toy_model, tmp_path):
    async def agent(url):
        async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as server:
            with pytest.raises(openai.BadRequestError, match="own sampler"):
                await ask(server, HELLO, response_format={"type": "json_object"})
            for number in range(2):
                client = server.with_options(base_url=f"{url}/tasks/t/episodes/{number}/v1")
                reply = await ask(client, HELLO, tools=TOOLS[:1], tool_choice=named("go"))
                assert reply.choices[0].message.content.startswith('<tool_call>\n{"name": "go"')
                await reward(client, reward=number)

    settings = {"model.name": str(toy_model), "steps": 1, "algorithm": {"tasks_per_step": 1, "group_size": 2}}
    settings["harness"] = {"max_turn_tokens": 40, "tool_format": "auto"}
    with inference_server(toy_model) as vllm:
        serve_to(
            agent, "quickstart", tmp_path / "run", sampler={"server": "vllm", "urls": vllm.url}, **settings
        )
    assert largest_gap(tmp_path / "run") < 1e-3
