"""Servers of the real OpenEnv, among them the one that `openenv init` writes."""

import socket

import pytest
from websockets.sync.client import connect

from sapwood import InputError, ToolCall
from sapwood.adapters.openenv import OpenEnv, server
from sapwood.runs.folder import RunFolder
from sapwood.train import check, evaluate
from tests.support.chat import play_moves
from tests.support.files import write_jsonl
from tests.support.peers import from_the_docs, openenv_server
from tests.support.server import serving


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    with openenv_server(tmp_path_factory.mktemp("openenv")) as url:
        yield url


def test_an_action_of_one_text_is_the_reply_and_rewards_add_up(url):
    played = play_moves("openenv", ["hey", " hello\n"], env__url=f"{url}/echo/", env__show=["echoed_message"])
    assert played.opening[0].text == "Echo environment ready!"
    assert [exchange.results for exchange in played.exchanges] == [("hey",), ("hello",)]
    assert played.score.success == pytest.approx(0.8) and not played.score.shaping


def test_episodes_take_turns_at_a_server_with_one_place(url, tmp_path):
    settings = {"env.name": "openenv", "env.url": f"{url}/echo", "env.size": 40, "rollout.retries": 0}
    with serving(lambda request: "x") as seen:
        evaluate("quickstart", overrides=settings | {"model": {"name": "m", "url": seen.url}}, out=tmp_path)
    scores = [episode.score.success for episode in RunFolder(tmp_path).episodes("model")]
    assert scores == [pytest.approx(0.4)] * 8 and seen.most_active == 1


def test_check_does_not_wait_for_a_place_that_it_holds_itself(url, tmp_path):
    settings = {"env.url": f"{url}/echo", "check.tasks": 2}
    assert check(from_the_docs("echo.toml", tmp_path), overrides=settings).empty_success == 0


def test_a_server_that_others_fill_is_an_outage(url, monkeypatch):
    assert play_moves("openenv", [], env__url=f"{url}/echo").score
    monkeypatch.setattr(server, "FULL_SECONDS", 0.3)
    with connect(f"ws{url.removeprefix('http')}/echo/ws") as other:
        other.send('{"type": "reset"}')
        assert "ready" in other.recv()
        assert "max_concurrent_envs" in play_moves("openenv", [], env__url=f"{url}/echo").failure.summary


def test_another_action_is_a_tool_and_the_tasks_are_the_servers(url):
    env = OpenEnv(f"{url}/line", size=3)
    assert [(tool.name, list(tool.parameters), tool.optional) for tool in env.tools] == [
        ("act", ["side", "steps"], ["steps"])
    ]
    assert [task.split for task in env.tasks()] == ["train"] * 3 + ["test"] * 2
    played = play_moves(
        "openenv", ["act up", "act left", "act right 13"], 5, env__url=f"{url}/line", env__full_reward=3
    )
    assert played.opening[0].text == '{"at": 0, "goal": 12}' and played.done
    assert [exchange.status for exchange in played.exchanges] == ["invalid", "ok", "ok"]
    assert "side: Input should be 'left' or 'right'" in played.exchanges[0].results[0]
    assert (played.score.success, played.score.shaping) == (0.5, {"reward": 1.0})


def test_an_exception_in_the_server_leaves_the_episode_unscored(url):
    played = play_moves("openenv", ["act left 100"], env__url=f"{url}/line")
    assert played.score is None and "the floor gave way" in played.failure.summary


def test_a_task_file_gives_the_arguments_of_reset_and_references(url, tmp_path):
    rows = [{"goal": goal, "reference": [f"act right {goal}"]} for goal in range(20, 30)]
    tasks = str(write_jsonl(tmp_path / "goals.jsonl", rows))
    report = check(
        "quickstart", overrides={"env.name": "openenv", "env.url": f"{url}/line", "env.tasks": tasks}
    )
    assert (report.reference_success, report.empty_success, report.ok) == (1, 0, True)


def test_an_mcp_environments_tools_are_the_models(url):
    moves = [ToolCall("dial", {"number": number}) for number in (0, 5, 3)]
    played = play_moves("openenv", moves, env__url=f"{url}/safe")
    assert played.opening[0].text == "Open the safe." and played.solved
    assert [exchange.status for exchange in played.exchanges] == ["tool_error", "ok", "ok"]
    assert [exchange.results for exchange in played.exchanges[1:]] == [("Shut.",), ("Open.",)]
    given_up = play_moves("openenv", ["I cannot."], env__url=f"{url}/safe")
    assert given_up.done and given_up.score.success == 0


def test_bad_options_are_named(url):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        for options, message in [
            ({"url": f"http://127.0.0.1:{unused.getsockname()[1]}"}, "refused. Start the OpenEnv server"),
            ({"url": url}, "is no OpenEnv server"),
            ({"url": f"{url}/echo?key=1"}, "no key in it"),
            ({"url": f"{url}/line", "show": ["gaol"]}, "Did you mean goal"),
        ]:
            with pytest.raises(InputError, match=message):
                OpenEnv(**options)
