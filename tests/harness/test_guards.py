"""Guards on inputs, outputs and actions, and the approval of marked tools."""

import io
import sys

import pytest

from sapwood import Task, ToolCall
from sapwood.harness.parts.guards import ask_at_the_terminal
from tests.support.chat import play
from tests.support.parts import PARTS, saying


def test_guards_keep_text_from_the_model_and_actions_from_the_environment(tmp_path):
    guards = [
        {"on": "input", "pattern": r"\d{4}", "then": "redact"},
        {"on": "output", "pattern": "secret", "then": "redact", "message": r"\1"},
        {"on": "action", "function": f"{PARTS}:is_long", "message": "Too long."},
        {"on": "action", "pattern": "^quit", "then": "stop"},
    ]
    model = saying("a secret", "far too long for it", "quit")
    journal = tmp_path / "journal"
    (episode,) = play(
        "Chat", model, env__answer="pin 1234", env__journal=str(journal), harness__guards=guards
    )
    assert journal.read_text() == "step a \\1\nclose\n" and (episode.ending, episode.reward) == ("guard", 0)
    assert episode.results[:2] == ["pin [redacted]", "Too long."] and "1234" not in "".join(model.contexts)


@pytest.mark.parametrize(
    "guard",
    [{"on": "action", "function": f"{PARTS}:breaks"}, {"on": "input", "pattern": "hello", "then": "stop"}],
)
def test_a_guard_that_fails_or_stops_at_once_lets_nothing_through(guard, tmp_path):
    journal = tmp_path / "journal"
    (episode,) = play("Chat", ["done"], env__journal=str(journal), harness__guards=[guard])
    assert (episode.score, episode.failure.part) == (None, "harness") and "step" not in journal.read_text()


@pytest.mark.parametrize(("approver", "steps"), [("only_hello", ["echo hello", "done"]), ("vague", ["done"])])
def test_a_marked_tool_runs_only_after_a_clear_yes(approver, steps, tmp_path):
    harness = {"approve": ["echo"], "approver": f"{PARTS}:{approver}", "tool_format": "line"}
    play("Tools", ["echo there", "echo hello", "done"], env__journal=str(tmp_path / "j"), harness=harness)
    assert (tmp_path / "j").read_text().splitlines()[:-1] == [f"step {step}" for step in steps]


def test_the_terminal_shows_a_call_as_text(monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", io.StringIO("Y\n\n"))
    call = ToolCall("echo", {"text": "\x1b[2J"})
    task = Task("t", {})
    assert [ask_at_the_terminal(call, task) for _ in range(3)] == [True, False, False]
    assert "\x1b" not in capsys.readouterr().err
