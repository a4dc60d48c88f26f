"""A data file and reward functions."""

import logging

import pytest

from sapwood import InputError
from sapwood.train import train
from tests.support.chat import play_moves
from tests.support.files import sums, write_code, write_jsonl
from tests.support.runs import metrics_of
from tests.support.server import Refusal, serving


@pytest.fixture
def scored(tmp_path):
    def score(code, reply="6", rows=None, **overrides):
        name = write_code(tmp_path / "reward.py", code) + ":reward"
        return play_moves(
            name, [reply], env__tasks=write_jsonl(tmp_path / "t.jsonl", rows or sums()), **overrides
        )

    return score


@pytest.mark.parametrize(
    "code",
    [
        "def reward(reply, answer): return reply == answer",
        "async def reward(reply, task): return reply == task.data['answer']",
        "def reward(prompts, completions, answer, **_): return [c == a for c, a in zip(completions, answer)]",
        "def reward(completions, **columns): return [completions == columns['answer']]",
        "def reward(solution_str, ground_truth, extra=None): return {'score': solution_str == ground_truth}",
    ],
)
def test_our_signature_trls_and_verls(scored, code):
    assert [scored(code, reply).score.success for reply in ("6", "7")] == [1, 0]


def test_trls_signature_gets_the_reasoning_and_ours_does_not(scored):
    code = "def correct(reply): return reply == '6'\n"
    code += "def tags(completions, **_): return ['<think>' in completions[0]]"
    score = scored(code + "\nreward = [correct, tags]", "<think>Hm.</think>6").score
    assert (score.success, score.shaping) == (1, {"tags": 1})


def test_a_cut_reply_does_not_escape_a_penalty_on_length(recipe, tmp_path):
    name = write_code(tmp_path / "r.py", "def reward(reply): return -len(reply)") + ":reward"
    env = {"name": name, "tasks": write_jsonl(tmp_path / "t.jsonl", sums())}
    train(recipe, out=tmp_path / "run", overrides={"env": env, "steps": 1})
    (line,) = metrics_of(tmp_path / "run")
    assert line["ended/token_cap"] > 0.5 and line["reward/mean"] < -3


def test_alpacas_and_squads_layouts(tmp_path):
    rows = [{"instruction": "Add.", "input": "3, 3", "answers": {"text": ["6", "six"]}}]
    played = play_moves("qa", ["six"], env__tasks=write_jsonl(tmp_path / "t.jsonl", rows))
    assert played.solved and played.opening[0].text == "Add.\n\n3, 3"


def test_a_prompt_of_messages_gets_completions_of_messages_as_in_trl(scored):
    rows = [{"prompt": [{"role": "system", "content": "Add."}, {"role": "user", "content": "3+3"}]}]
    played = scored("def reward(completions, **_): return [completions[0][0]['content'] == '6']", rows=rows)
    assert played.solved and [message.speaker for message in played.opening] == ["system", "user"]


@pytest.mark.parametrize(
    "result", ["[None]", "[float('nan')]", "[float('inf')]", "['1']", "[1, 1]", "[]", "1 / 0"]
)
def test_no_usable_reward_is_unscored(scored, result):
    played = scored(f"def reward(completions, **_): return {result}")
    assert (played.score, played.failure.part) == (None, "verifier")


def test_channels_are_named_and_weighted_and_a_reward_outside_0_to_1_is_kept(scored):
    code = "def main(reply): return -1\ndef style(reply): return 2\nreward = [main, style]"
    score = scored(code, env__channels={"style": 0.25}).score
    assert (score.success, score.shaping) == (None, {"main": -1, "style": 0.5})
    assert score.rewards == {"main": -1, "style": 2}


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("def reward(text): pass", "does not take the model's reply"),
        ("def reward(reply, level): pass", "no column level"),
        ("def rewards(reply): pass", "Did you mean rewards"),
    ],
)
def test_a_function_that_does_not_fit_is_refused(scored, code, message):
    with pytest.raises(InputError, match=message):
        scored(code)


@pytest.mark.parametrize("mistake", [{"env__channels": {"rewadr": 2}}, {"env__columns": {"anser": "answer"}}])
def test_a_misspelt_channel_or_column_is_refused(scored, mistake):
    with pytest.raises(InputError, match="Did you mean env"):
        scored("def reward(reply): return 1", **mistake)


def test_each_channel_is_logged_and_a_dead_or_misspelt_one_is_flagged(recipe, tmp_path, caplog):
    code = (
        "def odd(reply): return len(reply) % 2\ndef tags(reply): return 0\ndef size(reply): return len(reply)"
    )
    env = {
        "name": write_code(tmp_path / "r.py", code + "\nreward = [odd, tags, size]") + ":reward",
        "tasks": write_jsonl(tmp_path / "t.jsonl", sums()),
        "channels": {"length": 0.5},
    }
    with caplog.at_level(logging.WARNING):
        train(
            recipe, out=tmp_path / "run", overrides={"env": env, "steps": 5, "harness.max_turn_tokens": 400}
        )
    assert metrics_of(tmp_path / "run")[0]["channel/tags"] == 0
    assert "tags is always 0" in caplog.text and "weighs length" in caplog.text


def test_a_judge_behind_an_endpoint_scores_and_its_outage_does_not(tmp_path):
    options = {"env__tasks": write_jsonl(tmp_path / "t.jsonl", sums()), "env__verifier": "judge"}
    with serving(lambda request: "1. yes" if '"six"' in str(request) else Refusal(500)) as server:
        options["env__judge"] = {"name": "j", "url": server.url, "retries": 0}
        right, lost = (play_moves("qa", [reply], **options) for reply in ("six", "seven"))
    assert right.solved and (lost.score, lost.failure.part) == (None, "verifier")
