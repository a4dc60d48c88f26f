"""The reward file of examples/gsm8k, and the arithmetic of the benchmark that trains on it."""

import json

import pytest

from benchmarks.real_job import report
from benchmarks.real_job.job import Job, prompts_digest, reward_functions
from sapwood.rollout.task_order import TaskDataset, task_stream

FUNCTIONS = reward_functions()


def rewarded(name, reply, answer="#### 0"):
    """A reply earns the same as a chat and as plain text."""
    completions = [[{"role": "assistant", "content": reply}], reply]
    as_chat, as_text = FUNCTIONS[name](completions=completions, answer=[answer] * 2, prompts=["", ""])
    assert as_chat == as_text
    return as_chat


def test_the_format_comes_first_and_correctness_last():
    assert list(FUNCTIONS) == ["format_reward", "brevity_reward", "correctness_reward"]


@pytest.mark.parametrize(
    ("reply", "reward"),
    [
        (" 3 * 4 + 1 = 13.\n", 1.0),
        ("$1,200/2=$600", 1.0),
        ("3 * 4 = 12 eggs", 0.75),
        ("She has 3 * 4 = 12.", 0.5),
        ("She has 3 * 4 = 12 eggs.", 0.25),
        ("The answer = 12", 0.0),
        ("", 0.0),
    ],
)
def test_the_format_is_graded(reply, reward):
    assert rewarded("format_reward", reply) == reward


@pytest.mark.parametrize(("words", "reward"), [(0, 0.25), (20, 0.125), (40, 0.0), (90, 0.0)])
def test_brevity_falls_to_zero(words, reward):
    assert rewarded("brevity_reward", "word " * words) == reward


@pytest.mark.parametrize(
    ("reply", "answer", "reward"),
    [
        ("2 * 600 = $1,200.00.", "It is 2*600=<<2*600=1200>>1200\n#### 1,200", 1.0),
        ("2 * 600 = 1200", "1200", 1.0),
        ("1200 * 2 = 2400", "#### 1200", 0.0),
        ("2 - 5 = -3", "#### -3", 1.0),
        ("2 - 5 = 3", "#### -3", 0.0),
        ("No idea.", "#### 0", 0.0),
    ],
)
def test_correctness_reads_the_last_number(reply, answer, reward):
    assert rewarded("correctness_reward", reply, answer) == reward


def test_trl_gets_the_questions_in_sapwoods_order(tmp_path):
    path = tmp_path / "train.jsonl"
    path.write_text("".join(json.dumps({"question": f"{n}?", "answer": "1"}) + "\n" for n in range(7)))
    job = Job(path, path, seed=3, steps=5)
    stream = task_stream([TaskDataset(job.training_tasks())], seed=3, start=0)
    assert job.tasks_in_order() == [next(stream)[1] for _ in range(10)]


def test_prompts_are_compared_by_their_tokens_in_any_order():
    assert prompts_digest([[1, 2], [3]]) == prompts_digest([(3,), (1, 2)]) != prompts_digest([[1], [2, 3]])


def results(ours, theirs):
    """With these gains over a start of 0.25, all of them in the second function."""

    def runs(gains):
        return {
            str(seed): {"after": {"rewards": {"format": 0.25, "correct": gain}}, "prompts": [f"of {seed}"]}
            for seed, gain in enumerate(gains)
        }

    before = {"rewards": {"format": 0.25, "correct": 0.0}}
    return {"before": before, "runs": {"sapwood": runs(ours), "trl": runs(theirs)}}


@pytest.mark.parametrize(
    ("ours", "theirs", "share", "is_met"),
    [
        ([0.25, 0.5, 0.75], [0.5, 0.5, 0.875], 0.8, True),
        ([0.25, 0.5, 0.5], [0.5, 0.5, 0.875], 2 / 3, False),
        ([0.0, 1.0, 1.0], [0.5, 0.25, 0.25], 2.0, False),
        ([0.5, 0.5, 0.5], [0.0, 0.0, -0.25], None, True),
    ],
)
def test_every_seed_must_rise_and_the_mean_gain_reach_its_share(ours, theirs, share, is_met):
    verdict = report.verdict(results(ours, theirs))
    assert verdict.gains == {"sapwood": ours, "trl": theirs}
    assert verdict.share == pytest.approx(share)
    assert verdict.is_met is is_met


def test_other_prompts_void_the_comparison():
    found = results([0.5] * 3, [0.5] * 3)
    found["runs"]["trl"]["2"]["prompts"] = ["others"]
    assert not report.verdict(found).is_met


def test_the_table_has_each_function_apart():
    lines = report.rewards_table(results([0.5] * 3, [0.1] * 3)).splitlines()
    assert lines[0] == "| Held out | `format` | `correct` | Total | Gain |"
    assert lines[3] == "| Sapwood, seed 0 | 0.25 | 0.50 | 0.75 | +0.50 |"


def test_the_timing_leaves_out_the_first_step():
    seconds = {"sapwood": [99.0, 9.0, 11.0], "trl": [99.0, 20.0, 30.0]}
    text = report.timing({"timing": {"step_seconds": seconds}})
    assert text == "A step takes 10.0 s in Sapwood and 25.0 s in TRL, or 2.5 times as long."
