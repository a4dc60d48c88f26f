"""How observations, examples and tools are worded for the model."""

import pytest

from sapwood.harness.parts import formatter
from tests.support.chat import play
from tests.support.parts import SAFE, saying


def test_examples_and_observations_are_edited_and_framed_alike():
    frame = "{observation}\nGoal: {task}\nDone: {history}\nKeys: {actions}"
    harness = {
        "worked": [["Old safe.", "a", "typed a", "a"]],
        "observation_edits": [[r"typed (\w+)", r"<\1>"]],
    }
    model = saying(*"bab")
    play("", model, **SAFE, harness=harness | {"observation_format": frame})
    for shown in (
        "Old safe.\nGoal: Old safe.<",
        "<a>\nGoal: Old safe.\nDone: a<|",
        "Type.\nGoal: A safe.\nKeys: a, b",
    ):
        assert shown in model.contexts[0]
    assert "<ba>\nGoal: A safe.\nDone: b, a\nKeys: a, b" in model.contexts[-1]


@pytest.mark.parametrize(("tool_format", "call"), [("line", "echo hi"), ("hermes", '{"text": "hi"}')])
def test_tools_are_described_anew_and_examples_take_the_models_format(tool_format, call):
    harness = {"tools": {"echo": "Shout it."}, "worked": [["go", "echo hi"]], "tool_format": tool_format}
    model = saying("x", "x", "x")
    play("Tools", model, harness=harness)
    assert (
        "Shout it." in model.contexts[0] and "Say it" not in model.contexts[0] and call in model.contexts[0]
    )


def test_code_runs_in_the_sandbox(tmp_path):
    secret = tmp_path / "secret"
    secret.touch()
    code = f"import os\nprint(end='noise')\nedit = lambda t: t.upper() + str(os.path.exists('{secret}'))"
    assert play("Chat", ["x", "done"], harness__code=code)[0].results[0] == "AGAINFalse"


@pytest.mark.parametrize(
    "harness",
    [
        {"code": "def edit(text):\n    while 'aaa' in text: pass\n    return text"},
        {"observation_edits": [[r"(a|aa)+\1b$", ""]]},
    ],
)
def test_an_edit_that_does_not_end_costs_only_its_episode(harness, monkeypatch):
    monkeypatch.setattr(formatter, "TIMEOUT_SECONDS", 1.0)
    (episode,) = play("Chat", ["x"], env__answer="a" * 80 + "bc", harness=harness, rollout__retries=0)
    assert episode.failure.part == "harness"
