"""Hosted models' own rules. Each stand-in refuses what its maker refuses, with that maker's kind of error."""

import asyncio
import itertools
import json
import time
from email.utils import formatdate

import pytest

from sapwood import InputError, RunError
from sapwood.chat import retries
from sapwood.chat.endpoint_errors import ContextTooLong, Filtered, retry_after
from sapwood.chat.response_cache import ResponseCache
from sapwood.config.loader import load_recipe
from sapwood.envs.simulated_user import user_reply
from sapwood.train import evaluate
from sapwood.verifiers import judge
from tests.support.chat import ENVS
from tests.support.server import Quiet, Refusal, Seen, on_loopback, serving, with_endpoint

THOUGHT = 1500  # tokens, which is more than a judge's cap
SAMPLING = {"seed", "temperature", "top_p"}


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(retries, "FIRST_PAUSE_SECONDS", 0.001)


def unsupported(param, message):
    return Refusal(400, message, fields={"type": "invalid_request_error", "param": param})


def openai_reasoner(request):
    if "max_tokens" in request:
        return unsupported(
            "max_tokens", "'max_tokens' is not supported. Use 'max_completion_tokens' instead."
        )
    if request.get("temperature", 1) != 1:
        return unsupported("temperature", "Unsupported value: only the default (1) is supported.")
    if "top_p" in request:
        return unsupported("top_p", "Unsupported parameter: 'top_p'.")
    if "generation_config" in request:
        return unsupported("generation_config", "Unknown parameter.")
    cap = request["max_completion_tokens"]
    if cap < 32:
        return Refusal(400, "Could not finish because max_tokens or model output limit was reached.")
    usage = {"completion_tokens_details": {"reasoning_tokens": min(cap, THOUGHT)}}
    return {"usage": usage} | ({"content": "1. yes"} if cap > THOUGHT else {"finish_reason": "length"})


def claude(request):
    if {"temperature", "top_p"} <= request.keys():
        return Refusal(400, "`temperature` and `top_p` cannot both be specified for this model.")
    return "1. yes"


def gemini(request):
    for name in request.keys() & {"seed", "generation_config"}:
        return Refusal(400, f'Invalid JSON payload received. Unknown name "{name}": Cannot find field.')
    spent = min(request["max_tokens"], THOUGHT)
    if spent < THOUGHT:
        return {"content": "1.", "finish_reason": "length", "usage": {"total_tokens": 13 + spent}}
    return {"content": "1. yes", "usage": {"total_tokens": 13 + spent}}


def mistral(request):
    for name in request.keys() & {"seed", "generation_config"}:
        return Refusal(422, fields={"detail": [{"type": "extra_forbidden", "loc": ["body", name]}]})
    thinking = {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}
    return {"content": [thinking, {"type": "text", "text": "1. yes"}]}


def small_context(refusal):
    def answer(request):
        cap = request.get("max_tokens") or request["max_completion_tokens"]
        if cap > 4000:
            return Refusal(400, refusal)
        if cap < THOUGHT:
            return {"content": "<think>Hm", "finish_reason": "length"}
        return "<think>Hm.</think>1. yes"

    return answer


async def judged(model):
    return await judge(model, ["It is right."], task="Add.", reply="3")


@pytest.mark.parametrize(
    ("maker", "kept"),
    [
        (openai_reasoner, {"seed"}),
        (claude, {"seed", "temperature"}),
        (gemini, {"temperature", "top_p"}),
        (mistral, {"temperature", "top_p"}),
        (small_context("This model's maximum context length is 4096 tokens."), SAMPLING),
        (small_context("max_tokens=9216 cannot be greater than max_model_len=4096."), SAMPLING),
        (small_context("max_completion_tokens is too large: 9216."), SAMPLING),
    ],
)
def test_it_judges_and_plays_a_user_and_loses_only_the_fields_that_it_refuses(maker, kept):
    async def work(model):
        await model.prepare()
        return await judged(model), await user_reply(model, "You are a guest.", ["Welcome"], 0)

    with serving(maker, greet=maker) as server:
        score, said = with_endpoint(server, work)
    assert (score.success, said) == (1, "1. yes")
    assert server.requests[-1].keys() & SAMPLING == kept


def test_a_refusal_is_announced_once_and_costs_no_request_again(caplog):
    async def work(model):
        await model.ask("Go")
        learnt_after = len(server.requests)
        await model.ask("On")
        await model.ask("On", temperature=1)
        return server.requests[learnt_after:]

    with serving(openai_reasoner) as server:
        later = with_endpoint(server, work)
    assert [request.get("temperature") for request in later] == [None, 1]
    assert caplog.text.count("does not take temperature=0") == 1


def test_an_error_that_only_quotes_a_field_does_not_remove_it():
    def answer(request):
        return Refusal(422, f"bad message in {request}") if "Bad" in str(request) else "ok"

    async def work(model):
        with pytest.raises(RunError, match="bad message"):
            await model.ask("Bad")
        await model.ask("Good")

    with serving(answer) as server:
        with_endpoint(server, work)
    assert server.requests[-1].keys() >= {"seed", "temperature", "top_p"}


def test_a_resume_finds_its_answers_and_hidden_reasoning_is_paid_for(tmp_path):
    with serving(gemini) as server:
        for _ in range(2):
            with ResponseCache(tmp_path / "calls", None).activated() as cache:
                assert with_endpoint(server, judged).success == 1
            assert (len(server.requests), cache.spent) == (3, pytest.approx(2 * 13 + 1024 + THOUGHT))


def test_too_little_room_to_reason_names_the_key():
    with serving(openai_reasoner) as server, pytest.raises(RunError, match=r"1124 tokens.*reasoning_tokens"):
        with_endpoint(server, judged, reasoning_tokens=100)


def test_extra_body_is_sent_and_is_blamed_when_refused():
    with serving(lambda _: "ok") as server:
        with_endpoint(
            server, lambda model: model.ask("Go"), extra_body={"reasoning_effort": "low", "top_p": 0.9}
        )
    assert server.requests[0].items() >= {"reasoning_effort": "low", "top_p": 0.9}.items()
    with (
        serving(None, greet=lambda _: unsupported("effort", "Unknown parameter.")) as server,
        pytest.raises(InputError, match="extra_body: effort"),
    ):
        with_endpoint(server, lambda model: model.prepare(), extra_body={"effort": "low"})
    with pytest.raises(InputError, match="cannot hold stream"):
        load_recipe("math", {"model.url": server.url, "model.extra_body.stream": True})


@pytest.mark.parametrize(
    ("refusal", "kind", "words"),
    [
        (Refusal(400, fields={"param": "prompt", "code": "content_filter"}), Filtered, "content_filter"),
        (Refusal(400, fields={"code": "invalid_prompt"}), Filtered, "invalid_prompt"),
        (Refusal(403, "This model requires moderation, and your input was flagged"), Filtered, "flagged"),
        (Refusal(400, "prompt is too long: 210000 tokens > 200000 maximum"), ContextTooLong, "too long"),
        (Refusal(429, fields={"code": "insufficient_quota"}), RunError, "Add credit"),
        (Refusal(402, "Insufficient Balance"), RunError, "Add credit"),
        (Refusal(429, "Request too large for m on tokens per min (TPM)"), RunError, "too large"),
        (Refusal(429, headers={"Retry-After": "86400"}), RunError, "rate_limit_wait"),
    ],
)
def test_what_waiting_cannot_mend_is_not_sent_again(refusal, kind, words):
    with serving(lambda _: refusal) as server, pytest.raises(kind, match=words):
        with_endpoint(server, lambda model: model.ask("Go"), retries=4, rate_limit_wait=300)
    assert len(server.requests) == 1


def test_a_rate_limit_uses_no_retry_and_no_money_and_ends_at_its_own_limit(tmp_path):
    answers = [Refusal(429)] * 5 + [Refusal(529, "Overloaded"), "ok"]
    with (
        serving(lambda _: answers.pop(0)) as server,
        ResponseCache(tmp_path / "c", None).activated() as cache,
    ):
        assert with_endpoint(server, lambda model: model.ask("Go"), retries=1, rate_limit_wait=300) == "ok"
    assert cache.spent == pytest.approx(13)
    with serving(lambda _: Refusal(429)) as server, pytest.raises(RunError, match="concurrency"):
        with_endpoint(server, lambda model: model.ask("Go"), rate_limit_wait=0.02)
    assert len(server.requests) == 5  # after 1, 2, 4 and 8 milliseconds


def test_a_rate_limit_holds_back_the_requests_that_have_not_met_it():
    answers = itertools.chain([Refusal(429, headers={"Retry-After-Ms": "200"})], itertools.repeat("ok"))

    async def work(model):
        return await asyncio.gather(*(model.ask(f"Go {n}") for n in range(3)))

    with serving(lambda _: next(answers)) as server:
        assert with_endpoint(server, work, concurrency=1, rate_limit_wait=300) == ["ok"] * 3
    assert server.times[1] - server.times[0] >= 0.2


def test_every_form_of_retry_after_is_read():
    assert retry_after({"retry-after": "2", "retry-after-ms": "1500"}, "") == 1.5
    assert 20 < retry_after({"retry-after": formatdate(time.time() + 30, usegmt=True)}, "") <= 30
    assert retry_after({}, str([{"error": {"details": [{"retryDelay": "37s"}]}}])) == 37
    assert [retry_after({"retry-after": text}, "") for text in ("soon", "-1", "nan", "inf")] == [0] * 4


@pytest.mark.parametrize(("earlier_reasoning", "reasoning"), [("template", "Hm."), ("drop", "")])
def test_a_call_goes_back_with_its_reasoning_and_signature(tmp_path, earlier_reasoning, reasoning):
    signature = {"google": {"thought_signature": "c2lnbmVk"}}
    details = [{"type": "reasoning.encrypted", "data": "abc"}]

    def answer(request):
        if request["messages"][-1]["role"] == "tool":
            return "done"
        function = {"name": "echo", "arguments": '{"text": "a"}'}
        call = {"id": "x", "type": "function", "function": function, "extra_content": signature}
        return {"tool_calls": [call], "reasoning_content": "Hm.", "reasoning_details": details}

    with serving(answer) as server:
        model = {"name": "m", "url": server.url, "extra_body": {"api_key": "sk-4f9Qx7LmZ2pR8vT1"}}
        keys = {"env.name": f"{ENVS}:Tools", "model": model, "harness.earlier_reasoning": earlier_reasoning}
        evaluate("math", overrides=keys, out=tmp_path)
    past = next(sent["messages"][-2] for sent in server.requests if sent["messages"][-1]["role"] == "tool")
    assert (past["reasoning_content"], past["reasoning_details"]) == (reasoning, details)
    assert past["tool_calls"][0]["extra_content"] == signature
    assert "4f9Qx7" not in (tmp_path / "recipe.yaml").read_text()


def noting_headers(seen):
    class Handler(Quiet):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            seen.append(str(self.headers))
            choice = {"message": {"role": "assistant", "content": "ok"}, "finish_reason": "stop"}
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [choice]}).encode())

    return Handler


def test_a_local_server_is_reached_without_a_proxy_and_without_what_is_meant_for_openai(monkeypatch):
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "Authorization: Bearer made-up-1\nX-Gateway-Key: made-up-2")
    monkeypatch.setenv("OPENAI_ORG_ID", "made-up-3")
    monkeypatch.setenv("OPENAI_PROJECT_ID", "made-up-4")
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    at_proxy = []
    at_server = []
    with on_loopback(noting_headers(at_proxy)) as proxy, on_loopback(noting_headers(at_server)) as url:
        monkeypatch.setenv("http_proxy", proxy)
        assert with_endpoint(Seen(url=f"{url}/v1"), lambda model: model.ask("Go")) == "ok"
    assert not at_proxy and "made-up" not in at_server[0]
