"""`sapwood serve`, through the unmodified `openai` client."""

import asyncio
import json
import random
import socket
import sys
import time

import openai
import pytest

from sapwood import InputError
from sapwood.evolve import confirm
from sapwood.serve import serve
from sapwood.train import train
from tests.support.chat import tokenizer_for
from tests.support.paths import ROOT
from tests.support.runs import all_episodes, largest_gap, metrics_of
from tests.support.serving import ask, messages_of, post, reward, rows_of, scripted_server, serve_to

EXAMPLE = ROOT / "examples" / "own_agent"
CHAT = "/tasks/t/episodes/e/v1/chat/completions"
ECHO = {"name": "echo", "parameters": {"type": "object", "properties": {"text": {"type": "string"}}}}
TOOLS = [{"type": "function", "function": ECHO}]
CALL = '<tool_call>\n{"name":"echo",  "arguments":{"text":"hi"}}\n</tool_call>'


def text_of(row, template="qwen2_5"):
    return tokenizer_for(template).decode(row.ids)


def test_a_history_that_grows_is_one_row_of_the_very_tokens_that_were_sampled():
    with scripted_server("hello there", "done") as server:
        first = ask(server.client(), messages_of("hello"))
        ask(server.client(), messages_of("hello", first.choices[0].message.content, "again"))
        (row,) = rows_of(server.turns())
    assert (first.choices[0].finish_reason, first.usage.completion_tokens) == ("stop", 12)
    assert len(row.sampled) == 12 + 5  # encoded anew, the words would be a token each
    assert [turn.seen for turn in server.turns()] == ["hello", "again"]


def test_a_rewritten_history_is_a_branch_and_an_old_one_can_be_taken_up_again():
    with scripted_server("hello there", "b", "c") as server:
        for messages in (
            messages_of("hello"),
            messages_of("hello", "a summary", "again"),
            messages_of("hello", "hello there", "again"),
        ):
            ask(server.client(), messages)
        first, second, third = rows_of(server.turns())
    assert "a summary" in text_of(second) and "hello there" not in text_of(second)
    assert third.ids[: len(first.ids)] == first.ids
    assert [len(row.sampled) for row in (first, second, third)] == [12, 2, 2]


@pytest.mark.parametrize(("template", "call"), [("qwen2_5", CALL), ("gemma3", "echo   hi")])
@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_call_goes_out_as_data_and_comes_back_as_its_own_tokens(template, call, stream):
    with scripted_server(call, "done", template=template) as server:
        if stream:
            chunks = list(ask(server.client("f"), messages_of("hello"), tools=TOOLS, stream=True))
            (made,) = (c for chunk in chunks for c in chunk.choices[0].delta.tool_calls or ())
        else:
            chunks = [ask(server.client("f"), messages_of("hello"), tools=TOOLS)]
            (made,) = chunks[0].choices[0].message.tool_calls
        result = {"role": "tool", "tool_call_id": made.id, "content": "hi!"}
        history = [
            *messages_of("hello"),
            {"role": "assistant", "content": None, "tool_calls": [made.to_dict()]},
            result,
        ]
        assert ask(server.client("f"), history, tools=TOOLS).choices[0].message.content == "done"
        (row,) = rows_of(server.turns("f"))
    assert (made.function.name, json.loads(made.function.arguments)) == ("echo", {"text": "hi"})
    assert chunks[-1].choices[0].finish_reason == "tool_calls"
    assert all(part in text_of(row, template) for part in (call, "hi!"))


def test_each_turn_keeps_its_own_reasoning_when_answers_repeat():
    with scripted_server("<think>first</think>look", "<think>second</think>look", "done") as server:
        for count in (1, 3, 5):
            ask(server.client(), messages_of(*["hello", "look", "again", "look", "again"][:count]))
        (row,) = rows_of(server.turns())
    assert text_of(row).count("first") == text_of(row).count("second") == 1


def test_a_bad_call_is_handed_on_as_text_and_marked():
    with scripted_server("<tool_call>{</tool_call>") as server:
        message = ask(server.client(), messages_of("hello"), tools=TOOLS).choices[0].message
        assert (message.tool_calls, server.turns()[0].malformation) == (None, "bad_json")
        assert "{" in message.content


@pytest.mark.parametrize(
    ("written", "options", "content", "trained"),
    [
        ("a naïve 🌳 grows, and grows on", {}, "a naïve 🌳 grows, and grows on", None),
        ("<think>hm, let me see</think>\nthe answer is this", {}, "the answer is this", None),
        (
            "so I look\nObservation: made up",
            {"stop": ["\nObservation:"]},
            "so I look",
            "so I look\nObservation:",
        ),
        ("a stray tag is only text</think>here", {}, "a stray tag is only text</think>here", None),
        ("a reply that is cut", {"max_tokens": 12}, "a reply that", "a reply that"),
    ],
)
def test_a_stream_adds_up_to_the_whole_reply(written, options, content, trained):
    with scripted_server(written) as server:
        whole = ask(server.client(), messages_of("hello"), **options)
        *chunks, last = ask(
            server.client(),
            messages_of("hello"),
            stream=True,
            stream_options={"include_usage": True},
            **options,
        )
        recorded = {tokenizer_for("qwen2_5").decode(turn.reply_ids) for turn in server.turns()}
    deltas = [chunk.choices[0].delta for chunk in chunks]
    parts = [delta.content for delta in deltas if delta.content]
    assert "".join(parts) == whole.choices[0].message.content == content and len(parts) > 1
    assert (last.usage, chunks[-1].choices[0].finish_reason) == (whole.usage, whole.choices[0].finish_reason)
    assert recorded == {trained or f"{written}<|im_end|>"}


def test_a_reply_that_its_client_gave_up_on_is_not_recorded():
    with scripted_server("done") as server:
        server.sampler.seconds = 1
        with pytest.raises(openai.APITimeoutError):
            ask(server.client(), messages_of("hello"), timeout=0.2)
        ask(server.client(), messages_of("hello"))
        assert len(server.turns()) == 1


def test_a_group_goes_on_without_an_abandoned_episode_and_a_lone_one_is_dropped():
    with scripted_server("done", algorithm__group_size=4, serve__expire_after=0.3) as server:
        lone = server.client(task="lone")
        ask(lone, messages_of("hello"))
        reward(lone, reward=1)
        time.sleep(0.3)
        for name in "abc":
            ask(server.client(name), messages_of("hello"))
        reward(server.client("d"), error="its sandbox never started")
        reward(server.client("a"), reward=True, shaping={"cost": -3})
        reward(server.client("c"), reward=0.5)
        reward(server.client("c"), reward=0.5)  # a retry
        batch = server.take()
        for name, message in [("a", "has had its reward"), ("b", "abandoned")]:
            with pytest.raises(openai.APIStatusError, match=message):
                reward(server.client(name), reward=0)
    assert [episode.reward for episode in batch.groups[0].episodes] == [-2, None, 0.5, None]
    assert batch.metrics["dropped/unscored"] == 1


@pytest.fixture(scope="module")
def strict_server():
    with scripted_server("done", serve__max_request_mb=0.2, harness__max_turns=10**6) as server:
        yield server


@pytest.mark.parametrize(
    ("path", "body", "status", "code"),
    [
        (CHAT, b"{", 400, "invalid_json"),
        (CHAT, b"\xff", 400, "invalid_json"),
        (CHAT, b"[" * 50_000, 400, "invalid_json"),
        (CHAT, b" " * 300_000, 413, "request_too_large"),
        (CHAT, [], 400, "invalid_value"),
        (CHAT, {"messages": []}, 400, "invalid_value"),
        (CHAT, {"messages": [{"role": "boss"}]}, 400, "invalid_value"),
        (CHAT, {"messages": messages_of([{"type": "image_url"}])}, 400, "invalid_value"),
        (CHAT, {"messages": messages_of("hi"), "n": 2}, 400, "invalid_value"),
        (CHAT, {"messages": messages_of("hi"), "tools": [{"function": {}}]}, 400, "invalid_value"),
        (CHAT, {"messages": messages_of("? " * 3000), "stream": True}, 400, "context_length_exceeded"),
        (CHAT, {"messages": messages_of("x" * 100_000)}, 400, "context_length_exceeded"),
        ("/tasks/t/episodes/e/v1/reward", {"reward": 7}, 400, "invalid_value"),
        ("/tasks/t/episodes/e/v1/reward", {"score": 1}, 400, "invalid_value"),
        ("/tasks/t/episodes/e/v1/reward", b'{"reward": NaN}', 400, "invalid_value"),
        ("/tasks/t/episodes/never/v1/reward", {"reward": 1}, 404, "unknown_episode"),
        ("/v1/embeddings", {}, 404, "unknown_url"),
        ("/v1/models", {}, 405, "unknown_url"),
    ],
    ids=lambda value: repr(value)[:40],
)
def test_a_malformed_request_gets_an_error_in_openais_shape(strict_server, path, body, status, code):
    answer = post(strict_server.url, path, body)
    assert (answer[0], answer[1]["error"]["code"]) == (status, code)
    assert answer[1]["error"].keys() == {"message", "type", "param", "code"}


def test_no_change_to_a_request_makes_the_server_fail(strict_server):
    rng = random.Random(0)
    junk = [None, True, -1, 1e308, "", "tool", "assistant", "<|im_end|>", [], {}, [{}], [1]]
    call = {"function": {"name": "echo", "arguments": "[1"}}
    history = [
        *messages_of("hi"),
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": "x"},
    ]
    whole = {
        "messages": history,
        "tools": TOOLS,
        "stop": "x",
        "max_tokens": 9,
        "tool_choice": "auto",
        "seed": 1,
    }

    def changed(value):
        if rng.random() < 0.2 or not (value and isinstance(value, dict | list)):
            return rng.choice(junk)
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        copy = value.copy()
        copy[key] = changed(value[key])
        return copy

    assert {post(strict_server.url, CHAT, changed(whole))[0] for _ in range(400)} == {200, 400}


def test_episodes_and_turns_have_limits():
    with scripted_server("done", serve__max_episodes=1, harness__max_turns=1) as server:
        ask(server.client(), messages_of("hello"))
        with pytest.raises(openai.BadRequestError, match="max_turns"):
            ask(server.client(), messages_of("hello"))
        with pytest.raises(openai.RateLimitError, match="max_episodes"):
            ask(server.client("f"), messages_of("hello"))


def test_a_key_is_checked_and_without_one_a_web_page_is_turned_away(strict_server):
    with scripted_server("done", key="open sesame") as server:
        assert server.plain.models.list().data[0].id == "tiny"
        with pytest.raises(openai.AuthenticationError):
            server.plain.with_options(api_key="open").models.list()
    for header in ({"Origin": "http://page.example"}, {"Host": "page.example"}):
        assert post(strict_server.url, CHAT, {"messages": messages_of("hi")}, **header)[0] == 403


def test_what_cannot_be_served_is_refused_before_a_model_loads(recipe, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for overrides, message in [
            ({"serve.host": "0.0.0.0"}, "serve.key_env"),
            ({"serve.key_env": "SAPWOOD_NO_SUCH_KEY"}, "is empty"),
            ({"serve.port": taken.getsockname()[1]}, "Cannot listen"),
            ({"algorithm.name": "dapo"}, "algorithm.plan=groups"),
        ]:
            with pytest.raises(InputError, match=message):
                serve(recipe, overrides=overrides | {"model.name": "absent"}, out=tmp_path / "run")
    with pytest.raises(InputError, match="Only `sapwood serve`"):
        train(recipe, overrides={"env.name": "none"}, out=tmp_path / "run")


@pytest.mark.integration
def test_256_episodes_at_once_are_all_trained_each_with_its_own_turns_and_reward(toy_model, tmp_path):
    async def agents(url):
        everyone_has_begun = asyncio.Barrier(256)
        transcripts = {}

        async def play(number):
            client = server.with_options(base_url=f"{url}/tasks/{number // 8}/episodes/{number}/v1")
            messages = messages_of(f"I am {number}")
            for turn in range(3):
                if number % 2:
                    chunks = await ask(client, messages, stream=True)
                    reply = "".join([chunk.choices[0].delta.content or "" async for chunk in chunks])
                else:
                    reply = (await ask(client, messages)).choices[0].message.content
                messages += [{"role": "assistant", "content": reply}, *messages_of(f"Still {number}")]
                if not turn:
                    await everyone_has_begun.wait()
            transcripts[number] = [message["content"] for message in messages[:-1]]
            await reward(client, reward=number / 256)

        async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as server:
            await ask(server, messages_of("A request must not end the run"), temperature=1e-40)
            await asyncio.gather(*map(play, range(256)))
        return transcripts

    settings = {
        "model.name": str(toy_model),
        "steps": 8,
        "algorithm.staleness": 8,
        "harness.max_turn_tokens": 4,
    }
    transcripts = serve_to(agents, "quickstart", tmp_path / "run", **settings)
    episodes = all_episodes(tmp_path / "run")
    assert sorted(int(episode.task.data["episode"]) for episode in episodes) == list(range(256))
    for episode in episodes:
        number = int(episode.task.data["episode"])
        assert [text for turn in episode.turns for text in (turn.seen, turn.reply)] == transcripts[number]
        assert (episode.reward, episode.task.id) == (number / 256, str(number // 8))
    assert len({(episode.group_id, episode.task.id) for episode in episodes}) == 32
    assert largest_gap(tmp_path / "run") < 1e-3


@pytest.mark.integration
def test_the_example_agents_train_one_run_across_a_resume(toy_model, tmp_path):
    def running(script):
        async def agent(url):
            process = await asyncio.create_subprocess_exec(sys.executable, EXAMPLE / script, url)
            assert await process.wait() == 0

        return agent

    algorithm = {"staleness": 0, "tasks_per_step": 1, "separate_channels": True}
    settings = {"model.name": str(toy_model), "model.lora_rank": 2, "algorithm": algorithm}
    settings["serve.linger"] = 4  # a busy machine takes a while to make the 100 requests of the last test
    for steps, script in [(2, "agents_sdk.py"), (4, "agent.py")]:
        serve_to(running(script), EXAMPLE / "recipe.toml", tmp_path / "run", True, steps=steps, **settings)
    lines = metrics_of(tmp_path / "run")
    assert [(line["episodes/count"], line["dropped/stale"]) for line in lines] == [(8, 0)] * 4
    assert "sapwood" not in "".join(line for line in (EXAMPLE / "agent.py").open() if "import" in line)
    with pytest.raises(InputError, match="outside agent"):
        confirm(tmp_path / "run")
