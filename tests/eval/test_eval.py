"""`sapwood eval`, mostly with a stand-in server as the model."""

import json
import re
import time
from dataclasses import replace

import pytest

from sapwood import InputError, RunError, Score, Task
from sapwood.eval.scores import compare
from sapwood.runs.records import read_episodes
from sapwood.train import evaluate, train
from tests.support.chat import ENVS, episode_of
from tests.support.files import sums, write_jsonl
from tests.support.runs import files_of, sapwood_here
from tests.support.server import Refusal, serving


def number(request):
    return int(re.search(r"\d+", request["messages"][-1]["content"])[0])


def solver(knows=lambda n, seed: True):
    def answer(request):
        n = number(request)
        return str(n + n * n if knows(n, request["seed"]) else 0)

    return answer


@pytest.fixture
def evaluated(tmp_path):
    write_jsonl(tmp_path / "t.jsonl", sums())
    (tmp_path / "r.toml").write_text("env = { name = 'qa', tasks = 't.jsonl' }\neval.split = 'all'")

    def run(server, **overrides):
        changes = {key.replace("__", "."): value for key, value in overrides.items()}
        model = {"model": {"name": "m", "url": server.url, "retries": 0}}
        return evaluate(tmp_path / "r.toml", overrides=model | changes, out=tmp_path / "out")

    return run


def test_the_metrics(evaluated, tmp_path):
    with serving(
        lambda request: "" if number(request) == 41 else solver(lambda n, _: n < 12)(request)
    ) as server:
        report = evaluated(server)
    assert (report.success, report.tasks, report.unanswered) == (0.25, 40, 1)
    assert (report.turns, report.tokens) == (1, 3)
    assert report.interval == pytest.approx((0.142, 0.402), abs=1e-3)
    assert {request["temperature"] for request in server.requests} == {0}
    assert json.loads((tmp_path / "out" / "eval.json").read_text())["harness"] == report.harness
    with pytest.raises(InputError, match="is not empty"):
        evaluated(server)


@pytest.mark.parametrize(
    ("ours", "theirs", "verdict"),
    [
        (lambda n, seed: n < 32, lambda n, seed: n < 32 and seed % 2, "sharpened"),
        (lambda n, seed: n < 22, lambda n, seed: seed % 2, "narrowed"),
        (lambda n, seed: n < 12, lambda n, seed: n < 32, "worse"),
        (lambda n, seed: seed % 2, lambda n, seed: (n + seed) % 4 < 2, "no_difference_shown"),
    ],
)
def test_a_comparisons_verdict(ours, theirs, verdict):
    def attempts(knows):
        return [
            replace(episode_of(0), task=Task(str(n), {}), score=Score(float(knows(n, seed))))
            for n in range(2, 42)
            for seed in range(6)
        ]

    assert compare(attempts(ours), attempts(theirs)).verdict == verdict


def test_two_models_are_compared_task_by_task(evaluated):
    with serving(solver(lambda n, _: n < 32)) as first, serving(solver(lambda n, _: n < 12)) as second:
        report = evaluated(first, eval__samples=6, eval__against={"name": "old", "url": second.url})
    comparison = report.comparison
    assert comparison.verdict == "widened" and list(comparison.pass_at_k) == [1, 2, 4, 6]
    assert comparison.success.mean == pytest.approx(report.success - report.against.success)
    assert len(comparison.only_model) == 20


def test_concurrency_is_bounded(evaluated):
    with serving(lambda _: time.sleep(0.03) or "0") as server:
        evaluated(server, model__concurrency=3)
    assert server.most_active == 3


def test_retry_after_is_honoured(evaluated):
    refusals = [Refusal(429, headers={"Retry-After": "1.5"})]
    with serving(lambda request: refusals.pop() if refusals else solver()(request)) as server:
        assert evaluated(server, model__retries=1, eval__tasks=1).success == 1
    assert server.times[1] - server.times[0] >= 1.5


def test_a_time_out_an_error_and_an_overflow_each_leave_one_episode_unscored(evaluated, tmp_path):
    trouble = {
        2: lambda: time.sleep(4),
        3: lambda: Refusal(500),
        4: lambda: Refusal(400, "maximum context length"),
    }
    with serving(lambda request: trouble.get(number(request), lambda: None)() or solver()(request)) as server:
        report = evaluated(server, model__timeout=3, model__concurrency=4, rollout__retries=0)
    assert (report.success, report.unscored) == (1, 3)
    failures = [episode.failure.part for episode in read_episodes(tmp_path / "out/episodes/model.jsonl")[:3]]
    assert failures == ["model", "model", "tasks"]


def test_a_lasting_outage_stops_it_early_and_the_key_is_never_stored(evaluated, tmp_path, monkeypatch):
    monkeypatch.setenv("MY_KEY", "k-12345")
    with (
        serving(lambda _: Refusal(401, "bad key k-12345")) as server,
        pytest.raises(RunError, match="<hidden>"),
    ):
        evaluated(server, model__key_env="MY_KEY", eval__samples=50, rollout__concurrency=8)
    assert set(server.keys) == {"Bearer k-12345"} and len(server.keys) < 200
    stored = files_of(tmp_path / "out")
    assert "episodes/model-unfinished.jsonl" in stored and b"k-12345" not in b"".join(stored.values())


def test_no_key_is_sent_unless_the_recipe_names_it(evaluated, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "k-12345")
    with serving(solver()) as server:
        evaluated(server, eval__tasks=1)
    assert server.keys == ["Bearer none"]


def test_a_server_that_is_down_is_bad_input(evaluated, tmp_path):
    with serving(solver()) as server:
        pass
    with pytest.raises(InputError, match="Check that the server is up"):
        evaluated(server)
    assert not (tmp_path / "out").exists()


def calling(request):
    """A mistake, two calls at once, and the end."""
    calls = [[("echo", "{")], [("echo", '{"text": "a"}'), ("echo", '{"text": "b"}')], [("done", "")]]
    turn = sum(message["role"] == "assistant" for message in request["messages"])
    made = [{"id": "x", "type": "function", "function": {"name": n, "arguments": a}} for n, a in calls[turn]]
    return {"content": None, "tool_calls": made}


def test_tool_calls_through_an_endpoint_become_demonstrations(tmp_path):
    overrides = {
        "env.name": f"{ENVS}:Tools",
        "eval": {"split": "train", "samples": 2, "demonstrations": True},
    }
    with serving(calling) as server:
        overrides["model"] = {"name": "m", "url": server.url}
        report = evaluate("math", overrides=overrides, out=tmp_path)
    assert (report.success, report.demonstrations) == (1, 8)
    messages = json.loads((tmp_path / "demonstrations.jsonl").read_text().splitlines()[0])["messages"]
    assert [message.get("weight") for message in messages if message["role"] == "assistant"] == [0, 1, 1]
    assert [call["id"] for call in messages[4]["tool_calls"]] == [m["tool_call_id"] for m in messages[5:7]]
    without_weights = [{k: v for k, v in message.items() if k != "weight"} for message in messages[:-1]]
    assert without_weights == server.requests[-1]["messages"]


def test_a_server_that_drops_tools_gets_the_line_format(tmp_path):
    with serving(lambda _: "done", shows_tools=False) as server:
        overrides = {"env.name": f"{ENVS}:Tools", "model": {"name": "m", "url": server.url}}
        assert evaluate("math", overrides=overrides, out=tmp_path).success == 1
    assert "echo TEXT: Say it back." in server.requests[0]["messages"][0]["content"]


def test_what_needs_tokens_is_refused_for_an_endpoint(tmp_path):
    endpoint = {"model.url": "http://127.0.0.1:1/v1"}
    with pytest.raises(InputError, match="not trained"):
        train("quickstart", overrides=endpoint, out=tmp_path)
    with pytest.raises(InputError, match="allowed_actions works on tokens"):
        evaluate("babyai", overrides=endpoint, out=tmp_path)


def test_local_models_agree_with_training_and_the_harness_has_a_hash(recipe, toy_model, tmp_path):
    summary = train(recipe, out=tmp_path / "run")
    both = {"model.name": summary.model, "eval.against": str(toy_model)}
    report = evaluate(recipe, overrides=both, out=tmp_path / "both")
    assert (report.success, report.against.success) == (summary.after.success, summary.before.success)
    other = evaluate(recipe, overrides={"harness.instructions": "Be long."}, out=tmp_path / "other")
    assert report.harness == report.against.harness != other.harness


def test_the_command_shows_the_curves(recipe, toy_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    done = sapwood_here("eval", recipe, "--set", "eval.samples=4", "--set", f"eval.against={toy_model}")
    assert "pass@4    +0.00" in done.stdout and "No difference is shown." in done.stdout
    assert (tmp_path / "runs" / "toy-eval" / "eval.json").exists()
