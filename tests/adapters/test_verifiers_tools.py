"""A taskset with a tool server, in the real `verifiers` 0.4."""

import gc

import psutil
import pytest

from sapwood.adapters.verifiers import Verifiers
from tests.support.chat import play_moves
from tests.support.peers import FILES, python_with

pytestmark = pytest.mark.integration


def test_tools_keep_state_and_the_tasks_stop_and_weights_hold(monkeypatch):
    monkeypatch.chdir(FILES)
    before = set(psutil.Process().children())
    env = Verifiers("tally", python=python_with("mcp2"))
    assert len(list(env.tasks())) == 1000
    played = play_moves(
        "verifiers", ["add 2", "add 3", "add 4"], env__id="tally", env__python=python_with("mcp2")
    )
    assert [message.text for message in played.opening] == ["Use the abacus.", "Count to 5."]
    assert [exchange.results for exchange in played.exchanges] == [("2",), ("",)] and played.done
    assert (played.score.success, played.score.shaping, played.score.assertions) == (
        1,
        {"reward": 0.5},
        {"exact": True},
    )
    (guest,) = set(psutil.Process().children()) - before
    assert guest.children() == []
    del env
    gc.collect()
    guest.wait(30)  # it leaves with the last environment that used it
