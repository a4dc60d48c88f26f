"""Tasksets, in the real `verifiers` 0.4."""

import json
import subprocess
import tomllib
from pathlib import Path

import pytest

from sapwood.adapters.verifiers import process
from tests.support.chat import play_moves
from tests.support.peers import FILES, from_the_docs, python_with
from tests.support.server import serving

pytestmark = pytest.mark.integration


def test_another_model_plays_the_packages_own_simulated_user(tmp_path, monkeypatch):
    monkeypatch.chdir(from_the_docs("opposites.py", tmp_path).parent)
    options = tomllib.loads(from_the_docs("opposites.toml", tmp_path).read_text())["env"]
    user_replies = iter(["Hi.", "Hot?", "Go on.", "###DONE###"])  # the first, while its tools are listed
    with serving(lambda request: next(user_replies)) as seen:
        user = {
            "model": "customer",
            "client": {"type": "eval", "base_url": seen.url, "api_key_var": "NO_KEY"},
        }
        options |= {"python": python_with("mcp2"), "config": {"id": "user-sim", "user": user}}
        played = play_moves("verifiers", ["", "Cold."], **{f"env.{k}": v for k, v in options.items()})
    assert (played.opening[-1].text, played.exchanges[0].results) == ("Hot?", ("Go on.",))
    assert played.solved and {request["model"] for request in seen.requests} == {"customer"}


REFUSALS = """
import json, sys
sys.path.append(sys.argv[1])
from sapwood_guest import tasksets, wire
for name, config in json.load(sys.stdin):
    try:
        print(len(tasksets.TasksetEnv(wire.GuestRequest(name, config, None, "")).tasks), "tasks")
    except Exception as error:
        print(wire.describe_error(error))
"""


def test_what_cannot_be_played_is_refused_with_its_fix():
    """In one process, as each would take seconds to import the package."""
    runs = {"taskset": {"task": {"rewards": {"ran": {"fn": "colours:ran"}}}}}
    cases = [
        ("classic_envs", {}, "it needs verifiers 0.3"),
        ("colours", {"taskset": {"shade": 1}}, "env.config.taskset.shade: Extra inputs"),
        ("colours", {"id": "user-sim"}, "exactly one of its agents (assistant, user)"),
        ("colours", {"agent": {"harness": {"id": "bash"}}}, "needs the harness bash"),
        ("colours", {"agent": {"runtime": {"type": "docker"}}}, "needs a docker runtime"),
        ("colours", runs, "set env.config.agent.runtime.type=subprocess"),
        ("colours", runs | {"agent": {"runtime": {"type": "subprocess"}}}, "3 tasks"),
    ]
    command = [python_with("mcp2"), "-c", REFUSALS, Path(process.__file__).parent]
    lines = subprocess.check_output(
        command, input=json.dumps([case[:2] for case in cases]), cwd=FILES, text=True
    )
    for (*_, message), line in zip(cases, lines.splitlines(), strict=True):
        assert message in line
