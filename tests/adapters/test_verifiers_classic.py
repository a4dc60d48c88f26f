"""Environments with `load_environment`, in the real `verifiers` 0.3."""

import re

import pytest

from sapwood import InputError, Step, ToolCall
from sapwood.adapters.verifiers import Verifiers
from sapwood.runs.folder import RunFolder
from sapwood.train import evaluate
from tests.support.chat import play_moves
from tests.support.peers import FILES, python_with
from tests.support.server import serving

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module")
def errands():
    """While this instance lives, so does the process that the tests share."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(FILES)
        yield Verifiers("classic-envs", python=python_with("mcp1"))


def play(*moves):
    return play_moves("verifiers", moves, env__id="classic-envs", env__python=python_with("mcp1"))


def test_tools_and_a_user_answer_and_the_total_is_the_rubrics(errands):
    assert [(tool.name, tool.description) for tool in errands.tools] == [("double", "Double a number.")]
    played = play(ToolCall("double", {"number": 1}), "2")
    assert [(message.speaker, message.text) for message in played.opening] == [
        ("system", "Be exact."),
        ("user", "Double 1."),
    ]
    assert played.exchanges[0].results == ("2",) and played.done
    assert (played.score.success, played.score.shaping) == (1, {"reward": 0.25})
    wrong = play("In digits?", "3")
    assert wrong.exchanges[0].results == ("Yes.",)
    assert (wrong.score.success, wrong.score.total, wrong.score.judged_by) == (0, 0.25, "right")
    assert wrong.score.assertions == {"right": False, "brief": True}


def test_a_row_that_is_also_evaluated_is_never_trained_on(errands):
    assert [(task.data["answer"], task.split) for task in errands.tasks()][-2:] == [
        ("10", "train"),
        ("12", "test"),
    ]


def test_an_episode_is_scored_whichever_side_ends_it(errands):
    ours = play("Now?")
    theirs = play(*["Now?"] * 9)
    empty = play("")
    assert (ours.done, ours.score.total) == (False, 0.25)
    assert (len(theirs.exchanges), theirs.score.total) == (4, 0)
    assert (empty.done, empty.score.total) == (True, 0.25) and play().score == empty.score


@pytest.mark.parametrize(
    ("move", "part", "message"),
    [
        ("judge down", "verifier", "function right: no judge"),
        ("Break?", "state", "the user is gone"),
        ("Forget?", "state", "rewrites the conversation"),
    ],
)
def test_a_fault_is_no_reward_of_zero(errands, move, part, message):
    played = play(move)
    assert played.score is None and played.failure.part == part and message in played.failure.summary


def test_a_lost_process_is_an_outage_and_is_started_again(errands, monkeypatch):
    monkeypatch.setattr(Verifiers, "step", lambda env, action: errands.guest._child.end() or Step())
    lost = play("2")
    assert lost.score is None
    assert Verifiers("classic-envs", python=python_with("mcp1")).guest.is_alive


def test_the_packages_own_reasoning_gym_is_evaluated_on_its_own_held_out_rows(errands, tmp_path):
    def answer(request):
        numbers = [
            int(n.replace(" ", "")) for n in re.findall(r"(?:[+-] )?\d+", request["messages"][-1]["content"])
        ]
        return f"<think>Add.</think><answer>{sum(numbers) if len(numbers) % 2 else 'none'}</answer>"

    env = {
        "name": "verifiers",
        "id": "classic_envs",
        "config": {"kind": "gym"},
        "python": python_with("mcp1"),
    }
    with serving(answer) as seen:
        settings = {"env.name": "verifiers", "env": env, "model": {"name": "m", "url": seen.url}}
        evaluate("quickstart", overrides=settings, out=tmp_path / "eval")
    episodes = RunFolder(tmp_path / "eval").episodes("model")
    assert sorted(episode.task.id for episode in episodes) == ["12", "13", "14", "15"]
    assert {("none" in e.turns[0].reply, e.score.success) for e in episodes} == {(True, 0), (False, 1)}


def test_a_python_that_will_not_do_is_named(tmp_path):
    with pytest.raises(InputError, match=r"env.python: cannot run .*No such file"):
        Verifiers("any", python=str(tmp_path / "python"))
    with pytest.raises(InputError, match=r"lacks the package verifiers.*env.python.*\[verifiers\]"):
        Verifiers("any")
    with pytest.raises(InputError, match=r"there is no module absent. Check env.id"):
        Verifiers("absent", python=python_with("mcp1"))
