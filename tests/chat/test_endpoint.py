"""What an endpoint's finish reason, refusal or error means for the episode."""

import pytest

from sapwood import InputError, RunError
from sapwood.chat import retries
from sapwood.chat.response_cache import ResponseCache
from sapwood.envs.simulated_user import user_reply
from sapwood.runs.records import read_episodes
from sapwood.train import evaluate
from sapwood.verifiers import judge
from tests.support.chat import ENVS
from tests.support.files import write_jsonl
from tests.support.server import Refusal, serving, with_endpoint

REFUSAL = {"content": None, "refusal": "I cannot help."}
ALL_REASONING = {"content": None, "reasoning_content": "Hm", "finish_reason": "length"}
FILTERED = {"content": None, "finish_reason": "content_filter"}


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(retries, "FIRST_PAUSE_SECONDS", 0)


def evaluated(tmp_path, answer_to_second):
    """Of two tasks, the first is always answered right."""
    write_jsonl(tmp_path / "t.jsonl", [{"question": f"Say {n}", "answer": str(n)} for n in (1, 2)])
    (tmp_path / "r.toml").write_text("env = { name = 'qa', tasks = 't.jsonl' }\neval.split = 'all'")

    def answer(request):
        return "1" if "Say 1" in request["messages"][-1]["content"] else answer_to_second()

    with serving(answer) as server:
        model = {"name": "m", "url": server.url, "retries": 1}
        report = evaluate(tmp_path / "r.toml", overrides={"model": model}, out=tmp_path / "out")
    (file,) = (tmp_path / "out" / "episodes").iterdir()
    (second,) = (episode for episode in read_episodes(file) if not episode.solved)
    return report, second


@pytest.mark.parametrize("reason", ["abort", "error", "insufficient_system_resource", "content_filter"])
def test_a_reply_that_the_server_ended_is_unscored(tmp_path, reason):
    report, episode = evaluated(tmp_path, lambda: {"content": "Let me", "finish_reason": reason})
    assert (report.success, report.unscored, episode.failure.part) == (1, 1, "model")
    assert reason in episode.failure.summary


@pytest.mark.parametrize(
    ("message", "reply", "ending"),
    [
        (REFUSAL, "I cannot help.", "done"),
        (ALL_REASONING, "<think>Hm", "token_cap"),
        ({"content": "7 7 7", "finish_reason": "repetition"}, "7 7 7", "token_cap"),
        ({"content": "7", "finish_reason": "eos_token"}, "7", "done"),
        ({"content": "7", "finish_reason": None}, "7", "done"),
    ],
)
def test_what_the_model_itself_did_is_scored(tmp_path, message, reply, ending):
    report, episode = evaluated(tmp_path, lambda: message)
    assert (report.success, report.unscored) == (0.5, 0)
    assert (episode.turns[0].reply, episode.ending) == (reply, ending)


def test_a_broken_reply_is_asked_for_again_and_paid_for_but_not_stored(tmp_path):
    replies = [{"content": "Let me", "finish_reason": "abort"}, "whole"]
    with serving(lambda _: replies.pop(0)) as server:
        for _ in range(2):  # the second time from the file alone
            with ResponseCache(tmp_path / "calls", None).activated() as cache:
                assert with_endpoint(server, lambda model: model.ask("Go")) == "whole"
            assert (len(server.requests), cache.spent) == (2, pytest.approx(2 * (10 + 3)))


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (REFUSAL, "refused.*I cannot help"),
        (ALL_REASONING, "tokens on reasoning"),
        (FILTERED, "content filter"),
    ],
)
@pytest.mark.parametrize(
    "work",
    [
        lambda model: judge(model, ["It is right."], task="Add.", reply="3"),
        lambda model: user_reply(model, "You are a guest.", ["Welcome"], 0),
    ],
    ids=["judge", "user"],
)
def test_a_helper_without_an_answer_says_why(message, cause, work):
    with serving(lambda _: message) as server, pytest.raises(RunError, match=cause):
        with_endpoint(server, work)


def with_tools(tmp_path, status):
    def greet(request):
        return Refusal(status, "not with tools") if "tools" in request else "Hi"

    with serving(lambda _: "done", greet=greet) as server:
        overrides = {"env.name": f"{ENVS}:Tools", "model": {"name": "m", "url": server.url, "retries": 0}}
        evaluate("math", overrides=overrides, out=tmp_path)
    return server


@pytest.mark.parametrize("status", [400, 422])
def test_a_server_that_rejects_tools_gets_the_line_format_and_is_quoted(tmp_path, caplog, status):
    assert "tools" not in with_tools(tmp_path, status).requests[0]
    assert "line format" in caplog.text and "not with tools" in caplog.text


@pytest.mark.parametrize("status", [401, 429, 500, 503])
def test_an_outage_does_not_choose_the_tool_format(tmp_path, status):
    with pytest.raises(RunError, match=f"status {status}"):
        with_tools(tmp_path, status)


def test_only_a_rejection_drops_the_field_that_makes_a_server_sample():
    async def prepared_and_asked(model):
        await model.prepare()
        await model.ask("Go")

    def greeting(status):
        refusal = Refusal(status, headers={"Retry-After-Ms": "1"})
        return lambda request: refusal if "generation_config" in request else "Hi"

    with serving(lambda _: "ok", greet=greeting(400)) as server:
        with_endpoint(server, prepared_and_asked)
    assert "generation_config" not in server.requests[0]
    with serving(lambda _: "ok", greet=greeting(429)) as server, pytest.raises(InputError, match="429"):
        with_endpoint(server, prepared_and_asked)


def test_a_filtered_episode_gets_no_second_chance(tmp_path):
    replies = [FILTERED, "2"]
    report, _ = evaluated(tmp_path, lambda: replies.pop(0))
    assert (report.unscored, replies) == (1, ["2"])
