"""What `eval`, `check`, `train` and the doctor make of reward functions and of verifiers that raise."""

import json
import re
from dataclasses import replace

import pytest

from sapwood import InputError, RunError
from sapwood.core.episode import Failure
from sapwood.doctor import diagnose
from sapwood.envs.errors.verifier_errors import count_as_failed
from sapwood.runtime.lifecycle import open_run
from sapwood.runtime.tiny_cache import _cache_entry
from sapwood.runtime.warm_start import TARGET
from sapwood.train import check, evaluate, train
from tests.support.chat import ENVS, episode_of, recipe_for
from tests.support.files import sums, write_code, write_jsonl
from tests.support.runs import metrics_of, sapwood_here
from tests.support.server import serving

BARE = ENVS.with_name("bare.toml")
MARKS = "def reward(reply, answer): return 5 if reply == answer else 1"


@pytest.fixture
def job(tmp_path):
    def overrides(code, rows=None):
        name = write_code(tmp_path / "reward.py", code) + ":reward"
        return {"env.name": name, "env.tasks": write_jsonl(tmp_path / "t.jsonl", rows or sums(20))}

    return overrides


def right(request):
    return str(sum(map(int, re.findall(r"\d+", request["messages"][-1]["content"]))))


def half(request):
    return right(request) if int(right(request)) % 4 else "Let me think"


def evaluated(overrides, model, out):
    with serving(model) as server:
        endpoint = {"model.name": "m", "model.url": server.url, "eval.split": "all"}
        return evaluate(BARE, overrides=overrides | endpoint, out=out), server


RAISING_ENV = """
class reward(Env):
    def reset(self, task, seed): return task.data["question"]
    def step(self, action):
        self.reply = action.text
        return Step(done=True)
    def verify(self, task): return int(self.reply) == int(task.data["answer"])
"""


@pytest.mark.parametrize(
    "code",
    [
        "def reward(reply, answer): return int(reply) == int(answer)",
        "def reward(completions, answer): return [int(c) == int(a) for c, a in zip(completions, answer)]",
        "def reward(reply, answer):\n if not reply.isdigit(): raise Exception('No number')\n return 1",
        "def reward(reply, answer):\n if reply == answer: return 1",
        RAISING_ENV,
    ],
)
def test_a_verifier_that_raises_on_wrong_answers_cannot_raise_the_score(job, tmp_path, code):
    report, server = evaluated(job(code), half, tmp_path / "out")
    assert (report.success, report.reward, report.verifier_errors, report.unscored) == (0.5, 0.5, 10, 0)
    assert len(server.requests) == 20  # and no wrong answer gets a second chance
    assert "count as failed" in diagnose(tmp_path / "out").findings[0].evidence
    with pytest.raises(RunError, match=r"ValueError|No number|None"):
        evaluated(job(code), lambda _: "No idea", tmp_path / "none")


@pytest.mark.parametrize("otherwise", ["raise RuntimeError('the judge is down')", "raise ConnectionError"])
def test_what_may_be_an_outage_stays_unscored_and_the_interval_allows_for_it(job, tmp_path, otherwise):
    code = f"def reward(reply, answer):\n if reply == answer: return 1\n {otherwise}"
    report, _ = evaluated(job(code), half, tmp_path / "out")
    assert report.unscored == 10 and report.interval[0] < 0.5


def test_to_make_the_verifier_raise_never_pays():

    raised = replace(episode_of(None), failure=Failure("verifier", "ValueError", is_of_reply=True))
    for others, lowest in [((-3, 2), -3), ((1, 2), 0)]:
        assert count_as_failed([raised, *map(episode_of, others)], {})[0].reward == lowest
    assert count_as_failed([raised, episode_of(-1)], {"": [episode_of(-5).score]})[0].reward == -5
    assert count_as_failed([raised, raised], {})[0].score is None


def test_reasoning_that_a_server_splits_off_reaches_the_function(job, tmp_path):
    code = "def reward(solution_str, ground_truth): "
    code += "return solution_str == '<think>Hm.</think>' + ground_truth"

    def model(request):
        return {"role": "assistant", "content": right(request), "reasoning_content": "Hm."}

    assert evaluated(job(code), model, tmp_path / "out")[0].success == 1


def test_without_success_two_models_are_compared_by_the_total_reward(job, tmp_path):
    with serving(lambda _: "no") as rival:
        against = {"eval.against": {"name": "rival", "url": rival.url}}
        report, _ = evaluated(job(MARKS) | against, right, tmp_path / "out")
    assert (report.success, report.reward, report.against.reward) == (None, 5, 1)
    assert (report.comparison.outcome.mean, report.comparison.verdict) == (4, "better")
    assert json.loads((tmp_path / "out/eval.json").read_text())["rewards"] == {"reward": 5}


def test_a_function_that_leaves_0_to_1_late_gives_no_success_at_all(job, tmp_path):
    code = "def reward(reply): return 7 if reply == 'late' else 1"
    report, _ = evaluated(
        job(code, sums(70)),
        lambda request: "late" if "71" in str(request["messages"]) else "a",
        tmp_path / "o",
    )
    assert report.success is None and report.reward > 1


def test_training_without_success_shows_the_total_and_each_function(job, recipe, tmp_path):
    code = "def odd(reply): return len(reply) % 2\ndef size(reply): return -len(reply)\nreward = [odd, size]"
    settings = job(code) | {"steps": 2, "eval.every": 1, "rollout.isolation": "thread"}
    flags = [part for key, value in settings.items() for part in ("--set", f"{key}={value}")]
    shown = sapwood_here("train", recipe, "--out", tmp_path / "run", *flags).stdout
    assert "Total reward on" in shown and "Success" not in shown and "env.success" in shown
    assert re.search(r"size +-[\d.]+ +-[\d.]+", shown)
    line = metrics_of(tmp_path / "run")[0]
    assert line["channel/success"] is line["eval/success"] is None and line["eval/reward"] < 0
    assert "all_fail_groups" not in [finding.id for finding in diagnose(tmp_path / "run").findings]
    with pytest.raises(InputError, match=r"env\.success"):
        train(recipe, out=tmp_path / "rft", overrides=settings | {"algorithm.credit": "signbalance"})


@pytest.mark.parametrize(
    ("accepts", "is_found"),
    [
        ("reply.endswith('#### ' + answer)", True),
        ("reply == '<result>' + answer + '</result>'", True),
        ("re.findall(r'FINAL:\\s*(\\d+)', reply) == [answer]", True),
        ("reply == answer[::-1] + '!'", False),
        ("reply.split()[2] == answer + '!'", False),
    ],
)
def test_check_never_calls_a_sound_grader_broken(job, accepts, is_found):
    report = check(BARE, overrides=job(f"import re\ndef reward(reply, answer): return {accepts}"))
    assert report.ok and report.reference_success == (1 if is_found else None)
    assert is_found != any(line.startswith("references") for line in report.not_checked)


@pytest.mark.parametrize(
    ("code", "reference", "severity"),
    [
        ("def reward(reply, answer): return int(reply or -1) == int(answer)", None, "warning"),
        ("def reward(reply): return {}['bug']", None, "critical"),
        ("def reward(reply, answer): return reply == answer", "wrong", "critical"),
    ],
)
def test_check_still_finds_a_broken_grader(job, code, reference, severity):
    rows = [row | {"reference": reference} for row in sums(20)] if reference else None
    (finding,) = check(BARE, overrides=job(code, rows)).findings
    assert (finding.id, finding.severity) == ("broken_tasks", severity)


def test_check_takes_a_function_that_needs_a_whole_group_and_a_bare_answer_in_reference(job):
    code = "def reward(completions, reference):\n assert len(completions) % 8 == 0\n"
    code += " return [c == f'#### {r}' for c, r in zip(completions, reference)]"
    rows = [{"question": row["question"], "reference": row["answer"]} for row in sums(20)]
    report = check(BARE, overrides=job(code, rows))
    assert (report.reference_success, report.findings) == (1, ())


def test_the_cache_of_tiny_follows_the_grader_and_what_it_imports(job, tmp_path):
    def entry(code, limit=1):
        (tmp_path / "grader_limits.py").write_text("import os\nFILE = os.path.join('data', 'limit')")
        (tmp_path / "data").mkdir(exist_ok=True)
        (tmp_path / "data/limit").write_text(str(limit))
        names = {key.replace(".", "__"): value for key, value in job("import grader_limits\n" + code).items()}
        with open_run(recipe_for("", **names)) as run:
            return _cache_entry(run, TARGET)

    entries = [entry(MARKS), entry(MARKS, limit=2), entry(MARKS.replace("5", "4"))]
    assert len(set(entries)) == 3 and entry(MARKS) == entries[0]


@pytest.mark.integration
def test_tiny_trains_for_a_grader_whose_form_is_not_known_and_resumes_after_it_changes(job, tmp_path):
    words = "ash bay cod dew elm fig gum hay ivy jam".split()
    rows = [{"question": f"First of {a} {b}", "answer": a} for a in words for b in words]
    settings = {"steps": 1, "harness.max_turn_tokens": 6, "eval.tasks": 8}
    unknown = job("def reward(reply, answer): return reply == answer[::-1]", rows)
    assert train(BARE, out=tmp_path / "run", overrides=unknown | settings).before.success == 0
    mended = job("def reward(reply, answer): return reply.strip().isalpha()", rows)
    summary = train(BARE, out=tmp_path / "run", overrides=mended | settings | {"steps": 2}, resume=True)
    assert summary.steps == 2 and summary.before.success > 0
