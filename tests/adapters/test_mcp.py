"""Real MCP servers, started by a command or behind a URL."""

import socket
import subprocess
import sys

import pytest

from sapwood import InputError, ToolCall
from sapwood.adapters.mcp import Mcp
from tests.support.chat import ENVS, play_moves
from tests.support.files import write_jsonl

COUNTER = [sys.executable, str(ENVS.with_name("mcp_server.py"))]


@pytest.fixture
def counting(tmp_path, monkeypatch):
    monkeypatch.setenv("SHOWN", "yes")
    monkeypatch.setenv("HIDDEN", "no")
    tasks = write_jsonl(tmp_path / "t.jsonl", [{"question": "Count to 6.", "target": 6, "answer": "six"}])
    return {"env__command": COUNTER, "env__tasks": str(tasks), "env__variables": ["SHOWN"]}


def test_an_mcp_server_is_new_in_each_episode_and_can_score_its_own_state(counting):
    moves = [ToolCall("add", {"step": {"by": 2}, "times": 3}), "variable SHOWN", "variable HIDDEN", "done"]
    played = play_moves("mcp", moves, env__score_tool="score", **counting)
    assert [exchange.results[0] for exchange in played.exchanges[:2]] == ["6", "yes"] and played.solved
    assert played.exchanges[2].status == "tool_error"
    again = play_moves("mcp", ['add {"by":1}', "crash", "done"], env__score_tool="score", **counting)
    assert again.exchanges[0].results == ("1",)
    assert again.score is None and again.failure.part == "state"  # a server that dies is no failed episode
    add, *others = Mcp(COUNTER, variables=["SHOWN"], score_tool="score").tools
    assert add.parameters["step"]["properties"] == {"by": {"type": "integer"}} and add.optional == ["times"]
    assert [tool.name for tool in others] == ["variable", "crash"] and not add.irreversible


def test_an_mcp_server_behind_a_url_is_shared_and_so_its_writes_are_irreversible(counting):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with subprocess.Popen(
        [*COUNTER, str(port)], stderr=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True
    ) as server:
        try:
            assert any("running on" in line for line in server.stderr)
            url = f"http://127.0.0.1:{port}/mcp"
            options = {"env__url": url, "env__tasks": counting["env__tasks"]}
            games = [play_moves("mcp", ['add {"by":1}', answer], **options) for answer in ("Six.", "five")]
        finally:
            server.kill()
    assert [(game.exchanges[0].results, game.solved) for game in games] == [(("1",), True), (("2",), False)]
    assert [tool.irreversible for tool in Mcp(url=url, only=["add", "variable"]).tools] == [True, False]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either env.command"),
        ({"url": "http://me:key@localhost/mcp"}, "no key in it"),
        ({"command": ["no-such-program"]}, "Cannot list the tools.*no-such-program.*Check env.command"),
        ({"command": [sys.executable, "-c", "raise SystemExit('no database')"]}, "failed: no database"),
        ({"command": COUNTER, "variables": ["NOT_SET_HERE"]}, "NOT_SET_HERE, which is not set"),
        ({"command": COUNTER, "variables": ["SHOWN"], "only": ["ad"]}, "Did you mean add"),
    ],
)
def test_a_faulty_mcp_server_is_named(counting, options, message):
    with pytest.raises(InputError, match=message):
        Mcp(**options)
