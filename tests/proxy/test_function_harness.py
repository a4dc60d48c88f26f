"""A user's async function as the harness."""

import pytest

from sapwood import InputError
from sapwood.train import dry_run, evaluate, train
from tests.support.chat import ENVS
from tests.support.runs import episodes_of, metrics_of

FUNCTIONS = ENVS.with_name("harnesses.py")


def played(recipe, out, function, env="Chat", **more):
    settings = {"harness.function": f"{FUNCTIONS}:{function}", "env.name": f"{ENVS}:{env}", "eval.tasks": 2}
    return evaluate(recipe, out=out, overrides=settings | more)


def test_it_is_trained_on_exact_tokens_and_a_limit_is_an_ending(recipe, tmp_path):
    train(
        recipe, out=tmp_path / "run", overrides={"harness.function": f"{FUNCTIONS}:steps_the_env", "steps": 2}
    )
    episodes = episodes_of(tmp_path / "run")[2]
    assert {(len(episode.turns), episode.ending) for episode in episodes} == {(2, "turn_cap")}
    assert {episode.reward for episode in episodes} == {0, 1}
    assert {
        (episode.usage.calls, episode.usage.reply_tokens - episode.reply_tokens) for episode in episodes
    } == {(2, 0)}
    assert all(line["logprob_gap/max"] < 1e-3 for line in metrics_of(tmp_path / "run"))


@pytest.mark.parametrize(
    ("function", "env", "success"),
    [("answers", "Chat", 1), ("calls_its_tools", "Tools", 1), ("scores_itself", "Chat", 0.475)],
)
def test_it_may_answer_act_or_score(recipe, tmp_path, function, env, success):
    assert played(
        recipe, tmp_path / "run", function, env, **{"eval.tasks": 4, "rollout.concurrency": 1}
    ).success == pytest.approx(success)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        ("crashes", r"KeyError: 'oops' \(harnesses.py, line"),
        ("asks_nothing", "never asked the model"),
        ("overrules_the_verifier", "whose verifier scores it"),
    ],
)
def test_its_faults_leave_episodes_unscored(recipe, tmp_path, function, message):
    with pytest.raises(Exception, match=f"failed in the harness.*{message}"):
        played(recipe, tmp_path / "run", function)


@pytest.mark.parametrize(
    ("function", "more", "message"),
    [
        ("blocks", {}, "not async"),
        ("wants_more", {}, "Did you mean task"),
        ("answers", {"algorithm.name": "tree_grpo"}, "half-way"),
        ("answers", {"harness.allowed_actions": True}, "built-in harness"),
    ],
)
def test_one_that_cannot_work_is_refused_at_once(recipe, function, more, message):
    with pytest.raises(InputError, match=message):
        dry_run(recipe, overrides={"harness.function": f"{FUNCTIONS}:{function}"} | more)
