"""Against a real `transformers serve`."""

import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from sapwood import RunError
from sapwood.runs.records import read_episodes
from sapwood.train import evaluate

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module")
def url(toy_model, tmp_path_factory):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = free.getsockname()
    command = [Path(sys.executable).with_name("transformers"), "serve", toy_model, "--device", "cpu"]
    command += ["--dtype", "float32", "--host", address[0], "--port", str(address[1])]
    log = tmp_path_factory.mktemp("server") / "log"
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as server:
        try:
            deadline = time.monotonic() + 120
            while True:
                with socket.socket() as probe:
                    if not probe.connect_ex(address):
                        break
                assert server.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.2)
            yield "http://{}:{}/v1".format(*address)
        finally:
            server.kill()


def test_a_served_model_replies_as_it_does_in_process(recipe, toy_model, url, tmp_path):
    overrides = {"eval.against": {"name": str(toy_model), "url": url}, "harness.max_turns": 1}
    report = evaluate(recipe, overrides=overrides, out=tmp_path / "out")
    local, served = (read_episodes(tmp_path / f"out/episodes/{name}.jsonl") for name in ("model", "against"))
    assert [episode.turns[0].reply for episode in local] == [episode.turns[0].reply for episode in served]
    assert (report.against.unscored, report.against.tokens) == (0, report.tokens)


def test_it_takes_our_tools_and_worked_examples(toy_model, url, tmp_path):
    overrides = {
        "model": {"name": str(toy_model), "url": url},
        "harness.tool_format": "hermes",
        "eval.tasks": 2,
    }
    report = evaluate("quickstart", overrides=overrides, out=tmp_path)
    assert (report.unscored, report.episodes) == (0, 2)


def test_its_refusal_of_a_long_prompt_is_understood(recipe, toy_model, url, tmp_path):
    overrides = {"model.name": str(toy_model), "model.url": url, "harness.instructions": "hello " * 3000}
    with pytest.raises(RunError, match="the prompt alone fills the context"):
        evaluate(recipe, overrides=overrides, out=tmp_path / "out")


def test_it_really_samples(recipe, toy_model, url, tmp_path):
    overrides = {"model.name": str(toy_model), "model.url": url, "eval": {"tasks": 1, "samples": 4}}
    evaluate(recipe, overrides=overrides, out=tmp_path / "out")
    assert (
        len({episode.turns[0].reply for episode in read_episodes(tmp_path / "out/episodes/model.jsonl")}) > 1
    )
